"""The result of fitting any model by any method."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from latentsurvey.analysis import scores, simulation
from latentsurvey.data import coding, source, stream
from latentsurvey.data.columns import Selection
from latentsurvey.data.options import DataOptions
from latentsurvey.data.rows import Rows
from latentsurvey.design.spec import Design
from latentsurvey.errors import InputError
from latentsurvey.inference.options import FitOptions
from latentsurvey.inference.run import Outcome
from latentsurvey.program.covariates import gaps, patched
from latentsurvey.program.program import Program
from latentsurvey.program.specification import Specification
from latentsurvey.reporting import export
from latentsurvey.reporting.terminal import render
from latentsurvey.results import storage
from latentsurvey.results.problem import as_rows

if TYPE_CHECKING:
    from latentsurvey.results.plots import Plots

NO_RESPONDENTS = "A saved fit holds no respondents. Pass the data."


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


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
    # The data as it was given, for analyses that need its other columns. It is never saved either.
    _source: Any = None
    # Their coding, with the design's columns, whose labels are never saved either.
    _fitted_coding: coding.Coding | None = None

    def summary(self) -> pd.DataFrame:
        """Each parameter's estimate, SD and 95% interval, its status, and the parts of its name."""
        return self._summary.copy()

    def draws(self) -> pd.DataFrame:
        """Posterior draws, with a column for each estimated row of the summary."""
        if self.options.method == "mle":
            raise InputError("Maximum likelihood has no posterior draws. Fit with method = 'svi'.")
        return self._draws()

    def _draws(self) -> pd.DataFrame:
        """Under maximum likelihood they are from the estimate's normal approximation."""
        outcome = self._outcome
        effects = outcome.effects * self._program.layout.unit[outcome.draws.shape[1] :]
        draws = torch.cat([outcome.reported[: len(effects)], effects], 1).numpy(force=True)
        return pd.DataFrame(draws, columns=self._summary.index).loc[:, self._summary["status"] != "not estimated"]

    def _data(self, data: Any) -> Any:
        if data is None and self._source is None:
            raise InputError(NO_RESPONDENTS)
        return self._source if data is None else data

    def _pieces(self, data: Any, keep: Sequence[str], reading: dict[str, Any]) -> Iterator[tuple[Rows, pd.DataFrame]]:
        """The rows of some data in their order, each piece with its columns `keep` on its index."""
        known, options = self._program.nonresponse.observed, self.data_options.for_new_data()
        if data is None:
            if self._fitted_data is None:
                raise InputError(NO_RESPONDENTS)
            if isinstance(self._fitted_data, Path):
                data, options = self._fitted_data, self.data_options.model_copy(update={"counts": None})
            elif keep or reading:
                raise InputError("`keep` and settings for reading need `data`.")
            else:
                yield self._on_device(self._fitted_data), pd.DataFrame(index=self._fitted_data.index)
                return
        options = DataOptions(**dict(options) | {"text": list(keep)} | reading)
        names = [*(column.name for column in (*known.items, *known.factors)), *known.numbers, *keep]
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

    def _usable(self, rows: Rows, strict: bool = False) -> tuple[Rows, Tensor]:
        """The rows, and which of them lack a group or covariate. That is an error unless the fit dropped such rows."""
        missing = gaps(self._program.coding, self.model.required_columns(), rows)
        for name, gap in missing.items():
            if count := int(
                (gap if strict else gap & (rows.answered() > 0) & (not self.data_options.drop_missing)).sum()
            ):
                raise InputError(
                    f"{count:,} respondents have no {name!r}, or one that the fit has not seen. "
                    "Drop them, or fill it in."
                )
        lacking = torch.stack([torch.zeros_like(rows.counts, dtype=torch.bool), *missing.values()]).any(0)
        return patched(rows, lacking) if missing else rows, lacking

    def score_batches(self, data: Any = None, *, keep: Selection = "", **reading: Any) -> Iterator[pd.DataFrame]:
        """`scores` piece by piece, for a file that is larger than memory."""
        for piece, kept in self._pieces(data, [keep] if isinstance(keep, str) and keep else keep, reading):
            rows, lacking = self._usable(piece)
            table = scores.score(self._program, self._outcome, self._scoring_values, rows)
            if lacking.any():
                table = table.mask(pd.Series(lacking.numpy(force=True)), axis=0)
            table["answered"] = self._program.nonresponse.strip(rows).answered().numpy(force=True)
            for name in set(kept) & set(table):
                raise InputError(f"`keep` names {name!r}, which is a column of the scores. Rename it.")
            yield kept.assign(**{str(name): table[name].array for name in table})

    def scores(self, data: Any = None, *, keep: Selection = "", **reading: Any) -> pd.DataFrame:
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
                drawn = simulation.imputed(self._program, values, rows, ~self._usable(rows)[1], generator)
                frame = simulation.as_frame(known, self._program.nonresponse.strip(drawn))
                yield frame[self.model.columns()].set_axis(kept.index)

        return [pd.concat(completed(draws[at])) for at in torch.randperm(len(draws), generator=generator)[:imputations]]

    def simulate(self, respondents: Any = None, *, seed: int = 0) -> pd.DataFrame:
        """Complete answers drawn from the estimate.

        Parameters
        ----------
        respondents
            A number, to be spread evenly over any groups and interviewers, or data that gives each row's groups,
            interviewers and covariates. By default, those of the fitted data if it is at hand, and else as many.
        """
        generator = torch.Generator().manual_seed(seed)
        if respondents is None and isinstance(self._fitted_data, coding.Coded):
            rows = as_rows(self._fitted_data, self._program.nonresponse)
            rows, _ = self._usable(rows)
            rows = rows[torch.repeat_interleave(rows.counts.round().long())]
        else:
            respondents = round(self.metrics["n"]) if respondents is None else respondents
            rows, _ = self._usable(simulation.blank_rows(self._program.coding, respondents, generator), strict=True)
        return simulation.simulate(self._program, self._outcome.values, rows, generator)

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
            "parameters": [str(name) for name in itertools.compress(layout.names, layout.sampled.tolist())],
            "numbers": list(numbers),
            "summary": self._summary.drop(columns=list(numbers)).reset_index().to_dict("list"),
            "history": self.history.to_dict("list"),
            "metrics": self.metrics,
            "notes": self.notes,
        }
        tensors = {
            "estimate": layout.to_units(outcome.values)[layout.sampled],
            "draws": layout.to_units(outcome.draws)[:, layout.shared.sampled],
            "effects": outcome.effects * layout.unit[len(layout.shared) :],
            "summary": torch.tensor(numbers.to_numpy().copy()),
        }
        if self._program.computes:
            # Averages over the respondents could not be computed again without them.
            tensors["reported"] = outcome.reported
        tensors |= {f"tally.{name}": tensor for name, tensor in self._program.tally.items()}
        tensors |= {f"encoder.{name}": tensor for name, tensor in outcome.encoder.items()}
        storage.write(Path(folder).expanduser() / storage.FILE_NAME, header, tensors)

    # The modules below know every kind of fit, so they can be imported only after this one.

    @property
    def plot(self) -> "Plots":
        """The fit's plots, as in `fit.plot.elbo()`. `fit.plot.available()` names them."""
        from latentsurvey.results.plots import Plots

        return Plots(self)

    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that need no data, by name."""
        from latentsurvey.results.tables import tables

        return tables(self)

    def export(self, path: str | os.PathLike[str], table: str | pd.DataFrame | None = None) -> None:
        """Write one of `tables`, or any other table, as .csv, .xlsx or .tex.

        By default a workbook gets all of `tables`, and the other formats get the summary.
        """
        if isinstance(table, pd.DataFrame):
            export.export({"table": table}, Path(path).expanduser(), "table")
        else:
            export.export(self.tables(), Path(path).expanduser(), table)

    def report(self, path: str | os.PathLike[str], data: Any = None) -> None:
        """Write one self-contained HTML page. `data`, the fitted data, adds the plots and checks that need rows."""
        from latentsurvey.results.report import write_report

        write_report(self, Path(path).expanduser(), data)

    def to_arviz(self) -> Any:
        """The posterior draws as ArviZ's `DataTree`, with a variable for each quantity."""
        from latentsurvey.results.arviz import to_arviz

        return to_arviz(self)

    def _repr_html_(self) -> str:
        from latentsurvey.results.report import overview

        return overview(self)

    @property
    def _title(self) -> str:
        guide = "marginal" if self.options.guide == "auto" else self.options.guide
        method = f"svi, {guide} guide" if self.options.method == "svi" else self.options.method
        return f"{type(self.model).__name__} ({method})"

    def __repr__(self) -> str:
        return render(self._title, self._summary, self.metrics, self.notes)
