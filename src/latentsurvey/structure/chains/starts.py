"""Many starts of a chain, run together by Baum-Welch."""

import torch
from torch import Tensor

from latentsurvey.data.rows import CPU, Rows
from latentsurvey.kernels.linalg import normal
from latentsurvey.kernels.rivals import rivals, same_peak
from latentsurvey.program.names import Name
from latentsurvey.program.program import Starts
from latentsurvey.structure.chains.likelihood import Paths
from latentsurvey.structure.classes.program import ClassProgram

DEFAULT_STARTS = 16
# Rows, steps, and the starts that go on. Most can be judged early and on few rows.
_ROUNDS = ((512, 20, 4), (2048, 30, 4))


def _seeds(wave: ClassProgram, paths: Paths, rows: Rows, generator: torch.Generator) -> Tensor:
    """Classes that each favour one answer, and those of the pooled interviews, all with states that tend to last."""
    interviews = paths.dynamics.waves.interviews(rows).to(CPU)
    pooled = wave.starts(interviews.where(interviews.is_informative()).distinct().to(rows.device), 8, generator).values
    # A single indicator says nothing of the classes until the waves are linked.
    classes, given = len(wave.classes), dict[Name, float]()
    for own in wave.indicators:
        size = len(own.unit.item.labels)
        favoured = wave.meanings.get(own.unit.place, [k * size // classes for k in range(classes)])
        for names, category in zip(own.baseline, favoured, strict=False):
            given |= {name: 0.3 / size + 0.7 * (c == category) for c, name in enumerate(names)}
        given |= {name: 2.0 * k / classes for k, name in enumerate(own.locations)}
    seeds = torch.cat([pooled[:1], wave.assign(pooled[0], given)[None], pooled[1:2]])
    lasting = 0.3 / classes + 0.7 * torch.eye(classes).to(seeds)[..., None]
    seeds[:, paths.dynamics.probabilities] = lasting
    return seeds


def search(wave: ClassProgram, paths: Paths, rows: Rows, count: int | None, generator: torch.Generator) -> Starts:
    """Only probabilities move. A probability times the slope in it is its expected count, which is all EM needs."""
    layout, count = wave.layout, count or DEFAULT_STARTS
    moving = layout.sampled & torch.tensor([own == "probability" for own in layout.supports], device=rows.device)
    seeds = _seeds(wave, paths, rows.sample(4096, generator), generator)
    values = seeds[torch.arange(count) % len(seeds)]
    values[len(seeds) :] *= (normal(values[len(seeds) :].shape, generator, values) * moving).exp()
    values = layout.values(layout.free(values))
    for size, steps, keep in _ROUNDS:
        sample = rows.sample(size, generator)
        for _ in range(steps):
            expected = values * paths.total(values, sample)[1]
            # A little weight in every cell keeps the next steps off the boundary, where gradients vanish.
            values = layout.values(layout.free(torch.where(moving & (expected > 0), expected + 0.1, values)))
        log_probs = paths.log_prob(values, sample)
        best = (log_probs @ sample.counts).argsort(descending=True, stable=True)[:keep]
        values, log_probs = values[best], log_probs[best]
    at_best = int(same_peak(log_probs[0], log_probs, sample.counts).sum())
    kept = rivals(log_probs, sample.counts, most=3)
    return Starts(values[kept], {"starts": count, "starts_at_best": at_best})
