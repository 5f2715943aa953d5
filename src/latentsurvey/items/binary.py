"""Right-or-wrong items."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal

import torch
from torch import Tensor

from latentsurvey.data.coding import ItemCoding
from latentsurvey.items.base import Family
from latentsurvey.program.names import Name
from latentsurvey.program.priors import Priors
from latentsurvey.program.sites import Parameter


class Binary(Family):
    """Items with two answers: logit P(second answer) = discrimination · trait − threshold.

    Examples
    --------
    >>> Binary("Q1..Q19", missing=[8, 9]).family
    'binary'
    """

    scale = "binary"
    prior_keys = frozenset({"threshold_sd"})

    family: Literal["binary"] = "binary"

    def parameters(self, item: ItemCoding, priors: Priors) -> list[Parameter]:
        return [Parameter(Name.of("threshold", item=item.name), priors.threshold_sd or 5.0)]

    def start(self, shares: Tensor, correlation: float) -> tuple[float, list[float]]:
        # The normal-ogive model through the biserial correlation; 1.7 turns probits into logits.
        share, normal = float(shares[0]), NormalDist()
        cut = normal.inv_cdf(share)
        loading = max(-0.85, min(0.85, correlation * math.sqrt(share * (1 - share)) / normal.pdf(cut)))
        stretch = 1.7 / math.sqrt(1 - loading**2)
        return stretch * loading, [stretch * cut]

    def log_prob(self, own: Sequence[Tensor], signal: Tensor, offset: Tensor | float, answers: Tensor) -> Tensor:
        (threshold,) = own
        sign = 2 * answers - 1
        return torch.nn.functional.logsigmoid(torch.addcmul((offset - threshold) * sign, signal, sign))

    def draw(self, own: Sequence[Tensor], predictor: Tensor, uniform: Tensor) -> Tensor:
        return predictor + uniform.logit() > own[0]
