"""Many random starts of a network with unrestricted tables, run together by EM."""

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.kernels.linalg import normal
from latentsurvey.kernels.rivals import rivals, same_peak
from latentsurvey.program.likelihood import Likelihood
from latentsurvey.structure.classes.search import DEFAULT_STARTS
from latentsurvey.structure.paths.network import Network


def search(
    network: Network, likelihood: Likelihood, rows: Rows, count: int | None, generator: torch.Generator
) -> tuple[Tensor, dict[str, float]]:
    """The distinct maxima (solutions, cells), best first, of a `likelihood` whose values are the network's cells."""
    count, size = count or DEFAULT_STARTS, sum(map(len, network.spans.values()))
    cells = network.normalised((0.7 * normal((count, size), generator, rows.counts)).exp())
    sample = rows.sample(4096, generator)
    # Most starts can be judged early.
    for steps, keep in [(30, max(8, count // 4)), (70, count)]:
        for _ in range(steps):
            totals, slopes = likelihood.total(cells, sample)
            # The gradient in a cell's logarithm is its expected count. A little more keeps it off the boundary.
            cells = network.normalised(cells * slopes + 0.02)
        cells = cells[totals.argsort(descending=True, stable=True)[:keep]]
    log_probs = likelihood.log_prob(cells, sample)
    kept = rivals(log_probs, sample.counts, most=4)
    at_best = same_peak(log_probs[kept[0]], log_probs, sample.counts)
    return cells[kept], {"starts": count, "starts_at_best": int(at_best.sum())}
