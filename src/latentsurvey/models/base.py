"""What all specifications share: they are fitted, simulated from, and handed to Pyro in one way."""

import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import pandas as pd
import pydantic
import torch

from latentsurvey.analysis import simulation
from latentsurvey.data import coding, source
from latentsurvey.data.coding import Coding
from latentsurvey.data.columns import select
from latentsurvey.data.labels import Label
from latentsurvey.data.options import DataOptions
from latentsurvey.data.rows import Rows
from latentsurvey.errors import InputError
from latentsurvey.guides.pyro_guide import PyroGuide
from latentsurvey.inference.options import FitOptions, choose_device
from latentsurvey.items import AnyItem
from latentsurvey.items.base import Item
from latentsurvey.models import given
from latentsurvey.program.identification import require_identified
from latentsurvey.program.priors import Priors
from latentsurvey.program.program import Program, Tally
from latentsurvey.program.pyro_model import PyroModel
from latentsurvey.results.fit import Fit, as_rows
from latentsurvey.results.fitting import Problem, fit
from latentsurvey.settings import Settings, split_settings


class Model(Settings):
    """A specification. It holds no data and no estimates, and fitting does not change it."""

    kind: str
    items: list[AnyItem] = pydantic.Field(min_length=1)
    priors: Priors = pydantic.Field(default_factory=Priors)

    def __init__(self, items: Any = None, **settings: Any) -> None:
        super().__init__(**settings, **({} if items is None else {"items": self._as_list(items)}))

    @staticmethod
    def _as_list(items: Any) -> Any:
        return [items] if isinstance(items, Item | Mapping) else items

    @abstractmethod
    def factor_columns(self) -> list[str]:
        """The columns of groups and random-effect levels."""

    @abstractmethod
    def tally(self, coding: Coding, rows: Rows | None) -> Tally:
        """What the program needs to know of the fitted rows. Without rows, every answer counts as given."""

    @abstractmethod
    def program(self, coding: Coding, tally: Tally, device: torch.device) -> Program: ...

    @abstractmethod
    def implied_data(self, parameters: Mapping[str, float]) -> given.Implied:
        """The items, categories and levels that the names of given parameters imply."""

    def resolved(self, header: Sequence[str]) -> Self:
        """The same specification with each item's columns listed as `header` spells them."""
        items = [item.model_copy(update={"columns": select(item.columns, header)}) for item in self.items]
        return self.model_copy(update={"items": items})

    def by_column(self) -> dict[str, Item]:
        """Each column's item, in a resolved specification."""
        return {column: item for item in self.items for column in item.columns}

    def _prepare(self, data: Any, options: DataOptions, device: str) -> Problem:
        model = self

        def choose(header: list[str]) -> list[str]:
            nonlocal model
            model = self.resolved(header)
            columns = [column for item in model.items for column in item.columns]
            columns += [*model.factor_columns(), *filter(None, [options.counts])]
            for column, uses in Counter(select(columns, header)).items():
                if uses > 1:
                    raise InputError(f"The column {column!r} is used {uses} times. Check the ranges in `items`.")
            return columns

        frame = source.load(data, options, choose)
        requests = [item.request(column) for column, item in model.by_column().items()]
        learned, coded = coding.learn(frame, requests, model.factor_columns(), options)
        rows = as_rows(coded).informative().collapsed()
        where = choose_device(device, len(rows) * len(requests))
        program = model.program(learned, model.tally(learned, rows), where)
        rows = rows.to(where)
        require_identified(program, rows)
        return Problem(model, options, coded, program, rows)

    def fit(self, data: Any, *, log_dir: str | os.PathLike[str] | None = None, **settings: Any) -> Fit:
        """Fit the model.

        Parameters
        ----------
        data
            A pandas or Polars frame, an Arrow table, or the path of a file.
        log_dir
            A folder for TensorBoard events. Without it, nothing is written.
        **settings
            The keys of `FitOptions` (`method`, `guide`, `seed` …) and of `DataOptions` (`counts`, `missing` …).
        """
        options, data_options = split_settings(settings, FitOptions, DataOptions)
        return fit(lambda: self._prepare(data, data_options, options.device), options, log_dir)

    def to_pyro(
        self,
        data: Any,
        *,
        guide: Literal["auto", "marginal", "amortized", "mean-field"] = "auto",
        batch_size: int | None = None,
        device: str = "cpu",
        seed: int = 0,
        **reading: Any,
    ) -> tuple[PyroModel, PyroGuide]:
        """A model and a guide for stock `pyro.infer.SVI` and `Predictive`.

        Both hold the data, so they take no arguments, or the indices of a batch. The plate `respondents` runs
        over the rows of `data`, and the guide starts where `fit` does.
        """
        options = FitOptions(guide=guide, batch_size=batch_size, device=device, seed=seed)
        problem = self._prepare(data, DataOptions(**reading), options.device)
        program, generator = problem.program, torch.Generator().manual_seed(seed)
        start = program.starts(problem.rows, None, generator)[:1]
        start = program.align(start, start[0])
        rows = as_rows(problem.coded).to(start.device)
        program.require_factors(rows)
        # Training moves away from the start, so the states must suit more than the start.
        likelihood = program.scoring_likelihood(start, rows)
        explicit = likelihood.continuous and guide in ("amortized", "mean-field")
        model = PyroModel(program.layout, likelihood, program.coding, rows, batch_size, explicit)
        return model, PyroGuide(model, guide, start[0], generator)

    def simulate(
        self,
        parameters: "Mapping[str, float] | pd.Series[float] | pd.DataFrame",
        respondents: Any,
        *,
        levels: Mapping[str, int | Sequence[Label]] | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Complete answers drawn from given parameters.

        Parameters
        ----------
        parameters
            Values under the names of a summary, or a summary itself. Random effects that are left out are
            drawn, and the last probability of a set may be left out.
        respondents
            A number, to be spread evenly over any groups and levels, or data that gives each row's.
        levels
            For each random effect, its levels or their number, if neither of the other arguments gives them.
        """
        known = given.as_mapping(parameters)
        implied = self.implied_data(known)
        model = self.resolved(implied.columns)
        declared = given.declare(model.by_column(), model.factor_columns(), implied, respondents, levels or {})
        program = model.program(declared, model.tally(declared, None), torch.device("cpu"))
        generator = torch.Generator().manual_seed(seed)
        return simulation.simulate(program, given.values(program, known, generator), respondents, generator)
