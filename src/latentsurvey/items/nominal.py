"""Unordered answers."""

from typing import Literal

from latentsurvey.items.base import Item


class Nominal(Item):
    """Items whose categories have no order. Each latent class has its own probability of each.

    Examples
    --------
    >>> Nominal("A..C", categories=["No", "Yes", "Unsure"]).family
    'nominal'
    """

    scale = "nominal"

    family: Literal["nominal"] = "nominal"
