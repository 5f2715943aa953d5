"""The result of fitting any model by any method."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from latentsurvey.analysis import error_rates, imputation, scores, simulation, summary
from latentsurvey.data import coding, source, stream
from latentsurvey.data.options import DataOptions
from latentsurvey.data.rows import Rows
from latentsurvey.design.spec import Design
from latentsurvey.errors import InputError
from latentsurvey.inference.options import FitOptions
from latentsurvey.inference.run import Outcome
from latentsurvey.program.program import Program
from latentsurvey.program.specification import Specification
from latentsurvey.reporting.terminal import render
from latentsurvey.results import storage
from latentsurvey.results.problem import as_rows


@dataclass(eq=False, repr=False)
class Fit:
    """A fitted model. Printing it shows the main estimates.

    Attributes
    ----------
    model : the specification, with its column ranges spelled out.
    options, data_options, design : the settings that it was fitted with.
    metrics : fit statistics, and whether the fit `converged`.
    notes : remarks for the user, such as an empty class or the choice of the scale's direction.
    history : one row for each step.
    """

    model: Specification
    options: FitOptions
    data_options: DataOptions
    design: Design | None
    metrics: dict[str, Any]
    notes: list[str]
    history: pd.DataFrame
    _program: Program
    _outcome: Outcome
    _summary: pd.DataFrame
    # The fitted rows, or the file that they were streamed from. It is never saved.
    _fitted_data: coding.Coded | Path | None = None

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
        if self.options.method == "mle":
            raise InputError("Maximum likelihood has no posterior draws. Fit with method = 'svi'.")
        draws = self._program.report(self._outcome.joint_draws).numpy(force=True)
        return pd.DataFrame(draws, columns=self._summary.index).loc[:, self._summary["status"] != "not estimated"]

    def _pieces(self, data: Any, keep: Sequence[str], reading: dict[str, Any]) -> Iterator[tuple[Rows, pd.DataFrame]]:
        """The rows of some data in their order, each piece with its columns `keep` on its index."""
        known, options = self._program.nonresponse.observed, self.data_options.for_new_data()
        if data is None:
            if self._fitted_data is None:
                raise InputError("A saved fit holds no respondents. Pass the data.")
            if isinstance(self._fitted_data, Path):
                data, options = self._fitted_data, self.data_options.model_copy(update={"counts": None})
            elif keep or reading:
                raise InputError("`keep` and settings for reading need `data`.")
            else:
                yield self._on_device(self._fitted_data), pd.DataFrame(index=self._fitted_data.index)
                return
        options = DataOptions(**dict(options) | reading)
        names = [*(column.name for column in (*known.items, *known.factors)), *keep]
        streamed = stream.is_streamed(data, options)
        for frame in (
            stream.Stream(data, options, lambda _: names).frames()
            if streamed
            else [source.load(data, options, lambda _: names)]
        ):
            kept = pd.DataFrame({name: frame[name].array for name in keep}, index=frame.index)
            yield self._on_device(coding.apply(known, frame, options)), kept

    def _on_device(self, coded: coding.Coded) -> Rows:
        return as_rows(coded, self._program.nonresponse).to(self._outcome.values.device)

    @cached_property
    def _scoring_values(self) -> Tensor:
        return scores.representative_values(
            self._program, self._outcome, self.options.method != "mle", self.metrics["n"]
        )

    def score_batches(self, data: Any = None, *, keep: Sequence[str] = (), **reading: Any) -> Iterator[pd.DataFrame]:
        """`scores` piece by piece, for a file that is larger than memory."""
        for rows, kept in self._pieces(data, keep, reading):
            yield kept.assign(**scores.score(self._program, self._outcome, self._scoring_values, rows))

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
        return pd.concat(self.score_batches(data, keep=keep, **reading))

    def impute(self, imputations: int = 5, data: Any = None, *, seed: int = 0, **reading: Any) -> list[pd.DataFrame]:
        """Copies of the items, on the data's index, with every missing answer drawn given the row's others.

        Each copy has its own draw of the parameters, so Rubin's rules apply. `data` is as for `scores`.
        """
        draws, generator = self._outcome.joint_draws, torch.Generator().manual_seed(seed)
        if not 1 <= imputations <= len(draws):
            raise InputError(f"imputations must be from 1 to {len(draws):,}, not {imputations}.")
        pieces, known = list(self._pieces(data, (), reading)), self._program.nonresponse.observed

        def completed(values: Tensor) -> Iterator[pd.DataFrame]:
            for rows, kept in pieces:
                frame = simulation.as_frame(known, imputation.complete(self._program, values, rows, generator))
                yield frame[self.model.columns()].set_axis(kept.index)

        return [pd.concat(completed(draws[at])) for at in torch.randperm(len(draws), generator=generator)[:imputations]]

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
        numbers = self._summary.select_dtypes("float")
        header = {
            "version": version("latentsurvey"),
            "model": self.model.model_dump(mode="json"),
            "fit": self.options.model_dump(mode="json"),
            "data": self.data_options.model_dump(mode="json", exclude_none=True),
            "design": self.design and self.design.model_dump(mode="json"),
            "coding": self._program.nonresponse.observed.model_dump(mode="json"),
            "parameters": [str(name) for name in layout.names],
            "numbers": list(numbers),
            "summary": self._summary.drop(columns=list(numbers)).reset_index().to_dict("list"),
            "history": self.history.to_dict("list"),
            "metrics": self.metrics,
            "notes": self.notes,
        }
        tensors = {
            "estimate": layout.to_units(outcome.values),
            "draws": layout.to_units(outcome.draws),
            "effects": outcome.effects * layout.unit[len(layout.shared) :],
            "summary": torch.tensor(numbers.to_numpy().copy()),
        }
        tensors |= {f"tally.{name}": tensor for name, tensor in self._program.tally.items()}
        tensors |= {f"encoder.{name}": tensor for name, tensor in outcome.encoder.items()}
        storage.write(Path(folder).expanduser() / storage.FILE_NAME, header, tensors)

    def __repr__(self) -> str:
        guide = "marginal" if self.options.guide == "auto" else self.options.guide
        method = f"svi, {guide} guide" if self.options.method == "svi" else self.options.method
        return render(f"{type(self.model).__name__} ({method})", self._summary, self.metrics, self.notes)
