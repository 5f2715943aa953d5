"""Many random starts for a latent class model, run together by EM as one matrix product."""

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.kernels.linalg import normal
from latentsurvey.kernels.mixture import exponentiate_
from latentsurvey.kernels.rivals import rivals
from latentsurvey.program.layout import Layout
from latentsurvey.program.likelihood import Likelihood

DEFAULT_STARTS = 32
# Small tables make starts nearly free, and have the most local maxima.
SMALL_TABLE, SMALL_TABLE_STARTS = 512, 128


def _em(layout: Layout, likelihood: Likelihood, rows: Rows, values: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The values (starts, values) after some steps, and the rows' log-likelihoods before the last."""
    places = torch.cat([term.positions(None)[0].flatten(1) for term in likelihood.terms], 1)
    back = places.flatten().argsort()
    lengths = torch.cat([torch.full(site.shape[:1], site.shape[1]) for site in layout.sites])
    vector = torch.arange(len(lengths)).repeat_interleave(lengths).to(values.device)
    features = likelihood.features(rows, torch.float32)[:-1]
    counts, values = rows.counts.float(), values.float()
    for _ in range(steps):
        weights = values[:, places].log() @ features
        log_probs, total = exponentiate_(weights)
        # A little weight in every cell keeps the next steps off the boundary, where gradients vanish.
        expected = (weights.mul_(counts / total) @ features.T).flatten(1)[:, back] + 0.02
        values = expected / expected.new_zeros(len(values), len(lengths)).index_add_(1, vector, expected)[:, vector]
    return values.double(), log_probs.double()


def search(layout: Layout, likelihood: Likelihood, rows: Rows, count: int | None, generator: torch.Generator) -> Tensor:
    """The best few distinct solutions (solutions, values), best first."""
    small = len(rows) <= SMALL_TABLE
    count = count or (SMALL_TABLE_STARTS if small else DEFAULT_STARTS)
    free = normal((count, layout.free_size), generator, layout.unit)
    free[:, : layout.sites[0].free_size] = 0
    values = layout.values(free)
    # Most starts can be judged early and on few rows. The survivors get more of both.
    for size, steps, keep in (
        (2048, 60 if small else 30, max(8, count // 4)),
        (8192, 120 if small else 30, None),
    ):
        sample = rows.sample(size, generator)
        group = max(1, 2**23 // (len(likelihood.states) * len(sample)))
        results = [_em(layout, likelihood, sample, part, steps) for part in values.split(group)]
        values, log_probs = (torch.cat(part) for part in zip(*results, strict=True))
        if keep:
            values = values[(log_probs @ sample.counts).argsort(descending=True, stable=True)[:keep]]
    best = values[rivals(log_probs, sample.counts, most=4, doubt=2.5)]
    return layout.values(layout.free(best))
