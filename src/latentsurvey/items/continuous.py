"""Ratings and measurements."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from latentsurvey.data.coding import ItemCoding
from latentsurvey.items.base import Family
from latentsurvey.program.names import Name
from latentsurvey.program.priors import Priors
from latentsurvey.program.sites import Parameter


def _normal(residual: Tensor, signal: Tensor, sd: Tensor) -> Tensor:
    z = residual / sd - signal / sd
    return torch.addcmul(-sd.log() - 0.5 * math.log(2 * math.pi), z, z, value=-0.5)


class Continuous(Family):
    """Items whose answer is Normal(intercept + discrimination · trait, residual_sd).

    Examples
    --------
    >>> Continuous("rating", random_effects=["interviewer"]).family
    'continuous'
    """

    scale = "continuous"
    prior_keys = frozenset({"intercept_mean", "intercept_sd", "residual_scale"})

    family: Literal["continuous"] = "continuous"
    categories: None = None

    def parameters(self, item: ItemCoding, priors: Priors) -> list[Parameter]:
        centre = item.mean if priors.intercept_mean is None else priors.intercept_mean
        return [
            Parameter(
                Name.of("intercept", item=item.name),
                priors.intercept_sd or item.sd,
                centre,
                item.mean,
                item.sd,
            ),
            Parameter(Name.of("residual_sd", item=item.name), priors.residual_scale or 5 * item.sd, unit=item.sd),
        ]

    def start(self, shares: Tensor, correlation: float) -> tuple[float, list[float]]:
        loading = max(-0.9, min(0.9, correlation))
        return loading, [0.0, math.sqrt(1 - loading**2)]

    def log_prob(self, own: Sequence[Tensor], signal: Tensor, offset: Tensor | float, answers: Tensor) -> Tensor:
        intercept, sd = own
        return _normal(answers - intercept - offset, signal, sd)

    def log_prob_spread(
        self, own: Sequence[Tensor], signal: Tensor, offset: Tensor, variance: Tensor, answers: Tensor
    ) -> Tensor:
        intercept, sd = own
        return _normal(answers - intercept - offset, signal, (sd**2 + variance).sqrt())

    def draw(self, own: Sequence[Tensor], predictor: Tensor, uniform: Tensor) -> Tensor:
        intercept, sd = own
        return intercept + predictor + sd * torch.special.ndtri(uniform)

    def knots(self, item: ItemCoding) -> list[float]:
        return [-1.0, 0.0, 1.0]

    def write_features(self, answers: Tensor, out: Tensor) -> None:
        # The log-density is quadratic in the answer, so Lagrange's weights reproduce it exactly.
        y = answers.to(out.dtype)
        out.copy_(torch.stack([y * (y - 1) / 2, 1 - y * y, y * (y + 1) / 2], 1).nan_to_num_(0))
