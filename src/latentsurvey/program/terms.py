"""The summands of log p(answers, state)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows


class Term(ABC):
    """Items that share one formula.

    The formula is elementwise over (states, items, rows) in a few parameters that are gathered from the
    vector of values. That is all that autograd needs to give every row's scores and curvature at once.

    If the parameters are the same in every row, the term is *tabled*: it is evaluated once at a few answers,
    its knots, and the rows enter through a matrix product with their features. Where the methods below take
    `rows`, None stands for the knots.
    """

    @property
    @abstractmethod
    def items(self) -> int: ...

    @property
    @abstractmethod
    def knots(self) -> int: ...

    @property
    def effects(self) -> int:
        """How many of the parameters, the last ones, are random effects that differ by row."""
        return 0

    @property
    def tabled(self) -> bool:
        return not self.effects

    @abstractmethod
    def positions(self, rows: Rows | None) -> Sequence[Tensor]:
        """Where each parameter of the formula lies in the values. Each broadcasts to (states, items, rows)."""

    @abstractmethod
    def log_prob(self, parameters: Sequence[Tensor], states: Tensor, rows: Rows | None) -> Tensor:
        """(..., states, items, rows), 0 where there is no answer. `states` is (states, 1, 1 or rows)."""

    @abstractmethod
    def write_features(self, rows: Rows, out: Tensor) -> None:
        """Fill `out` (items, knots, rows) so that weighting the knots by it gives each row's log-probability."""

    @abstractmethod
    def write_answers(self, values: Tensor, states: Tensor, out: Rows, generator: torch.Generator | None) -> None:
        """Overwrite these items' answers in `out` with draws, given one vector of values and each row's state."""

    def offsets(self, values: Tensor, rows: Rows) -> Tensor:
        """(items, rows): the sum of each row's known random effects, at one vector of values."""
        return values.new_zeros(self.items, len(rows))

    def gather(self, values: Tensor, rows: Rows | None) -> list[Tensor]:
        return [values.index_select(-1, at.flatten()).unflatten(-1, at.shape) for at in self.positions(rows)]

    def evaluate(self, values: Tensor, states: Tensor, rows: Rows | None) -> Tensor:
        return self.log_prob(self.gather(values, rows), states, rows)
