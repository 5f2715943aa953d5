"""From parameters that a user gives by name to a coding and a vector of values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from latentsurvey.analysis.simulation import factor_frame
from latentsurvey.data import coding
from latentsurvey.data.labels import Label, listing
from latentsurvey.data.options import DataOptions
from latentsurvey.errors import InputError
from latentsurvey.kernels.linalg import normal
from latentsurvey.program.program import Program
from latentsurvey.settings import suggestion


@dataclass(frozen=True)
class Implied:
    """The data that some parameters describe: item columns, their categories, and the levels of factors."""

    columns: list[str]
    categories: Mapping[str, Sequence[Label]]
    levels: Mapping[str, Sequence[Label]] = field(default_factory=dict)


def as_mapping(parameters: Any) -> dict[str, float]:
    try:
        if isinstance(parameters, pd.DataFrame):
            table = parameters.set_index("parameter") if "parameter" in parameters else parameters
            parameters = table["estimate"].dropna()
        return {str(name): float(value) for name, value in parameters.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError("Parameters are numbers by name, or a table with `parameter` and `estimate`.") from None


def indices(parameters: Mapping[str, float], quantity: str) -> Iterator[str]:
    """What stands between the brackets in the names of one quantity."""
    return (name[len(quantity) + 1 : -1] for name in parameters if name.startswith(f"{quantity}["))


def declare(
    items: Sequence[coding.ItemRequest],
    factors: Sequence[str],
    implied: Implied,
    respondents: Any,
    levels: Mapping[str, int | Sequence[Label]],
) -> coding.Coding:
    requests = [replace(item, categories=item.categories or implied.categories.get(item.name)) for item in items]
    if not isinstance(respondents, int | np.integer):
        learned, _ = coding.learn(factor_frame(respondents, factors), [], factors, DataOptions())
        return coding.declare(requests, {}).model_copy(update={"factors": learned.factors})
    chosen = {name: levels.get(name) or implied.levels.get(name, []) for name in factors}
    for name in (name for name, found in chosen.items() if not found):
        raise InputError(f"Nothing gives the levels of {name!r}. Pass `levels`, or respondents who have that column.")
    return coding.declare(requests, {name: range(1, n + 1) if isinstance(n, int) else n for name, n in chosen.items()})


def _complete(probabilities: Tensor) -> None:
    """Fill in the one entry of a vector that may be left out."""
    gaps = probabilities.isnan()
    rest = (1 - probabilities.nansum(1, keepdim=True)).clamp_min(0)
    probabilities.copy_(rest.where(gaps & (gaps.sum(1, keepdim=True) == 1), probabilities))


def values(program: Program, parameters: Mapping[str, float], generator: torch.Generator) -> Tensor:
    layout = program.layout
    # Every quantity is one of the values, some under a second name.
    places = program.report(layout.from_units(torch.arange(len(layout.names)).double())).round().long().tolist()
    place_of = {str(quantity.name): place for quantity, place in zip(program.quantities, places, strict=True)}
    units = torch.full_like(layout.unit, torch.nan)
    for name, value in parameters.items():
        if name not in place_of:
            raise InputError(f"The model has no parameter {name!r}.{suggestion(name, place_of)}")
        support, place = layout.supports[place_of[name]], place_of[name]
        if not math.isfinite(value) or (support != "real" and value < 0) or (support == "probability" and value > 1):
            raise InputError(f"{name} cannot be {value}.")
        if abs(units[place] - value) > 1e-9:
            raise InputError(f"{name} is {value}, but is also given as {units[place]:g} under another name.")
        units[place] = value
    sites = layout.split(units)
    if layout.effects:
        drawn = layout.effects.spread(sites) * normal(sites["effect"].shape, generator, units)
        sites["effect"].copy_(drawn.where(sites["effect"].isnan(), sites["effect"]))
    for site in (site for site in layout.sites if site.support == "probability"):
        vectors = sites[site.name].view(site.shape)
        _complete(vectors)
        for at in ((vectors.sum(1) - 1).abs() > 1e-3).nonzero()[:, 0].tolist():
            names = site.names[at * site.shape[1] : (at + 1) * site.shape[1]]
            raise InputError(f"{listing(map(str, names))} add up to {vectors[at].sum():g}, not 1.")
        # A probability of zero has a logarithm that would poison the matrix product.
        vectors.add_(1e-300)
    if units.isnan().any():
        absent = [str(name) for name, gap in zip(layout.names, units.isnan().tolist(), strict=True) if gap]
        raise InputError(f"No value is given for {listing(absent)}.")
    return layout.from_units(units)
