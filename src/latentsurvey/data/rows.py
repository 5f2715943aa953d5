"""Coded answers as tensors, with repeated rows collapsed into counts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

# Up to this size rows are always sorted into patterns, which makes a fit exactly independent of their order.
ALWAYS_COLLAPSED = 200_000
# Tables up to this size cost next to nothing in double precision.
DOUBLE_PRECISION_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Rows:
    """Respondents, or patterns of answers with their counts, along the last axis.

    Attributes
    ----------
    codes : (categorical items, rows) int8, -1 for no answer.
    values : (continuous items, rows) float64, standardised, NaN for no answer.
    factors : (factors, rows) int32 groups and random-effect levels, -1 where unknown.
    counts : (rows,) float64.
    """

    codes: Tensor
    values: Tensor
    factors: Tensor
    counts: Tensor

    @classmethod
    def from_numpy(cls, *arrays: np.ndarray) -> Self:
        return cls(*(torch.from_numpy(np.require(array, requirements="CW")) for array in arrays))

    def _tensors(self) -> tuple[Tensor, ...]:
        return self.codes, self.values, self.factors, self.counts

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        return Rows(*(tensor[..., index] for tensor in self._tensors()))

    def to(self, device: torch.device) -> "Rows":
        return Rows(*(tensor.to(device) for tensor in self._tensors()))

    def chunks(self, size: int) -> Iterator["Rows"]:
        for start in range(0, len(self), size):
            yield self[start : start + size]

    @cached_property
    def total(self) -> float:
        """The number of respondents."""
        return float(self.counts.sum())

    @cached_property
    def error_gain(self) -> float:
        """The factor by which independent errors in the rows' terms grow in their weighted total."""
        return float(self.counts.norm())

    @cached_property
    def dtype(self) -> torch.dtype:
        """Single precision, unless double is free or large counts would magnify its rounding."""
        exact = len(self) <= DOUBLE_PRECISION_ROWS or self.error_gain > 1e4
        return torch.float64 if exact else torch.float32

    @cached_property
    def _cumulative_counts(self) -> Tensor:
        return self.counts.cumsum(0)

    def answered(self) -> Tensor:
        """How many items each row has an answer to."""
        return (self.codes >= 0).sum(0) + (~self.values.isnan()).sum(0)

    def sample(self, size: int, generator: torch.Generator) -> "Rows":
        """Draw `size` respondents, or return all rows where that would save little.

        One comes from each equal stretch of the data, so a sorted file is sampled as well as a shuffled one.
        """
        if len(self) <= 2 * size:
            return self
        offsets = torch.rand(size, generator=generator, dtype=torch.float64) + torch.arange(size)
        places = offsets.to(self.counts.device) * (self._cumulative_counts[-1] / size)
        drawn = torch.searchsorted(self._cumulative_counts, places).clamp_max(len(self) - 1)
        index, counts = drawn.unique_consecutive(return_counts=True)
        return replace(self[index], counts=counts.double())

    def split(self, share: float, generator: torch.Generator) -> tuple["Rows", "Rows"]:
        """Set each respondent aside with probability `share`, and return the rest and those."""
        whole = self.counts.floor()
        aside = torch.binomial(whole, torch.full_like(whole, share), generator=generator)
        return replace(self, counts=self.counts - aside).informative(), replace(self, counts=aside).informative()

    def informative(self) -> "Rows":
        """The rows that stand for somebody who answered something."""
        keep = ~self.values.isnan().all(0)
        if len(self.codes):
            keep |= self.codes.amax(0) >= 0
        keep &= self.counts > 0
        return self if keep.all() else self[keep.nonzero()[:, 0]]

    def collapsed(self) -> "Rows":
        """The distinct rows, unless the data is large and has too few repeats to repay the sorting."""
        if len(self) > ALWAYS_COLLAPSED:
            probe = self[torch.randint(len(self), (32_768,), generator=torch.Generator().manual_seed(0)).unique()]
            if len(np.unique(probe._keys())) > 0.95 * len(probe):
                return self
        return self.distinct()

    def distinct(self) -> "Rows":
        """The distinct rows, sorted, with their total counts. They must be on the CPU."""
        distinct, pattern = np.unique(self._keys(), return_inverse=True)
        example = np.empty(len(distinct), np.int64)
        example[pattern] = np.arange(len(self))
        counts = np.bincount(pattern, self.counts.numpy())
        return replace(self[torch.from_numpy(example)], counts=torch.from_numpy(counts))

    def _keys(self) -> np.ndarray:
        """An integer for each row that is equal, and ordered, as the rows are."""
        ranks = (np.unique(column, return_inverse=True)[1] for column in self.values.numpy())
        keys, span = np.zeros(len(self), np.int64), 1
        for column in (*self.factors.numpy(), *self.codes.numpy(), *ranks):
            # Digits run from -1, so one more place than the largest digit needs.
            radix = int(column.max(initial=0)) + 2
            if span * radix >= 2**62:
                keys, span = np.unique(keys, return_inverse=True)[1], len(self) + 1
            keys *= radix
            keys += column
            span *= radix
        return keys
