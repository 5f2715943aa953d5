"""Remarks on classes that the data does not support."""

import itertools
import math

import torch
from torch import Tensor

from latentsurvey.inference.run import Run
from latentsurvey.structure.classes.program import ClassProgram

_FEW = 5


def _merged(program: ClassProgram, values: Tensor, sizes: Tensor, pair: tuple[int, int]) -> Tensor:
    """The values with two classes answering alike: as the two did together."""
    places = program.answer_places[list(pair)]
    merged, weights = values.clone(), sizes[list(pair)] + 1e-9
    merged[places] = (weights / weights.sum()) @ values[places]
    return program.layout.consistent(merged)


def weak_classes(run: Run, program: ClassProgram, values: Tensor) -> list[str]:
    """Classes are duplicates if merging them, without even refitting, loses less than BIC charges for one of them."""
    notes = []
    for group in program.parts:
        own = program.sizes(values, group).tolist()
        where = "" if group is None else f" in group {group}"
        notes += [
            f"Class {name}{where} is nearly empty: it holds {size:.1f} respondents."
            for name, size in zip(program.classes, own, strict=True)
            if 0 < size < _FEW
        ]
    if not 1 < len(program.classes) <= 20 or program.context.common.constraints.fixed:
        return notes
    sizes, pairs = program.sizes(values, None), list(itertools.combinations(range(len(program.classes)), 2))
    points = torch.stack([values, *(_merged(program, values, sizes, pair) for pair in pairs)])
    sample = run.rows.preview.sample(4096, torch.Generator().manual_seed(0))
    totals = program.likelihood(values[None], sample).total(points, sample, gradient=False)[0] * (
        run.rows.total / sample.total
    )
    charge = program.layout.shared.free_size / len(program.classes) * math.log(run.rows.total) / 2
    named = [
        " and ".join(program.classes[k] for k in pair)
        for pair, total in zip(pairs, totals[1:], strict=True)
        if totals[0] - total < charge
    ]
    return notes + [f"Classes {pair} are near duplicates: merging them would lower BIC." for pair in named]
