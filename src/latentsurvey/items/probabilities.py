"""The terms of a latent class model, whose parameters are the probabilities themselves."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.kernels.mixture import draw_index, one_hot
from latentsurvey.program.terms import Term


def group_of(rows: Rows) -> Tensor:
    """Each row's group. Without groups, all rows are in group 0."""
    return rows.factors[0] if len(rows.factors) else rows.factors.new_zeros(len(rows))


@dataclass(frozen=True, eq=False)
class ProbabilityTerm(Term):
    """A table of probabilities, found at `places` (classes, items, knots) in the values."""

    places: Tensor

    @property
    def items(self) -> int:
        return self.places.shape[1]

    @property
    def knots(self) -> int:
        return self.places.shape[2]

    def positions(self, rows: Rows | None) -> list[Tensor]:
        return [self.places]

    def log_prob(self, parameters: Sequence[Tensor], states: Tensor, rows: Rows | None) -> Tensor:
        return parameters[0].log()


class PrevalenceTerm(ProbabilityTerm):
    """log P(class | group): one item, whose answer is the row's group."""

    def write_features(self, rows: Rows, out: Tensor) -> None:
        one_hot(group_of(rows)[None], out)

    def write_answers(self, values: Tensor, states: Tensor, out: Rows, generator: torch.Generator | None) -> None:
        """Groups are given, not drawn."""


@dataclass(frozen=True, eq=False)
class ResponseTerm(ProbabilityTerm):
    """log P(answer | class) for items with the same number of categories.

    Under separate measurement an item counts once for each group, and `groups` says which.
    """

    columns: Tensor
    groups: Tensor | None

    def write_features(self, rows: Rows, out: Tensor) -> None:
        codes = rows.codes.index_select(0, self.columns)
        one_hot(codes if self.groups is None else codes.where(group_of(rows) == self.groups[:, None], -1), out)

    def write_answers(self, values: Tensor, states: Tensor, out: Rows, generator: torch.Generator | None) -> None:
        for item, column in enumerate(self.columns):
            drawn = draw_index(values[self.places[:, item]].log()[states], generator).to(torch.int8)
            if self.groups is not None:
                drawn = drawn.where(group_of(out) == self.groups[item], out.codes[column])
            out.codes[column] = drawn
