"""What all specifications share: they are fitted, simulated from, and handed to Pyro in one way."""

import os
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
import pydantic
import torch

from latentsurvey.analysis import simulation
from latentsurvey.data.coding import ItemRequest
from latentsurvey.data.columns import Selection, select
from latentsurvey.data.labels import Label
from latentsurvey.data.options import DataOptions
from latentsurvey.design.spec import Design
from latentsurvey.errors import InputError
from latentsurvey.guides.pyro_guide import PyroGuide
from latentsurvey.inference.options import FitOptions
from latentsurvey.items import AnyItem
from latentsurvey.items.base import Item
from latentsurvey.items.binary import Binary
from latentsurvey.models import given
from latentsurvey.program.nonresponse import Nonresponse, indicator_name
from latentsurvey.program.priors import Priors
from latentsurvey.program.pyro_model import PyroModel
from latentsurvey.program.specification import Specification
from latentsurvey.results.fit import Fit
from latentsurvey.results.fitting import fit
from latentsurvey.results.problem import Problem
from latentsurvey.settings import split_settings


def _as_design(design: Design | Mapping[str, Any] | None) -> Design | None:
    if not isinstance(design, Design | Mapping | None):
        raise InputError(f"`design` must be a Design, such as Design(weights='w'), not {design!r}.")
    return Design(**design) if isinstance(design, Mapping) else design


class Model(Specification):
    """A specification. It holds no data and no estimates, and fitting does not change it."""

    kind: str
    items: list[AnyItem] = pydantic.Field(min_length=1)
    priors: Priors = pydantic.Field(default_factory=Priors)
    nonresponse: Selection = pydantic.Field(default_factory=list)

    def __init__(self, items: Any = None, **settings: Any) -> None:
        super().__init__(**settings, **({} if items is None else {"items": self._as_list(items)}))

    @staticmethod
    def _as_list(items: Any) -> Any:
        return [items] if isinstance(items, Item | Mapping) else items

    @abstractmethod
    def implied_data(self, parameters: Mapping[str, float]) -> given.Implied:
        """The items, categories and levels that the names of given parameters imply."""

    def resolved(self, header: Sequence[str]) -> Self:
        items = [item.model_copy(update={"columns": select(item.columns, header)}) for item in self.items]
        model = self.model_copy(
            update={"items": items, "nonresponse": list(dict.fromkeys(select(self.nonresponse, header)))}
        )
        for column in set(model.nonresponse) - set(model.columns()):
            raise InputError(f"`nonresponse` names {column!r}, which is not one of the model's items.")
        return model

    def requests(self) -> list[ItemRequest]:
        return [item.request(column) for item in self.items for column in item.columns]

    def nonresponse_columns(self) -> list[str]:
        return list(self.nonresponse)

    def by_column(self) -> dict[str, Item]:
        """The item of each column and of each indicator of nonresponse, in a resolved specification."""
        indicators = {name: Binary(columns=name) for name in map(indicator_name, self.nonresponse)}
        return {column: item for item in self.items for column in item.columns} | indicators

    def fit(
        self,
        data: Any,
        *,
        design: Design | Mapping[str, Any] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        **settings: Any,
    ) -> Fit:
        """Fit the model.

        Parameters
        ----------
        data
            A pandas or Polars frame, an Arrow table, or the path of a file or a Parquet folder.
        design
            The sampling design. With one, estimates are weighted and intervals are design-based.
        log_dir
            A folder for TensorBoard events, and for checkpoints while the fit runs. Without it, nothing is written.
        resume
            Whether to go on from the checkpoints in `log_dir`.
        **settings
            The keys of `FitOptions` (`method`, `guide`, `seed` …) and of `DataOptions` (`counts`, `missing` …).
        """
        started = time.perf_counter()
        options, reading = split_settings(settings, FitOptions, DataOptions)
        if resume and log_dir is None:
            raise InputError("`resume` needs the `log_dir` of the interrupted fit.")
        problem = Problem(self, data, reading, _as_design(design), options)
        return fit(problem, started, None if log_dir is None else Path(log_dir).expanduser(), resume)

    def to_pyro(
        self,
        data: Any,
        *,
        guide: Literal["auto", "marginal", "amortized", "mean-field"] = "auto",
        batch_size: int | None = None,
        design: Design | Mapping[str, Any] | None = None,
        device: str = "cpu",
        seed: int = 0,
        **reading: Any,
    ) -> tuple[PyroModel, PyroGuide]:
        """A model and a guide for stock `pyro.infer.SVI` and `Predictive`.

        Both hold the data, so they take no arguments, or the indices of a batch. The plate `respondents` runs
        over the rows of `data`, and the guide starts where `fit` does. Of a `design` only the weights and
        the domain take part, so the guide's intervals are not design-based.
        """
        options = FitOptions(guide=guide, batch_size=batch_size, device=device, seed=seed)
        problem = Problem(self, data, DataOptions(**reading), _as_design(design), options)
        program, generator = problem.program, torch.Generator().manual_seed(seed)
        start = program.starts(problem.rows.preview, None, generator)[:1]
        start = program.align(start, start[0])
        rows = problem.all_rows()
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
        declared = given.declare(model.requests(), model.factor_columns(), implied, respondents, levels or {})
        nonresponse = Nonresponse(declared, model.nonresponse_columns())
        program = model.program(nonresponse, model.tally(nonresponse.coding, None), torch.device("cpu"))
        generator = torch.Generator().manual_seed(seed)
        return simulation.simulate(program, given.values(program, known, generator), respondents, generator)
