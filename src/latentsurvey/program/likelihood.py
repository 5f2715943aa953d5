"""The likelihood of every model: log p(row) = logsumexp over states of (log-weight + Σ terms)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from latentsurvey.data.rows import Data, Rows
from latentsurvey.kernels.mixture import draw_index, exponentiate_
from latentsurvey.program.terms import Term

# Elements in the largest array of a chunk: within a CPU's cache, and enough to fill a GPU.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**19, 2**26


T = TypeVar("T")


@dataclass
class Room:
    """The share of a full chunk that the device has been found to hold."""

    share: float = 1.0

    def attempt(self, work: Callable[[], T]) -> T:
        """Do `work`, which sizes its chunks by `share`, again with smaller ones if memory runs out."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.share < 1e-3:
                    raise
                self.share /= 4


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Terms, and the latent states that they are summed over.

    Attributes
    ----------
    states : (states,) nodes of a trait, or class numbers.
    log_weights : (states,) the part of a state's weight that no parameter moves.
    continuous : whether the states are nodes.
    log_units : (continuous items,) log SDs, which turn densities of standardised answers into the user's units.
    accurate : False if no affordable grid agreed with a finer one.
    """

    terms: Sequence[Term]
    states: Tensor
    log_weights: Tensor
    continuous: bool
    log_units: Tensor
    accurate: bool = True
    room: Room = field(default_factory=Room)

    @cached_property
    def tabled(self) -> list[Term]:
        return [term for term in self.terms if term.tabled]

    @cached_property
    def direct(self) -> list[Term]:
        return [term for term in self.terms if not term.tabled]

    @cached_property
    def width(self) -> int:
        """The number of features. The last is a constant, for the log-weights."""
        return 1 + sum(term.items * term.knots for term in self.tabled)

    @cached_property
    def _depth(self) -> int:
        """The elements that one draw and one row need in the largest array."""
        return len(self.states) * max([1, *(term.items for term in self.direct)])

    @property
    def _elements(self) -> int:
        return int(self.room.share * (_CPU_ELEMENTS if self.states.is_cpu else _GPU_ELEMENTS))

    def chunk_size(self, per_row: int = 0) -> int:
        """Rows in a chunk, for a caller whose own largest array has `per_row` elements in a row."""
        return 256 * max(1, self._elements // max(self.width, self._depth, per_row) // 256)

    def cost(self, rows: Data) -> float:
        """The work of one gradient at one draw, in elementwise operations.

        Algorithms are chosen by this and not by the clock, so that a seed gives one result on any machine.
        """
        per_row = 1 + self.width / 20 + 8 * sum(term.items for term in self.direct)
        return len(self.states) * (len(rows) * per_row + 15 * self.width)

    def table(self, values: Tensor) -> Tensor:
        """(..., states, features)"""
        states = self.states.to(values.dtype)[:, None, None]
        parts = [term.evaluate(values, states, None).flatten(-2) for term in self.tabled]
        return torch.cat([*parts, self.log_weights.to(values.dtype)[:, None].expand(*values.shape[:-1], -1, 1)], -1)

    def features(self, rows: Rows, dtype: torch.dtype) -> Tensor:
        """(features, rows)"""
        features = torch.empty(self.width, len(rows), dtype=dtype, device=self.states.device)
        *blocks, constant = features.split([*(term.items * term.knots for term in self.tabled), 1])
        for term, block in zip(self.tabled, blocks, strict=True):
            term.write_features(rows, block.unflatten(0, (term.items, term.knots)))
        constant.fill_(1)
        return features

    def _add_up(self, terms: Sequence[Term], values: Tensor, states: Tensor, rows: Rows) -> Tensor:
        parts = [term.evaluate(values, states.to(values.dtype), rows) for term in terms]
        first, *rest = (part.squeeze(-2) if part.shape[-2] == 1 else part.sum(-2) for part in parts)
        return sum(rest, first)

    def _log_scale(self, rows: Rows) -> Tensor:
        return -self.log_units @ (~rows.values.isnan()).double()

    def log_joint(self, values: Tensor, rows: Rows, table: Tensor | None = None) -> Tensor:
        """log p(row, state) as (..., states, rows), in the precision of `values`, whose `table` may be at hand."""
        joint = (self.table(values) if table is None else table) @ self.features(rows, values.dtype)
        if len(self.log_units):
            joint = joint + self._log_scale(rows).to(values.dtype)
        if self.direct:
            joint = joint + self._add_up(self.direct, values, self.states[:, None, None], rows)
        return joint

    def log_conditional(self, values: Tensor, states: Tensor, rows: Rows) -> Tensor:
        """log p(row | trait) as (..., states, rows), at each row's own `states` (..., states, rows)."""
        return self._add_up(self.terms, values, states.unsqueeze(-2), rows) + self._log_scale(rows).to(values.dtype)

    def log_prob(self, values: Tensor, rows: Rows) -> Tensor:
        """Each row's log-likelihood, (..., rows)."""
        size = self.chunk_size(len(self.states) * values[..., 0].numel())
        table = self.table(values)
        return torch.cat([self.log_joint(values, chunk, table).logsumexp(-2) for chunk in rows.chunks(size)], -1)

    def total(self, values: Tensor, rows: Data, *, gradient: bool = True) -> tuple[Tensor, Tensor]:
        """The counted sum of `log_prob` at each row of `values` (draws, values), and its gradient or zeros.

        This is the fast path: no graph outlives a chunk, and the tabled terms need none at all.
        """
        dtype = rows.dtype

        def work() -> list[tuple[Tensor, Tensor]]:
            group = max(1, 8 * self._elements // (len(self.states) * self.width))
            return [self._total(part.detach(), rows, dtype, gradient) for part in values.split(group)]

        with torch.set_grad_enabled(gradient):
            total, slope = (torch.cat(parts) for parts in zip(*self.room.attempt(work), strict=True))
        rows.ranks.sum_(total, slope)
        return total, slope

    def _summable(self, table: Tensor, dtype: torch.dtype) -> Tensor:
        """The table in steps so coarse that a row's sum of entries is exact.

        Rounding in those sums is the same for most rows, and would add up to a whole unit in a million.
        """
        step = 2.0 ** (1 + sum(term.items for term in self.tabled).bit_length()) * torch.finfo(dtype).eps / 2
        return table if dtype == torch.float64 else ((table / step).round() * step).to(dtype)

    def _total(self, values: Tensor, rows: Data, dtype: torch.dtype, gradient: bool) -> tuple[Tensor, Tensor]:
        slope, total = torch.zeros_like(values), values.new_zeros(len(values))
        table = self.table(values.requires_grad_(gradient))
        rounded, moments = self._summable(table.detach(), dtype), torch.zeros_like(table)
        for chunk in rows.chunks(self.chunk_size()):
            features, counts = self.features(chunk, dtype), chunk.counts.to(dtype)
            if len(self.log_units):
                total += self._log_scale(chunk) @ chunk.counts
            step = max(1, self._elements // (self._depth * len(chunk)))
            for start in range(0, len(values), step):
                part = slice(start, start + step)
                weights = rounded[part] @ features
                if self.direct:
                    leaf = values[part].detach().to(dtype).requires_grad_(gradient)
                    direct = self._add_up(self.direct, leaf, self.states[:, None, None], chunk)
                    weights += direct.detach()
                log_marginal, scale = exponentiate_(weights)
                total[part] += log_marginal.double() @ chunk.counts
                moments[part] += weights.mul_(counts / scale) @ features.T
                if gradient and self.direct:
                    slope[part] += torch.autograd.grad(direct.flatten() @ weights.flatten(), leaf)[0]
        # Every row shares the table's rounding, so it adds up instead of averaging out. Undo it.
        total += (moments * (table.detach() - rounded)).sum((1, 2))
        if table.requires_grad:
            slope += torch.autograd.grad((moments * table).sum(), values)[0]
        return total, slope

    def simulate(
        self, values: Tensor, rows: Rows, generator: torch.Generator | None, states: Tensor | None = None
    ) -> Rows:
        """Draw complete answers for the groups and levels in `rows`, and the `states` unless they are given."""
        blank = Rows(
            torch.full_like(rows.codes, -1),
            torch.full_like(rows.values, torch.nan),
            rows.factors,
            rows.counts,
        )
        if states is None and self.continuous:
            states = torch.randn(len(rows), generator=generator, dtype=values.dtype).to(values.device)
        elif states is None:
            chunks = blank.chunks(self.chunk_size())
            states = torch.cat([draw_index(self.log_joint(values, chunk).T, generator) for chunk in chunks])
        for term in self.terms:
            term.write_answers(values, states, blank, generator)
        return blank
