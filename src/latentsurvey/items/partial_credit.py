"""Ordered answers, by adjacent logits."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from latentsurvey.data.coding import ItemCoding
from latentsurvey.items.base import Item, log_softmax_at, ogive_start, softmax_quantile
from latentsurvey.program.declarations import Declarations
from latentsurvey.program.names import Name
from latentsurvey.program.priors import Priors
from latentsurvey.program.sites import Parameter


class PartialCredit(Item):
    """Muraki's generalised partial credit: log P(c) ÷ P(c − 1) = discrimination · trait − threshold[c].

    The thresholds need not be in order.

    Examples
    --------
    >>> PartialCredit("task1..task8").family
    'partial-credit'
    """

    scale = "ordered"

    family: Literal["partial-credit"] = "partial-credit"

    def declare(self, declared: Declarations, item: ItemCoding, priors: Priors, group: str | None) -> list[Name]:
        names = [Name.of("threshold", item=item.name, category=label, group=group) for label in item.labels[1:]]
        declared.add(Parameter(name, priors.threshold_sd or 5.0) for name in names)
        return names

    def start(self, shares: Sequence[float], correlations: Sequence[float]) -> tuple[list[float], list[float]]:
        slope, _ = ogive_start(shares, correlations[0])
        steps = [math.log(shares[c - 1] / shares[c]) for c in range(1, len(shares))]
        return [slope / math.sqrt(len(steps))], steps

    def log_prob(self, own: Tensor, signal: Tensor, offset: Tensor, answers: Tensor, size: int) -> Tensor:
        return log_softmax_at(((signal + offset).unsqueeze(-4) - own).cumsum(-4), answers)

    def draw(self, own: Tensor, predictor: Tensor, uniform: Tensor) -> Tensor:
        return softmax_quantile((predictor - own).cumsum(0), uniform)
