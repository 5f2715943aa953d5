"""Many random starts of the plain latent class model, run together by EM as one matrix product."""

from dataclasses import dataclass

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.kernels.linalg import normal
from latentsurvey.kernels.mixture import exponentiate_
from latentsurvey.kernels.rivals import rivals, same_peak
from latentsurvey.program.covariates import Groups

DEFAULT_STARTS = 32
# Small tables make starts nearly free, and have the most local maxima.
SMALL_TABLE, SMALL_TABLE_STARTS = 512, 128
# The search sees a continuous answer by its bin, in SDs.
BIN_MIDDLES = (-1.8, -1.0, -0.33, 0.33, 1.0, 1.8)


@dataclass(frozen=True)
class Solutions:
    """Distinct local maxima, best first.

    Attributes
    ----------
    shares : (solutions, classes, groups).
    responses : for each categorical item and then each continuous one, (solutions, classes, categories or bins).
    """

    shares: Tensor
    responses: tuple[Tensor, ...]
    metrics: dict[str, float]


class Features:
    """The answers' indicators side by side, and then the groups'. A solution has a probability of each by class."""

    def __init__(self, sizes: list[int], groups: Groups, device: torch.device) -> None:
        self.sizes, self.groups = sizes, groups
        self.item = torch.repeat_interleave(torch.tensor(sizes)).to(device)
        self.category = torch.cat([torch.arange(size) for size in sizes]).to(device)

    def features(self, rows: Rows) -> Tensor:
        middles = rows.values.new_tensor(BIN_MIDDLES)
        bins = torch.bucketize(rows.values.contiguous(), (middles[1:] + middles[:-1]) / 2).where(
            ~rows.values.isnan(), -1
        )
        answers = torch.cat([rows.codes, bins.to(torch.int8)])[self.item] == self.category[:, None]
        return torch.cat(
            [answers, self.groups.of(rows) == torch.arange(len(self.groups), device=rows.device)[:, None]]
        ).float()

    def normalised(self, weights: Tensor) -> Tensor:
        responses, shares = weights.tensor_split([len(self.item)], -1)
        totals = responses.new_zeros(*responses.shape[:-1], len(self.sizes)).index_add_(-1, self.item, responses)
        return torch.cat([responses / totals.index_select(-1, self.item), shares / shares.sum(-2, keepdim=True)], -1)

    def random(self, shape: tuple[int, ...], generator: torch.Generator, like: Tensor) -> Tensor:
        """Starts (..., classes, features) with even shares, where `shape` has all but the last axis."""
        logits = normal((*shape, len(self.item)), generator, like)
        return self.normalised(torch.nn.functional.pad(0.7 * logits, (0, len(self.groups))).exp())

    def step(self, features: Tensor, counts: Tensor, solutions: Tensor, floor: float) -> tuple[Tensor, Tensor]:
        """An EM step that adds `floor` to every cell, and the rows' log-likelihoods before it.

        Leading axes of `solutions` (..., starts, classes, features) and `features` (..., features, rows) are data sets.
        """
        weights = (solutions.log().flatten(-3, -2) @ features).unflatten(-2, solutions.shape[-3:-1])
        log_probs, total = exponentiate_(weights)
        cells = weights.mul_(counts / total).flatten(-3, -2) @ features.mT
        return self.normalised(cells.view_as(solutions) + floor), log_probs

    def em(self, rows: Rows, solutions: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """The solutions (starts, classes, features) after some steps, and the rows' log-likelihoods before the last."""
        features, counts = self.features(rows), rows.counts.float()
        for _ in range(steps):
            # A little weight in every cell keeps the next steps off the boundary, where gradients vanish.
            solutions, log_probs = self.step(features, counts, solutions, 0.02)
        return solutions, log_probs.double()


def search(
    rows: Rows, categories: list[int], groups: Groups, classes: int, count: int | None, generator: torch.Generator
) -> Solutions:
    table = Features([*categories, *[len(BIN_MIDDLES)] * len(rows.values)], groups, rows.device)
    small = len(rows) <= SMALL_TABLE
    count = 1 if classes == 1 else count or (SMALL_TABLE_STARTS if small else DEFAULT_STARTS)
    solutions = table.random((count, classes), generator, rows.counts.float())
    # Most starts can be judged early and on few rows. The survivors get more of both.
    rounds = (
        [(2048, 200, None)]
        if small
        else [(2048, 30, max(8, count // 4)), (8192, 30 if len(rows) > 8192 else 100, None)]
    )
    for size, steps, keep in rounds if classes > 1 else [(8192, 2, None)]:
        sample = rows.sample(size, generator)
        results = [table.em(sample, part, steps) for part in solutions.split(max(1, 2**23 // (classes * len(sample))))]
        solutions, log_probs = (torch.cat(part) for part in zip(*results, strict=True))
        if keep:
            solutions = solutions[(log_probs @ sample.counts).argsort(descending=True, stable=True)[:keep]]
    kept = rivals(log_probs, sample.counts, most=4)
    at_best, totals = same_peak(log_probs[kept[0]], log_probs, sample.counts), log_probs @ sample.counts
    metrics: dict[str, float] = {"starts": count, "starts_at_best": int(at_best.sum())}
    if not at_best.all():
        metrics["runner_up_gap"] = float(totals.max() - totals[~at_best].max()) * rows.total / sample.total
    *responses, shares = solutions[kept].double().split([*table.sizes, len(groups)], 2)
    return Solutions(shares, tuple(responses), metrics)
