"""One standard normal trait, measured by items of any families."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from latentsurvey.data.coding import Coding, ItemCoding
from latentsurvey.data.rows import Data, Rows
from latentsurvey.errors import InputError
from latentsurvey.items.base import Family
from latentsurvey.items.predictor import PredictorTerm, RandomEffect
from latentsurvey.kernels.linalg import normal
from latentsurvey.kernels.quadrature import even_grid
from latentsurvey.program.layout import MAX_EFFECT_CELLS, Layout, require_room
from latentsurvey.program.likelihood import Likelihood, Room
from latentsurvey.program.names import Name
from latentsurvey.program.nonresponse import Nonresponse, item_rows
from latentsurvey.program.priors import Priors
from latentsurvey.program.program import Program, Quantity, Tally
from latentsurvey.program.sites import Effects, Locations, Parameter, Residuals, Scales, Site, Slopes
from latentsurvey.structure import grid
from latentsurvey.structure.loadings import one_factor_loadings


def tally(coding: Coding, families: Mapping[str, Family], data: Data | None) -> Tally:
    """Which levels have answers, and how far out the grid has to reach for outlying continuous answers."""
    factors, columns = [factor.name for factor in coding.factors], item_rows(coding)
    heard = [torch.zeros(0, dtype=torch.bool)]

    def sizes(rows: Rows, item: ItemCoding, factor: int) -> Tensor:
        answered = rows.codes[columns[item.name]] >= 0 if item.labels else ~rows.values[columns[item.name]].isnan()
        return (
            (rows.factors[factor] + 1)
            .bincount(rows.counts * answered, len(coding.factors[factor].labels) + 1)[1:]
            .double()
        )

    for item in coding.items:
        for term in families[item.name].random_effects:
            factor = factors.index(term)
            found = (
                torch.full((len(coding.factors[factor].labels),), 2)
                if data is None
                else data.sum(partial(sizes, item=item, factor=factor)).cpu()
            )
            if data is not None and ((found > 0).sum() < 2 or found.max() < 2):
                raise InputError(
                    f"The random effect of {term!r} on {item.name!r} needs two or more levels with answers, and "
                    f"some level with more than one. The data has {(found > 0).sum()} levels with answers."
                )
            heard.append(found > 0)
    extremes = [0.0]
    if data is not None and len(columns) > sum(bool(item.labels) for item in coding.items):
        own = [float(rows.values.nan_to_num(0).abs().max()) for rows in data.blocks() if len(rows)]
        extremes += [extreme for rank in data.ranks.gather(own) for extreme in rank]
    return {"levels_heard": torch.cat(heard), "reach": torch.tensor(max(6, math.ceil(max(extremes)) + 2))}


def _require_room(coding: Coding, families: Mapping[str, Family]) -> None:
    levels = {factor.name: len(factor.labels) for factor in coding.factors}
    effects = [levels[term] for family in families.values() for term in family.random_effects]
    shared = sum(len(item.labels) or 3 for item in coding.items) + len(effects)
    require_room(
        shared + sum(effects) * (len(levels) > 1), "Use fewer items, or fewer levels in crossed random effects."
    )
    if sum(effects) * (shared + len(effects)) > MAX_EFFECT_CELLS:
        raise InputError(
            f"The model has {sum(effects):,} random effects and {shared:,} other parameters, and the limit on "
            f"their product is {MAX_EFFECT_CELLS:,}. Put random effects on fewer items."
        )


def _sites(
    coding: Coding, families: Mapping[str, Family], priors: Priors, anchor: int | None, device: torch.device
) -> list[Site]:
    levels = {factor.name: factor.labels for factor in coding.factors}
    _require_room(coding, families)
    declared: dict[str, list[Parameter]] = defaultdict(list)
    owners, factors = [], []
    for item in coding.items:
        family = families[item.name]
        own = family.priors.over(priors)
        slope = Parameter(
            Name.of("discrimination", item=item.name), own.discrimination_sd or 2.5 * item.sd, unit=item.sd
        )
        for parameter in (slope, *family.parameters(item, own)):
            declared[parameter.name.quantity].append(parameter)
        for term in family.random_effects:
            owners += [len(declared["effect_sd"])] * len(levels[term])
            factors.append(list(levels).index(term))
            name = Name.of("effect_sd", item=item.name, term=term)
            declared["effect_sd"].append(Parameter(name, own.effect_scale or item.sd, unit=item.sd))
            names = (Name.of("effect", item=item.name, term=term, level=level) for level in levels[term])
            declared["effect"] += [Parameter(name, math.nan, unit=item.sd) for name in names]
    kinds: dict[str, Callable[..., Site]] = {
        "threshold": Locations,
        "intercept": Locations,
        "residual_sd": Residuals,
        "effect_sd": Scales,
    }
    sites: list[Site] = [Slopes(declared["discrimination"], anchor, device)]
    sites += [kind(quantity, declared[quantity], device) for quantity, kind in kinds.items() if quantity in declared]
    return [*sites, Effects(declared["effect"], owners, factors, device)] if owners else sites


class TraitProgram(Program):
    """The discriminations come first in the values, one for each item."""

    ways_to_identify = "A trait needs three or more items that respondents answered together."

    def __init__(
        self,
        nonresponse: Nonresponse,
        families: Mapping[str, Family],
        anchor: str | None,
        priors: Priors,
        tally: Tally,
        device: torch.device,
    ) -> None:
        self.nonresponse, self.tally, self.families, coding = nonresponse, tally, families, nonresponse.coding
        self.anchor = None if anchor is None else [item.name for item in coding.items].index(anchor)
        self.layout = Layout(_sites(coding, families, priors, self.anchor, device))
        estimated = [True] * len(self.layout.shared) + tally["levels_heard"].tolist()
        self.quantities = list(map(Quantity, self.layout.names, self.layout.supports, estimated))
        blocks: dict[tuple[object, ...], list[ItemCoding]] = defaultdict(list)
        for item in coding.items:
            family = families[item.name]
            blocks[family.family, len(item.labels), *family.random_effects].append(item)
        self._terms = [self._term(items, device) for items in blocks.values()]
        self._room = Room()
        sds = [item.sd for item in coding.items if item.scale == "continuous"]
        self._log_units = torch.tensor(sds, dtype=torch.float64, device=device).log()

    def _own(self, item: ItemCoding) -> Tensor:
        own = [parameter.name for parameter in self.families[item.name].parameters(item, Priors())]
        return self.layout.positions([Name.of("discrimination", item=item.name), *own])

    def _term(self, items: Sequence[ItemCoding], device: torch.device) -> PredictorTerm:
        family, columns = self.families[items[0].name], item_rows(self.coding)
        effects = []
        for term in family.random_effects:
            factor = [factor.name for factor in self.coding.factors].index(term)
            level = self.coding.factors[factor].labels[0]
            sd = self.layout.positions(Name.of("effect_sd", item=item.name, term=term) for item in items)
            first = self.layout.positions(Name.of("effect", item=item.name, term=term, level=level) for item in items)
            effects.append(RandomEffect(factor, sd, first))
        return PredictorTerm(
            family,
            torch.tensor([columns[item.name] for item in items], device=device),
            torch.stack([self._own(item) for item in items], 1),
            torch.tensor(family.knots(items[0]), dtype=torch.float64, device=device),
            effects,
        )

    def _on_grid(self, rows: Data, spacing: float, reach: float) -> Likelihood:
        unknown = [bool(totals[0]) for totals in rows.level_totals]
        terms = [
            replace(term, strangers=any(unknown[e.factor] for e in term.random_effects if unknown))
            for term in self._terms
        ]
        return Likelihood(
            terms, *even_grid(spacing, reach, self._log_units.device), True, self._log_units, room=self._room
        )

    def _sharpness(self, values: Tensor) -> Tensor:
        """How fast each item's log-probability turns with the trait: its slope, in residual SDs if it has one."""
        slopes = values[:, : len(self.coding.items)].clone()
        if len(self._log_units):
            continuous = [j for j, item in enumerate(self.coding.items) if item.scale == "continuous"]
            slopes[:, continuous] *= 2 / self.layout.shared.split(values[:, : len(self.layout.shared)])["residual_sd"]
        return slopes.abs()

    def likelihood(self, values: Tensor, rows: Data, coarsest: Likelihood | None = None) -> Likelihood:
        reach = float(self.tally["reach"])
        blank = self._on_grid(rows, grid.COARSEST, reach)
        spacing = grid.spacing_of(coarsest or blank)
        sharpness = self._sharpness(values)
        hardest = torch.stack([sharpness.amax(1).argmax(), sharpness.norm(dim=1).argmax()]).unique()
        return grid.confirmed(blank, values[hardest], rows, spacing, reach)

    def scoring_likelihood(self, values: Tensor, rows: Data) -> Likelihood:
        # No posterior is narrower than that of a respondent for whom every item is at its most informative.
        sharpness = self._sharpness(values)
        narrowest = (1 + sharpness.square().sum(1).max() / 4) ** -0.5
        spacing = max(grid.FINEST, min(0.5, 1.1 * float(narrowest), 2 / float(sharpness.max())))
        return self._on_grid(rows, spacing, float(self.tally["reach"]) + 2)

    def _from_margins(self, shares: Sequence[Tensor], correlations: Sequence[float]) -> Tensor:
        values = torch.zeros_like(self.layout.unit)
        for item, share, correlation in zip(self.coding.items, shares, correlations, strict=True):
            slope, own = self.families[item.name].start(share, correlation)
            values[self._own(item)] = values.new_tensor([slope, *own])
        if self.layout.effects:
            self.layout.split(values)["effect_sd"].fill_(0.3)
        return values

    def starts(self, rows: Rows, count: int | None, generator: torch.Generator) -> Tensor:
        sample = rows.sample(8192, generator).to(torch.device("cpu"))
        columns = item_rows(self.coding)
        codes = sample.codes.double().where(sample.codes >= 0, torch.nan)
        answers = torch.stack(
            [(codes if item.labels else sample.values)[columns[item.name]] for item in self.coding.items]
        )
        # Half an answer in each category keeps a rare one's threshold finite.
        totals = [
            (own == torch.arange(len(item.labels))[:, None]).double() @ sample.counts + 0.5
            for item, own in zip(self.coding.items, answers, strict=True)
        ]
        loadings = one_factor_loadings(answers, sample.counts)
        first = self._from_margins([total / total.sum() for total in totals], loadings.tolist())
        others = self.layout.free(first) + 0.3 * normal(((count or 1) - 1, self.layout.free_size), generator, first)
        return torch.cat([first[None], self.layout.values(others)])

    def generic_values(self, generator: torch.Generator) -> Tensor:
        shares = [(1 + torch.rand(len(item.labels), generator=generator)) for item in self.coding.items]
        correlations = 0.3 + 0.3 * torch.rand(len(shares), generator=generator)
        return self._from_margins([share / share.sum() for share in shares], correlations.tolist())

    def _majority(self, values: Tensor) -> bool:
        """Whether enough items point one way to set the direction of the scale, which the first one does otherwise."""
        return bool(values[: self.measures].sign().sum().abs() > max(1, 0.1 * self.measures))

    def align(self, draws: Tensor, reference: Tensor) -> Tensor:
        items = len(self.coding.items)
        slopes, guide = draws[:, :items], reference[:items]
        if self.anchor is not None:
            agreement = slopes[:, self.anchor]
        else:
            upward = guide[: self.measures].sign().sum() if self._majority(guide) else guide[0]
            agreement = slopes @ guide * upward
        return torch.cat([slopes.where(agreement[:, None] >= 0, -slopes), draws[:, items:]], 1)

    def report(self, values: Tensor) -> Tensor:
        return self.layout.to_units(values)

    def describe_states(self, posterior: Tensor, states: Tensor) -> dict[str, np.ndarray]:
        mean = (posterior * states).sum(0)
        variance = (posterior * (states - mean) ** 2).sum(0)
        return {"trait": mean.numpy(force=True), "trait_sd": variance.sqrt().numpy(force=True)}

    def notes(self, values: Tensor) -> list[str]:
        if self.anchor is not None:
            return []
        slopes = values[: self.measures]
        if self._majority(values):
            return [f"No anchor was given, so the scale points the way of most items ({int((slopes > 0).sum())})."]
        return [
            f"No anchor was given and the items point both ways, so {self.coding.items[0].name} sets the direction."
        ]
