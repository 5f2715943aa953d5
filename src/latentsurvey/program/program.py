"""The contract between a model and everything that fits, checks or reports it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latentsurvey.data.coding import Coding
from latentsurvey.data.rows import Data, Rows
from latentsurvey.program.layout import Layout
from latentsurvey.program.likelihood import Likelihood
from latentsurvey.program.names import Name
from latentsurvey.program.nonresponse import Nonresponse
from latentsurvey.program.sites import Support

# Totals over the fitted data that decide which parameters exist. They are saved with a fit.
Tally = Mapping[str, Tensor]


@dataclass(frozen=True)
class Quantity:
    """A row of the summary. One that no answer bears on is not `estimated`."""

    name: Name
    support: Support
    estimated: bool = True


class Program(ABC):
    """A specification bound to a coding of the data and to a device."""

    nonresponse: Nonresponse
    tally: Tally
    layout: Layout
    quantities: list[Quantity]
    # What a user can change when the model is not identified.
    ways_to_identify: str

    @property
    def coding(self) -> Coding:
        return self.nonresponse.coding

    @property
    def measures(self) -> int:
        """How many of the items, the first ones, are questions and not indicators of nonresponse."""
        return len(self.nonresponse.observed.items)

    @abstractmethod
    def likelihood(self, values: Tensor, rows: Data, coarsest: Likelihood | None = None) -> Likelihood:
        """The likelihood, with states that integrate these rows accurately at all of `values` (draws, values)."""

    @abstractmethod
    def scoring_likelihood(self, values: Tensor, rows: Data) -> Likelihood:
        """The likelihood, with states that suit any rows, so that no score depends on the others."""

    @abstractmethod
    def starts(self, rows: Rows, count: int | None, generator: torch.Generator) -> Tensor:
        """Values (starts, values) to climb from, the most promising first."""

    @abstractmethod
    def generic_values(self, generator: torch.Generator) -> Tensor:
        """Moderate random values, at which no coincidence hides or adds information."""

    @abstractmethod
    def align(self, draws: Tensor, reference: Tensor) -> Tensor:
        """Relabel `draws` (draws, values) by the likelihood's symmetries into the form that is reported.

        Where the labels follow from no rule for single draws, each is first matched to `reference`.
        """

    @abstractmethod
    def report(self, values: Tensor) -> Tensor:
        """(..., quantities) in the user's units. The shared values alone give all but the random effects."""

    @abstractmethod
    def describe_states(self, posterior: Tensor, states: Tensor) -> dict[str, np.ndarray]:
        """The columns of the scores, from each row's probabilities (states, rows) of `states` (states, 1 or rows)."""

    @abstractmethod
    def notes(self, values: Tensor) -> list[str]:
        """What a user should know about the estimate `values`."""

    def require_factors(self, rows: Rows) -> None:  # noqa: B027
        """Refuse rows whose groups or levels the model cannot use."""
