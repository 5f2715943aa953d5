"""The result of fitting any model by any method."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from latentsurvey.analysis import error_rates, scores, simulation, summary
from latentsurvey.data import coding, source
from latentsurvey.data.options import DataOptions
from latentsurvey.data.rows import Rows
from latentsurvey.errors import InputError
from latentsurvey.inference.options import FitOptions
from latentsurvey.inference.run import Outcome
from latentsurvey.program.program import Program
from latentsurvey.reporting.terminal import render
from latentsurvey.results import storage
from latentsurvey.settings import Settings


def as_rows(coded: coding.Coded) -> Rows:
    return Rows.from_numpy(coded.codes, coded.values, coded.factors, coded.counts)


@dataclass(eq=False, repr=False)
class Fit:
    """A fitted model. Printing it shows the main estimates.

    Attributes
    ----------
    model : the specification, with its column ranges spelled out.
    options, data_options : the settings that it was fitted with.
    metrics : fit statistics, and whether the fit `converged`.
    notes : remarks for the user, such as an empty class or the choice of the scale's direction.
    history : one row for each step.
    """

    model: Settings
    options: FitOptions
    data_options: DataOptions
    metrics: dict[str, Any]
    notes: list[str]
    history: pd.DataFrame
    _program: Program
    _outcome: Outcome
    _summary: pd.DataFrame
    _fitted_data: coding.Coded | None = None

    def summary(self) -> pd.DataFrame:
        """Each parameter's estimate, SD and 95% interval, its status, and the parts of its name."""
        return self._summary.copy()

    def items(self) -> pd.DataFrame:
        """A trait model's estimates, one item to a row, with difficulty = threshold ÷ discrimination."""
        return summary.item_table(self._summary)

    def error_rates(self) -> pd.DataFrame:
        """How often each indicator errs, beside the observed and the true prevalence.

        With two classes these are false-positive and false-negative rates with their intervals. With more
        they are a misclassification matrix: a row for each true class and a column for each answer.
        """
        return error_rates.error_rates(self._program, self._summary)

    def draws(self) -> pd.DataFrame:
        """Posterior draws, with a column for each estimated row of the summary."""
        if self._outcome.draws is None:
            raise InputError("Maximum likelihood has no posterior draws. Fit with method = 'svi'.")
        table = pd.DataFrame(self._program.report(self._outcome.draws).numpy(force=True), columns=self._summary.index)
        return table.loc[:, self._summary["status"] != "not estimated"]

    def scores(self, data: Any = None, *, keep: Sequence[str] = (), **reading: Any) -> pd.DataFrame:
        """Each row's `trait` and `trait_sd`, or its class probabilities and likeliest `class`, and items `answered`.

        Parameters
        ----------
        data
            Any data with the model's columns. By default, the fitted data.
        keep
            Columns of `data`, such as an id, to put before the scores.
        **reading
            Settings for reading `data`, as for `fit`.
        """
        known, coded, kept = self._program.coding, self._fitted_data, {}
        if data is not None:
            options = DataOptions(**dict(self.data_options.for_new_data()) | reading)
            names = [column.name for column in (*known.items, *known.factors)]
            frame = source.load(data, options, lambda _: [*names, *keep])
            coded, kept = coding.apply(known, frame, options), {name: frame[name].array for name in keep}
        elif coded is None:
            raise InputError("A saved fit holds no respondents. Pass the data to score.")
        elif keep or reading:
            raise InputError("`keep` and settings for reading need `data`.")
        rows = as_rows(coded).to(self._outcome.values.device)
        return pd.DataFrame(
            kept | scores.score(self._program, self._outcome, self.metrics["n"], rows), index=coded.index
        )

    def simulate(self, respondents: Any = None, *, seed: int = 0) -> pd.DataFrame:
        """Complete answers drawn from the estimate.

        Parameters
        ----------
        respondents
            A number, by default that of the fit, to be spread evenly over any groups and interviewers. Or data
            that gives each row's.
        """
        respondents = round(self.metrics["n"]) if respondents is None else respondents
        return simulation.simulate(
            self._program, self._outcome.values, respondents, torch.Generator().manual_seed(seed)
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fit, and nothing about any respondent, into `folder`. `latentsurvey.load` reads it back."""
        layout, outcome = self._program.layout, self._outcome
        header = {
            "version": version("latentsurvey"),
            "model": self.model.model_dump(mode="json"),
            "fit": self.options.model_dump(mode="json"),
            "data": self.data_options.model_dump(mode="json", exclude_none=True),
            "coding": self._program.coding.model_dump(mode="json"),
            "parameters": [str(name) for name in layout.names],
            "summary": self._summary.drop(columns=summary.NUMBERS).reset_index().to_dict("list"),
            "history": self.history.to_dict("list"),
            "metrics": self.metrics,
            "notes": self.notes,
        }
        tensors = {
            "estimate": layout.to_units(outcome.values),
            "summary": torch.tensor(self._summary[summary.NUMBERS].to_numpy().copy()),
        }
        if outcome.draws is not None:
            tensors["draws"] = layout.to_units(outcome.draws)
        tensors |= {f"tally.{name}": tensor for name, tensor in self._program.tally.items()}
        tensors |= {f"encoder.{name}": tensor for name, tensor in outcome.encoder.items()}
        storage.write(Path(folder).expanduser(), header, tensors)

    def __repr__(self) -> str:
        guide = "marginal" if self.options.guide == "auto" else self.options.guide
        method = f"svi, {guide} guide" if self.options.method == "svi" else self.options.method
        return render(f"{type(self.model).__name__} ({method})", self._summary, self.metrics, self.notes)
