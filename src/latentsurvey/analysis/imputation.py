"""Multiple imputation of missing answers."""

from dataclasses import replace

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.kernels.mixture import draw_index
from latentsurvey.program.program import Program


@torch.no_grad()
def complete(program: Program, values: Tensor, rows: Rows, generator: torch.Generator) -> Rows:
    """The rows with each missing answer drawn given the row's others, under one draw `values` of the parameters."""
    program.require_factors(rows)
    likelihood, pieces = program.scoring_likelihood(values[None], rows), [rows[:0]]
    for chunk in rows.chunks(likelihood.chunk_size()):
        state = draw_index(likelihood.log_joint(values, chunk).T, generator)
        drawn = likelihood.simulate(
            values, chunk, generator, likelihood.states[state] if likelihood.continuous else state
        )
        codes, numbers = (
            chunk.codes.where(chunk.codes >= 0, drawn.codes),
            drawn.values.where(chunk.values.isnan(), chunk.values),
        )
        pieces.append(replace(chunk, codes=codes, values=numbers))
    return program.nonresponse.strip(Rows.joined(pieces))
