"""Rows' scores and the observed information, by Louis's identity.

With s the gradient of log p(row, state), a row's score is E[s] and its information is E[-∇s] - Cov[s],
over its posterior of the state. All derivatives are with respect to the values, not the free coordinates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from latentsurvey.data.rows import Data, Rows
from latentsurvey.kernels.arrow import Arrow
from latentsurvey.kernels.derivatives import gradients
from latentsurvey.kernels.mixture import contrasts, exponentiate_
from latentsurvey.program.layout import Layout
from latentsurvey.program.likelihood import Likelihood
from latentsurvey.program.terms import Term


class _Slopes:
    """A term's value and elementwise derivatives, each (states, items, rows or knots)."""

    @torch.enable_grad()
    def __init__(self, term: Term, values: Tensor, states: Tensor, rows: Rows | None) -> None:
        shape = (len(states), term.items, term.knots if rows is None else len(rows))
        self.positions, self.effects = term.positions(rows), term.effects
        self._inputs = [tensor.expand(shape).requires_grad_() for tensor in term.gather(values.detach(), rows)]
        log_prob = term.log_prob(self._inputs, states.to(values.dtype)[:, None, None], rows)
        self._first = gradients(log_prob.sum(), self._inputs, again=True)
        self.log_prob = log_prob.detach()
        self.first = [tensor.detach() for tensor in self._first]

    @torch.enable_grad()
    def subtract_curvature(self, weights: Tensor, matrix: Arrow) -> None:
        shared = len(self.positions) - self.effects
        for p, (first, row) in enumerate(zip(self._first, self.positions, strict=True)):
            seconds = gradients((first * weights).sum(), self._inputs[p:])
            for q, second in enumerate(seconds, p):
                i, j = torch.broadcast_tensors(row, self.positions[q])
                amount = -second.sum_to_size(i.shape)
                add = matrix.add_to_top if p < shared else matrix.add_to_blocks
                add(i, j, amount)
                if p != q and (p < shared) == (q < shared):
                    add(j, i, amount)


@dataclass(frozen=True)
class Vectors:
    """A vector over the values for each row.

    Attributes
    ----------
    shared : (shared values, rows).
    positions, amounts : (effects in a row, rows): where the row's few random effects are, and their entries.
    """

    shared: Tensor
    positions: Tensor
    amounts: Tensor

    def add_outer_products(self, weights: Tensor, matrix: Arrow) -> None:
        weighted = self.shared * weights
        matrix.top[:, : len(weighted)] += weighted @ self.shared.T
        for position, amount in zip(self.positions, self.amounts, strict=True):
            matrix.top.scatter_add_(1, position.expand_as(weighted), (weighted * amount).double())
            matrix.add_to_blocks(position, self.positions, self.amounts * (amount * weights))


class Derivatives:
    """The likelihood's derivatives at one vector of values."""

    def __init__(self, likelihood: Likelihood, layout: Layout, values: Tensor, dtype: torch.dtype) -> None:
        self.likelihood, self.layout, self.values, self.dtype = likelihood, layout, values, dtype
        self._table = likelihood.table(values).to(dtype)
        self._tabled = [_Slopes(term, values, likelihood.states, None) for term in likelihood.tabled]
        # The table's Jacobian is sparse: keep a row over states for each (value, feature) pair that it links.
        keys, slopes, start = [], [], 0
        for term in self._tabled:
            size = term.log_prob[0].numel()
            features = torch.arange(start, start + size, device=values.device).view(term.log_prob.shape[1:])
            keys += [(at * likelihood.width + features).flatten(1) for at in term.positions]
            slopes += [first.flatten(1) for first in term.first]
            start += size
        states = len(likelihood.states)
        empty = values.new_zeros(states, 0)
        pairs, pair = torch.cat([empty.long(), *(key.expand(states, -1) for key in keys)], 1).unique(
            return_inverse=True
        )
        self._slopes = (
            values.new_zeros(states, len(pairs)).scatter_add_(1, pair, torch.cat([empty, *slopes], 1)).T.to(dtype)
        )
        self._value, self._feature = pairs // likelihood.width, pairs % likelihood.width

    def _chunks(self, rows: Data) -> Iterator[tuple[Rows, Tensor, list[_Slopes], Tensor]]:
        likelihood = self.likelihood
        # Outer products need long rows to run well, whatever that does to the cache.
        for chunk in rows.chunks(max(int(2048 * likelihood.room.share), likelihood.chunk_size(len(self._value)))):
            features = likelihood.features(chunk, self.dtype)
            direct = [_Slopes(term, self.values.to(self.dtype), likelihood.states, chunk) for term in likelihood.direct]
            posterior = self._table @ features
            for term in direct:
                posterior += term.log_prob.sum(1)
            posterior /= exponentiate_(posterior)[1]
            yield chunk, features, direct, posterior

    def _average(self, weights: Tensor, linked: Tensor, direct: Sequence[_Slopes]) -> Vectors:
        """Σ over states of `weights` times the gradient of log p(row, state)."""
        shared = weights.new_zeros(len(self.layout.shared), weights.shape[1])
        shared.index_add_(0, self._value, (self._slopes @ weights).mul_(linked))
        positions, entries = [shared[:0].long()], [shared[:0]]
        for term in direct:
            for p, (at, first) in enumerate(zip(term.positions, term.first, strict=True)):
                amounts = (first * weights[:, None]).sum(0)
                if p < len(term.positions) - term.effects:
                    shared.scatter_add_(0, at[0].expand_as(amounts), amounts)
                else:
                    positions.append(at[0])
                    entries.append(amounts)
        return Vectors(shared, torch.cat(positions), torch.cat(entries))

    def scores(self, rows: Rows) -> Iterator[Vectors]:
        """The gradient of each row's log-likelihood, chunk by chunk."""
        for _, features, direct, posterior in self._chunks(rows):
            yield self._average(posterior, features.index_select(0, self._feature), direct)

    def information(self, rows: Data) -> Arrow:
        """The negative Hessian of the counted total of the rows' log-likelihoods."""
        matrix = self.likelihood.room.attempt(lambda: self._information(rows))
        rows.ranks.sum_(matrix.top, matrix.blocks)
        return matrix

    def _information(self, rows: Data) -> Arrow:
        effects, width = self.layout.effects, self.likelihood.width
        matrix = Arrow.zeros(len(self.layout.shared), effects.blocks if effects else 1, self.values)
        moments = torch.zeros_like(self._table, dtype=torch.float64)
        continuous = self.likelihood.continuous
        squares = moments.new_zeros(0 if continuous else len(moments), width, width)
        for chunk, features, direct, posterior in self._chunks(rows):
            counts, linked = chunk.counts.to(self.dtype), features.index_select(0, self._feature)
            weights = posterior * counts
            moments += weights @ features.T
            for term in direct:
                term.subtract_curvature(weights[:, None], matrix)
            if continuous:
                for contrast in contrasts(posterior, self.likelihood.states.to(self.dtype), self._degree):
                    self._average(contrast, linked, direct).add_outer_products(-counts, matrix)
            else:
                self._average(posterior, linked, direct).add_outer_products(counts, matrix)
                for square, weight in zip(squares, weights, strict=True):
                    square += (features * weight) @ features.T
        for square, slopes in zip(squares, self._slopes.T.double(), strict=False):
            # E[s sᵀ] class by class, since each class moves few of the values.
            (used,) = slopes.nonzero(as_tuple=True)
            value, feature, slope = self._value[used], self._feature[used], slopes[used]
            matrix.add_to_top(value[:, None], value, -square[feature[:, None], feature] * slope[:, None] * slope)
        blocks = moments.split([*(term.log_prob[0].numel() for term in self._tabled), 1], 1)
        for term, block in zip(self._tabled, blocks, strict=False):
            term.subtract_curvature(block.reshape(term.log_prob.shape), matrix)
        return matrix

    @property
    def _degree(self) -> int:
        """The more items, the narrower a posterior, and the nearer the scores are to linear across it."""
        items = sum(term.items for term in self.likelihood.terms)
        return 10 if self.dtype == torch.float64 or items < 10 else 4 if items < 100 else 2
