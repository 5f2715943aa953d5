"""A panel's corrected shares, ratios and flows, beside those that its answers give uncorrected."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import pandas as pd
import torch
from torch import Tensor

from latentsurvey.errors import InputError
from latentsurvey.program.names import Name
from latentsurvey.structure.chains.flows import ratios_of
from latentsurvey.structure.chains.program import ChainProgram


def _observed(program: ChainProgram, of_pairs: Callable[[Tensor, list[int]], Tensor]) -> dict[str, Tensor]:
    """A statistic for each item whose answers name the classes, from its pairs of answers and their places there."""
    wave = program.wave
    items = {wave.coding.items[place].name: meanings for place, meanings in wave.meanings.items()}
    return {
        name: of_pairs(program.tally[f"pairs({name})"], [category + 1 for category in meanings])
        for name, meanings in items.items()
        if f"pairs({name})" in program.tally
    }


def _shares(pairs: Tensor, places: list[int]) -> Tensor:
    """(groups, waves, classes), among those who answered in each wave."""
    totals = torch.cat([pairs[:, :1].sum(3), pairs.sum(2)], 1)[..., places]
    return totals / totals.sum(2, keepdim=True)


def _flows(pairs: Tensor, places: list[int]) -> Tensor:
    """(groups, steps, from, to), among those who answered in both waves."""
    totals = pairs[:, :, places][..., places]
    return totals / totals.sum((2, 3), keepdim=True)


def _table(
    program: ChainProgram,
    summary: pd.DataFrame,
    quantity: str,
    waves: Sequence[str],
    parts: Mapping[str, Sequence[str]],
    observed: Mapping[str, Tensor],
) -> pd.DataFrame:
    cells = list(itertools.product(program.groups.labels, waves, *parts.values()))
    names = [Name.of(quantity, **dict(zip(parts, own, strict=True)), wave=t, group=g) for g, t, *own in cells]
    table = summary.loc[[str(name) for name in names], ["estimate", "sd", "lower", "upper"]]
    table.index = pd.MultiIndex.from_tuples(cells, names=["group", "wave", *parts])
    table = table.assign(**{f"observed[{name}]": own.flatten().numpy(force=True) for name, own in observed.items()})
    return table if program.groups.column else table.droplevel("group")


def shares(program: ChainProgram, summary: pd.DataFrame) -> pd.DataFrame:
    parts = {"class": program.wave.classes}
    return _table(program, summary, "share", program.waves.labels, parts, _observed(program, _shares))


def flows(program: ChainProgram, summary: pd.DataFrame) -> pd.DataFrame:
    parts = dict.fromkeys(["from", "to"], program.wave.classes)
    return _table(program, summary, "flow", program.waves.labels[1:], parts, _observed(program, _flows))


def ratios(program: ChainProgram, summary: pd.DataFrame) -> pd.DataFrame:
    if not program.ratios:
        raise InputError("The model has no `ratios`. Give it some, as in {'rate': {'of': 'U', 'among': ['E', 'U']}}.")
    observed = {item: ratios_of(own, program.ratios) for item, own in _observed(program, _shares).items()}
    table = _table(program, summary, "ratio", program.waves.labels, {"term": list(program.ratios)}, observed)
    return table.rename_axis(index={"term": "ratio"})
