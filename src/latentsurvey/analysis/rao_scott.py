"""The factor by which a design inflates a test of a class model against the saturated table."""

from collections.abc import Iterator

import torch
from torch import Tensor

from latentsurvey.analysis.table_fit import all_cells
from latentsurvey.data.rows import Rows
from latentsurvey.inference.run import Run
from latentsurvey.kernels.derivatives import pushforward
from latentsurvey.structure.tabular import TabularProgram

# The correction needs the design's covariance matrix of all cells.
MAX_CELLS = 1024


def _trace(information: Tensor, variance: Tensor) -> tuple[float, int]:
    """The sum of the design effects in the directions that carry information, and their number."""
    sizes, axes = torch.linalg.eigh(information)
    root = (axes / sizes.sqrt())[:, sizes > 1e-9 * sizes[-1]]
    return float((root.T @ variance @ root).trace()), root.shape[1]


def correction(run: Run, program: TabularProgram, values: Tensor) -> float | None:
    """The mean design effect in the directions that the saturated table has and the model lacks.

    None if there are no such directions. A row's score in a cell's probability is the same whether the row
    fills that cell or, with answers missing, is spread over several.
    """
    assert run.sampling is not None
    cells = all_cells(program, len(program.groups))
    likelihood, layout = program.likelihood(values[None], cells), program.layout
    root = (likelihood.log_prob(values, cells) / 2).exp()[:, None]

    def scores(rows: Rows) -> Iterator[Tensor]:
        for chunk in rows.chunks(4096):
            same_group = program.groups.of(cells)[:, None] == program.groups.of(chunk)
            possible = same_group.clone()
            for cell, answer in zip(cells.codes, chunk.codes, strict=True):
                possible &= (cell[:, None] == answer) | (answer < 0)
            yield root * (possible / (root**2 * possible).sum(0).clamp_min(1e-300) - same_group.double())

    def outer_products(rows: Rows) -> Tensor:
        pairs = zip(scores(rows), rows.counts.split(4096), strict=False)
        return sum(((block * counts) @ block.T for block, counts in pairs), root.new_zeros(len(root), len(root)))

    information, variance = run.rows.sum(outer_products), run.sampling.variance(scores, len(cells))
    identity = torch.eye(layout.free_size).to(values)
    tangent = (
        pushforward(lambda free: likelihood.log_prob(layout.values(free), cells), layout.free(values), identity)
        * root.T
    )
    tangent = torch.nn.functional.normalize(tangent, dim=1, eps=1e-300)
    saturated, cells_rank = _trace(information, variance)
    model, model_rank = _trace(tangent @ information @ tangent.T, tangent @ variance @ tangent.T)
    return (saturated - model) / (cells_rank - model_rank) if cells_rank > model_rank and saturated > model else None
