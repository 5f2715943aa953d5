"""Rows' scores and the observed information, by Louis's identity.

With s the gradient of log p(row, state), a row's score is E[s] and its information is E[-∇s] - Cov[s],
over its posterior of the state. All derivatives are with respect to the values, not the free coordinates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.kernels.derivatives import gradients
from latentsurvey.kernels.mixture import contrasts, exponentiate_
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
    def subtract_curvature(self, weights: Tensor, matrix: Tensor) -> None:
        for p, (first, row) in enumerate(zip(self._first, self.positions, strict=True)):
            seconds = gradients((first * weights).sum(), self._inputs[p:])
            for q, (second, column) in enumerate(zip(seconds, self.positions[p:], strict=True)):
                i, j = torch.broadcast_tensors(row, column)
                amount = -second.sum_to_size(i.shape).double()
                _scatter(matrix, i, j, amount)
                if q:
                    _scatter(matrix, j, i, amount)


def _scatter(matrix: Tensor, rows: Tensor, columns: Tensor, amounts: Tensor) -> None:
    matrix.view(-1).index_add_(0, (rows * len(matrix) + columns).flatten(), amounts.flatten().to(matrix.dtype))


@dataclass(frozen=True)
class _Vectors:
    """A vector over the values for each row: dense in the shared ones, and the row's own few random effects."""

    shared: Tensor
    effects: Sequence[tuple[Tensor, Tensor]]

    def add_outer_products(self, weights: Tensor, matrix: Tensor) -> None:
        size = len(self.shared)
        weighted = self.shared * weights
        matrix[:size, :size] += weighted @ self.shared.T
        if not self.effects:
            return
        positions, amounts = (torch.cat(part) for part in zip(*self.effects, strict=True))
        cross = weighted.new_zeros(size, len(matrix) - size)
        for position, amount in zip(positions, amounts, strict=True):
            cross.index_add_(1, position - size, weighted * amount)
            _scatter(matrix, position, positions, amounts * (amount * weights))
        matrix[:size, size:] += cross
        matrix[size:, :size] += cross.T


class Derivatives:
    """The likelihood's derivatives at one vector of values, whose first `shared` are not random effects."""

    def __init__(self, likelihood: Likelihood, values: Tensor, shared: int, dtype: torch.dtype) -> None:
        self.likelihood, self.values, self.shared, self.dtype = likelihood, values, shared, dtype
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

    def _chunks(self, rows: Rows) -> Iterator[tuple[Rows, Tensor, list[_Slopes], Tensor]]:
        likelihood = self.likelihood
        # Outer products need long rows to run well, whatever that does to the cache.
        for chunk in rows.chunks(max(2048, likelihood.chunk_size(len(self._value)))):
            features = likelihood.features(chunk, self.dtype)
            direct = [_Slopes(term, self.values.to(self.dtype), likelihood.states, chunk) for term in likelihood.direct]
            posterior = self._table @ features
            for term in direct:
                posterior += term.log_prob.sum(1)
            posterior /= exponentiate_(posterior)[1]
            yield chunk, features, direct, posterior

    def _average(self, weights: Tensor, linked: Tensor, direct: Sequence[_Slopes]) -> _Vectors:
        """Σ over states of `weights` times the gradient of log p(row, state)."""
        shared = weights.new_zeros(self.shared, weights.shape[1])
        shared.index_add_(0, self._value, (self._slopes @ weights).mul_(linked))
        effects = []
        for term in direct:
            for p, (at, first) in enumerate(zip(term.positions, term.first, strict=True)):
                amounts = (first * weights[:, None]).sum(0)
                if p < len(term.positions) - term.effects:
                    shared.scatter_add_(0, at[0].expand_as(amounts), amounts)
                else:
                    effects.append((at[0], amounts))
        return _Vectors(shared, effects)

    def scores(self, rows: Rows) -> Tensor:
        """(shared values, rows): the gradient of each row's log-likelihood."""
        chunks = self._chunks(rows)
        return torch.cat([self._average(r, x[self._feature], direct).shared for _, x, direct, r in chunks], 1)

    def information(self, rows: Rows) -> Tensor:
        """The negative Hessian of the counted total of the rows' log-likelihoods."""
        matrix = self.values.new_zeros(len(self.values), len(self.values))
        moments = torch.zeros_like(self._table, dtype=torch.float64)
        continuous = self.likelihood.continuous
        squares = moments.new_zeros(0 if continuous else len(moments), self.likelihood.width, self.likelihood.width)
        for chunk, features, direct, posterior in self._chunks(rows):
            counts, linked = chunk.counts.to(self.dtype), features[self._feature]
            weights = posterior * counts
            moments += weights @ features.T
            for term in direct:
                term.subtract_curvature(weights[:, None], matrix)
            if continuous:
                # Data that is large enough for single precision has many items, and so narrow posteriors.
                degree = 10 if self.dtype == torch.float64 else 4
                for contrast in contrasts(posterior, self.likelihood.states.to(self.dtype), degree):
                    self._average(contrast, linked, direct).add_outer_products(-counts, matrix)
            else:
                self._average(posterior, linked, direct).add_outer_products(counts, matrix)
                for square, weight in zip(squares, weights, strict=True):
                    square += (features * weight) @ features.T
        for square, slopes in zip(squares, self._slopes.T.double(), strict=False):
            # E[s sᵀ] class by class, since each class moves few of the values.
            (used,) = slopes.nonzero(as_tuple=True)
            value, feature, slope = self._value[used], self._feature[used], slopes[used]
            _scatter(matrix, value[:, None], value, -square[feature[:, None], feature] * slope[:, None] * slope)
        blocks = moments.split([*(term.log_prob[0].numel() for term in self._tabled), 1], 1)
        for term, block in zip(self._tabled, blocks, strict=False):
            term.subtract_curvature(block.reshape(term.log_prob.shape), matrix)
        return (matrix + matrix.T) / 2
