"""The structure of a sample, and the variance of weighted totals under it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from latentsurvey.data.labels import listing
from latentsurvey.data.ranks import Ranks
from latentsurvey.data.rows import Rows
from latentsurvey.design.columns import Placement
from latentsurvey.design.spec import LONELY_RULES, Design
from latentsurvey.errors import InputError


@dataclass
class Census:
    """Totals over the rows of one or more pieces.

    Attributes
    ----------
    units : by PSU, or by stratum if every respondent is a PSU: `stratum`, `size` and `fitted` respondents, and
        the `least` and `most` of the population column.
    weights : over the fitted respondents: their number, the sum of their weights, and that of the squares.
    levels : for each of the model's factors, those two sums in each level.
    """

    units: pd.DataFrame
    weights: Tensor
    levels: list[Tensor]

    @staticmethod
    def of(rows: Rows, placement: Placement, levels: Sequence[int]) -> "Census":
        """`rows` have their counts times their weights."""
        fitted = rows.is_informative()
        weighted = rows.counts * fitted
        squared = weighted * placement.weights
        respondents = (weighted / placement.weights).where(fitted, 0)
        codes, keys = pd.factorize((placement.strata if placement.units is None else placement.units).numpy())
        strata = np.empty(len(keys), np.int64)
        strata[codes] = placement.strata.numpy()
        sizes = {"size": np.bincount(codes, placement.respondents), "fitted": np.bincount(codes, respondents)}
        units = pd.DataFrame({"stratum": strata, **sizes, "least": np.nan, "most": np.nan}, index=keys)
        if placement.population is not None:
            extremes = pd.Series(placement.population.numpy()).groupby(codes).agg(["min", "max"])
            units[["least", "most"]] = extremes.to_numpy()
        by_level = [
            torch.stack([(level + 1).bincount(sums, count + 1)[1:] for sums in (weighted, squared)]).double()
            for level, count in zip(rows.factors, levels, strict=True)
        ]
        return Census(units, torch.stack([respondents.sum(), weighted.sum(), squared.sum()]), by_level)

    @staticmethod
    def merged(parts: Sequence["Census"]) -> "Census":
        how = {"stratum": "first", "size": "sum", "fitted": "sum", "least": "min", "most": "max"}
        units = pd.concat([part.units for part in parts]).groupby(level=0).agg(how)
        levels = [torch.stack(factor).sum(0) for factor in zip(*(part.levels for part in parts), strict=True)]
        weights = torch.stack([part.weights for part in parts]).sum(0)
        return Census(units, weights, levels)


class Sample:
    """A design bound to its data.

    Attributes
    ----------
    scale : multiplies raw weights so that they sum to the number of fitted respondents.
    level_weights : for each of the model's factors, Σw² ÷ Σw in each level.
    level_concentration : likewise the sum of the PSUs' squared shares in each level. In a clustered design it is
        taken to be 1, which is right for interviewers who stay in one PSU and errs on the safe side for others.
    """

    def __init__(self, design: Design, census: Census, stratum_labels: Sequence[str], replicates: int) -> None:
        self.design = design
        self.n, total, squares = census.weights.tolist()
        if not self.n:
            raise InputError("No respondent with an answer has a positive weight and lies in the domain.")
        self.n, self.scale, self.kish_n = round(self.n, 6), self.n / total, total**2 / squares
        self.level_weights = [(self.scale * level[1] / level[0]).nan_to_num(1) for level in census.levels]
        self.level_concentration = [
            torch.ones_like(total) if design.psu or replicates else (squares / total**2).nan_to_num(1)
            for total, squares in census.levels
        ]
        self._multipliers = torch.tensor(design.replicate_multipliers(replicates) if replicates else []).double()

        units = census.units[census.units["size"] > 0]
        self._keys = units.index
        self._unit_strata = torch.tensor(units["stratum"].to_numpy())
        psus = units.assign(size=1, fitted=units["fitted"] > 0) if design.psu else units
        strata = psus.groupby("stratum").agg({"size": "sum", "fitted": "sum", "least": "min", "most": "max"})
        self.df = design.df or (
            replicates - 1 if replicates else float(strata["fitted"].sum() - (strata["fitted"] > 0).sum())
        )
        # What each stratum's sum of squares about its mean is multiplied by, and its number of PSUs.
        self._factors, self._sizes = torch.zeros(2, len(stratum_labels), dtype=torch.float64)
        if not replicates:
            self._weigh_strata(strata, stratum_labels)
        if self.df < 1:
            raise InputError(
                "The design leaves no degrees of freedom: the fitted respondents need more PSUs than strata."
            )
        if not (self._factors.any() or self._multipliers.any()):
            raise InputError(
                "By its `fpc`, `lonely_psu` or `multipliers` the design takes the whole population, which leaves no "
                "sampling variance. Leave that setting out."
            )

    def _weigh_strata(self, strata: pd.DataFrame, labels: Sequence[str]) -> None:
        def named(which: "pd.Series[bool]") -> str:
            return listing(labels[stratum] for stratum in strata.index[which])

        size, fraction = strata["size"].astype(float), 0.0 * strata["size"]
        if self.design.fpc:
            fraction = strata["most"] if strata["most"].max() <= 1 else size / strata["most"]
            if (wrong := (strata["least"] != strata["most"]) | (fraction > 1)).any():
                raise InputError(
                    f"The fpc column {self.design.fpc!r} must be constant in a stratum, and either a sampling "
                    f"fraction or no less than the number of sampled PSUs. See stratum {named(wrong)}."
                )
        lonely = (size <= 1) & (fraction < 1)
        if lonely.any() and self.design.lonely_psu is None:
            raise InputError(
                f"Stratum {named(lonely)} has only one PSU. Merge it with another, or set lonely_psu to {LONELY_RULES}."
            )
        factors = ((1 - fraction) * size / (size - 1)).where(size > 1, 0)
        if self.design.lonely_psu == "adjust":
            # Scores total zero, so an infinite size centres the PSU on the grand mean.
            factors, size = factors.where(~lonely, 1 - fraction), size.where(~lonely, np.inf)
        elif self.design.lonely_psu == "average":
            factors = factors * len(lonely) / max(1, (~lonely).sum())
        self._sizes.fill_(1)
        self._factors[strata.index.tolist()], self._sizes[strata.index.tolist()] = torch.tensor(
            np.stack([factors, size])
        )

    def variance(
        self,
        pieces: Iterable[tuple[Rows, Placement]],
        scores: Callable[[Rows], Iterable[Tensor]],
        size: int,
        device: torch.device,
        ranks: Ranks,
    ) -> Tensor:
        """The covariance matrix of Σ weight × score, where `scores` yields (size, rows) for successive rows."""
        clustered, replicated = self.design.psu is not None, len(self._multipliers) > 0
        groups = len(self._multipliers) or (len(self._keys) if clustered else len(self._sizes))
        totals = torch.zeros(size, groups, dtype=torch.float64, device=device)
        squares, factors = totals.new_zeros(size, size), self._factors.to(device)
        for rows, placement in pieces:
            index = (
                placement.strata
                if placement.units is None
                else torch.from_numpy(self._keys.get_indexer(pd.Index(placement.units.numpy())))
            )
            index, weights, start = index.clamp_min(0).to(device), placement.weights.to(device), 0
            rows = rows.to(device)
            for block in scores(rows):
                part, start = slice(start, start + block.shape[1]), start + block.shape[1]
                if replicated:
                    change = placement.replicates[:, part].to(device) - weights[part]
                    change *= placement.respondents[part].to(device)
                    totals += block @ change.to(block.dtype).T
                    continue
                weighted = block * rows.counts[part].to(block.dtype)
                totals.scatter_add_(1, index[part].expand_as(block), weighted.double())
                if not clustered:
                    squares += (block * (weights[part] * factors[index[part]]).to(block.dtype)) @ weighted.T
        ranks.sum_(totals, squares)
        if replicated:
            return self.scale**2 * (totals * self._multipliers.to(device)) @ totals.T
        if clustered:
            strata = self._unit_strata.to(device)
            squares = (totals * factors[strata]) @ totals.T
            totals = totals.new_zeros(size, len(factors)).index_add_(1, strata, totals)
        return self.scale**2 * (squares - (totals * (factors / self._sizes.to(device))) @ totals.T)
