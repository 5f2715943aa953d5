"""Bivariate residuals: Pearson's statistic for each pair of items, over its degrees of freedom."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from latentsurvey.data.rows import CPU, Rows
from latentsurvey.errors import InputError
from latentsurvey.structure.classes.program import ClassProgram


class Pairs:
    """The two-way tables, in each group, of those who answered both of two categorical items.

    Attributes
    ----------
    names : of the pairs that somebody answered.
    """

    def __init__(self, program: ClassProgram, rows: Rows) -> None:
        items = [item for item in program.coding.items if item.labels]
        self._program, self._sizes = program, [len(item.labels) for item in items]
        # For each pair, the distinct groups and covariates. Replicates have the same ones, and the same gaps.
        self._asked: dict[tuple[int, int], Rows] = {}
        for one, other in itertools.combinations(range(len(items)), 2):
            if len(both := rows.where((rows.codes[[one, other]] >= 0).all(0))):
                distinct = replace(both, codes=both.codes[:0], values=both.values[:0]).to(CPU).distinct()
                blank = both[: len(distinct)].blank()
                self._asked[one, other] = replace(distinct.to(rows.device), codes=blank.codes, values=blank.values)
        if not self._asked:
            raise InputError("Bivariate residuals need two categorical items that somebody answered together.")
        self.names = [(items[one].name, items[other].name) for one, other in self._asked]

    def _expected(self, pair: tuple[int, int], values: Tensor) -> Tensor:
        """(estimates, cells, groups)"""
        program, asked, cells = self._program, self._asked[pair], []
        likelihood = program.scoring_likelihood(values, asked)
        for answers in itertools.product(*(range(self._sizes[item]) for item in pair)):
            codes = asked.codes.clone()
            codes[list(pair)] = codes.new_tensor(answers)[:, None]
            chances = likelihood.log_prob(values, replace(asked, codes=codes)).exp()
            cells.append(program.averages.by_group(chances * asked.counts, asked))
        return torch.stack(cells, 1)

    def residuals(self, samples: Sequence[Rows], values: Tensor) -> Tensor:
        """(samples, pairs), where each sample has its own row of `values`."""
        rows, groups, found = Rows.joined(samples), self._program.groups, []
        sample = torch.repeat_interleave(torch.tensor([len(own) for own in samples], device=rows.device))
        for one, other in self._asked:
            expected, (first, second) = self._expected((one, other), values), rows.codes[[one, other]].long()
            cell = (sample * self._sizes[one] + first) * self._sizes[other] + second
            counts = rows.counts * ((first >= 0) & (second >= 0))
            observed = (cell * len(groups) + groups.of(rows)).clamp_min(0).bincount(counts, expected.numel())
            pearson = ((observed.view_as(expected) - expected).square() / expected).nan_to_num(0).sum((1, 2))
            df = (self._sizes[one] - 1) * (self._sizes[other] - 1) * (expected.sum(1) > 0).sum(1)
            found.append(pearson / df)
        return torch.stack(found, 1)
