"""Rotation of factor loadings towards simple structure, by gradient projection (Jennrich)."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from latentsurvey.kernels.derivatives import value_and_gradient
from latentsurvey.kernels.linalg import normal

Rotation = Literal["oblimin", "geomin", "varimax"]

# Each takes squared loadings (..., items, traits), and is least at a simple structure.
_CRITERIA: dict[Rotation, Callable[[Tensor], Tensor]] = {
    "oblimin": lambda squares: (squares * (squares.sum(-1, keepdim=True) - squares)).sum((-2, -1)) / 4,
    "geomin": lambda squares: (squares + 0.01).log().mean(-1).exp().sum(-1),
    "varimax": lambda squares: -(squares - squares.mean(-2, keepdim=True)).square().sum((-2, -1)) / 4,
}
# The criteria have local minima, geomin most of all.
_STARTS = 30


def _nearest(axes: Tensor, orthogonal: bool) -> Tensor:
    if not orthogonal:
        return axes / axes.norm(dim=-2, keepdim=True)
    left, _, right = torch.linalg.svd(axes)
    return left @ right


def on_axes(loadings: Tensor, axes: Tensor) -> Tensor:
    """The loadings on the traits that are the columns of `axes`, whose correlations are `axes.T @ axes`."""
    return loadings @ torch.linalg.inv(axes).mT


def rotate(loadings: Tensor, rotation: Rotation, generator: torch.Generator) -> Tensor:
    """The axes for `loadings` (items, uncorrelated traits): the strongest first, each pointing its loadings' way."""
    size, orthogonal = loadings.shape[1], rotation == "varimax"

    def criterion(axes: Tensor) -> Tensor:
        return _CRITERIA[rotation](on_axes(loadings, axes).square())

    axes, steps = _nearest(normal((_STARTS, size, size), generator, loadings), True), loadings.new_ones(_STARTS, 1, 1)
    for _ in range(2000):
        value, gradient = value_and_gradient(criterion, axes)
        inner = axes.mT @ gradient
        gradient = gradient - axes @ ((inner + inner.mT) / 2 if orthogonal else inner * torch.eye(size).to(inner))
        squares = gradient.square().sum((1, 2))
        if squares.median() < 1e-11 and squares[value.argmin()] < 1e-11:
            break
        trial = _nearest(axes - steps * gradient, orthogonal)
        better = (criterion(trial) < value - 0.5 * steps.flatten() * squares)[:, None, None]
        axes, steps = trial.where(better, axes), steps * torch.where(better, 1.5, 0.5)
    best = axes[criterion(axes).argmin()]
    rotated = on_axes(loadings, best)
    return (best * torch.where(rotated.sum(0) < 0, -1, 1))[:, rotated.square().sum(0).argsort(descending=True)]
