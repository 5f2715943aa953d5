"""Maximum likelihood for many sets of counts on one table, all at once by BFGS.

A step of Newton's method on a small table is nearly all overhead, which a batch of gradients shares.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from latentsurvey.data.rows import CPU, Rows
from latentsurvey.inference.objective import Objective
from latentsurvey.kernels.derivatives import second_order, value_and_gradient
from latentsurvey.kernels.linalg import covariance_root
from latentsurvey.program.likelihood import Likelihood
from latentsurvey.program.program import Program

_MAX_STEPS, _RADIUS = 300, 1.0
# BFGS underrates what is left to gain in a flat direction, so this is far below the tolerance of Newton's method.
_DECREMENT = 1e-9
# A free coordinate beyond this stands for a probability that is next to nothing.
_FAR = 8.0
# A batch pays for every data set's share of all rows, and beyond these that outweighs the overhead.
_MOST_ROWS = 8192

# From points (some, free) and their places among all, to their heights and gradients.
Slope = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Table:
    """The distinct `rows` of some data sets, and each one's `counts` (data sets, rows) in them."""

    rows: Rows
    counts: Tensor

    @staticmethod
    def of(samples: Sequence[Rows]) -> "Table | None":
        """None where the data sets have too few rows in common for it to pay."""
        joined = Rows.joined(samples)
        _, example, pattern = np.unique(joined.to(CPU)._keys(), return_index=True, return_inverse=True)
        if len(example) > _MOST_ROWS:
            return None
        owner = np.repeat(np.arange(len(samples)), [len(rows) for rows in samples])
        cells = torch.from_numpy(owner * len(example) + pattern).to(joined.device)
        counts = cells.bincount(joined.counts, len(samples) * len(example)).view(len(samples), -1)
        return Table(replace(joined[torch.from_numpy(example).to(joined.device)], counts=counts.mean(0)), counts)


def _updated(inverse: Tensor, move: Tensor, change: Tensor) -> Tensor:
    """The inverse curvatures after a `move` that lowered the gradient by `change`. Without a bend they grow."""
    bend = (move * change).sum(1)[:, None, None]
    pulled = inverse @ change[..., None]
    cross, stretch = pulled * move[:, None], 1 + change[:, None] @ pulled / bend
    updated = inverse + (stretch * move[..., None] * move[:, None] - cross - cross.mT) / bend
    return updated.where(bend > 0, 2 * inverse)


def _bfgs(slope: Slope, free: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """The points that are reached from `free`, and whether each has settled."""
    free, active = free.clone(), torch.arange(len(free), device=free.device)
    settled, length = torch.zeros_like(active, dtype=torch.bool), torch.ones_like(free[:, 0])
    height, gradient = slope(free, active)
    inverse = inverse.expand(len(free), -1, -1)
    for _ in range(_MAX_STEPS):
        step = (inverse @ gradient[..., None])[..., 0]
        settled[active] = (step * gradient).sum(1).abs() < _DECREMENT
        going = ~settled[active] & (length > 1e-6)
        if not going.any():
            break
        active, length, height, gradient, inverse, step = (
            own[going] for own in (active, length, height, gradient, inverse, step)
        )
        move = step * (length / (step.abs().amax(1) / _RADIUS).clamp_min(1))[:, None]
        reached, onward = slope(free[active] + move, active)
        # Near the peak a gain is lost in the rounding of the height.
        better = reached > height - 1e-14 * height.abs()
        free[active] += move.where(better[:, None], 0)
        inverse = _updated(inverse, move, gradient - onward).where(better[:, None, None], inverse)
        height, gradient = reached.where(better, height), onward.where(better[:, None], gradient)
        length = (length / 3).where(~better, 1)
    return free, settled


def _stranded(slope: Slope, free: Tensor) -> Tensor:
    """Whether a step back from a boundary gains. The gradient vanishes out there, whichever way it points."""
    everyone, far = torch.arange(len(free), device=free.device), free.abs() > _FAR
    height, stranded = slope(free, everyone)[0], torch.zeros_like(far[:, 0])
    for axis in far.any(0).nonzero()[:, 0].tolist():
        at = everyone[far[:, axis]]
        back = free[at]
        back[:, axis] = back[:, axis].sign() * _FAR
        stranded[at] |= slope(back, at)[0] > height[at] + 1e-6
    return stranded


@torch.no_grad()
def peaks(program: Program, table: Table, starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From a start (data sets, values) for each: the values, their log-likelihoods, and whether they settled."""
    layout, rows, objective = program.layout, table.rows, Objective(program.layout, bayesian=False)

    def totals(likelihood: Likelihood, counts: Tensor, values: Tensor) -> Tensor:
        return (likelihood.log_prob(values, rows) * counts).sum(-1)

    def slope(likelihood: Likelihood, free: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        size = max(1, 4 * program.room.elements // (likelihood.depth * len(rows)))
        heights, gradients = zip(
            *(
                value_and_gradient(objective.using(partial(totals, likelihood, table.counts[own])), points)
                for points, own in zip(free.split(size), at.split(size), strict=True)
            ),
            strict=True,
        )
        return torch.cat(heights), torch.cat(gradients)

    free, likelihood = layout.free(starts), program.likelihood(starts[:1], rows)
    root = covariance_root(-second_order(objective.using(partial(totals, likelihood, rows.counts)), free[0])[2], 1.0)
    while True:
        free, settled = _bfgs(partial(slope, likelihood), free, root @ root.T)
        settled &= ~_stranded(partial(slope, likelihood), free)
        values = layout.values(free)
        # Under heterogeneity the peaks may need a finer grid than the start did.
        if not likelihood.accurate or (finer := program.likelihood(values, rows, likelihood)) is likelihood:
            return values, totals(likelihood, table.counts, values), settled
        likelihood = finer
