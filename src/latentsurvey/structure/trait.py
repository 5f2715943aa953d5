"""One standard normal trait, measured by items of any families."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from latentsurvey.data.coding import Coding, ItemCoding
from latentsurvey.data.rows import Rows
from latentsurvey.errors import InputError
from latentsurvey.items.base import Family
from latentsurvey.items.predictor import PredictorTerm, RandomEffect
from latentsurvey.kernels.linalg import normal
from latentsurvey.kernels.quadrature import even_grid
from latentsurvey.program.layout import Layout, require_room
from latentsurvey.program.likelihood import Likelihood
from latentsurvey.program.names import Name
from latentsurvey.program.priors import Priors
from latentsurvey.program.program import Program, Quantity, Tally
from latentsurvey.program.sites import Effects, Locations, Parameter, Residuals, Scales, Site, Slopes
from latentsurvey.structure import grid
from latentsurvey.structure.loadings import one_factor_loadings


def _columns(coding: Coding) -> dict[str, int]:
    """Each item's row in `Rows.values` if it is continuous, and otherwise in `Rows.codes`."""
    kinds = ([item.name for item in coding.items if (item.scale == "continuous") == kind] for kind in (True, False))
    return {name: column for names in kinds for column, name in enumerate(names)}


def _answers(coding: Coding, rows: Rows, item: ItemCoding) -> Tensor:
    """An item's answers as floats, NaN where there is none."""
    column = _columns(coding)[item.name]
    if item.scale == "continuous":
        return rows.values[column]
    return rows.codes[column].double().where(rows.codes[column] >= 0, torch.nan)


def tally(coding: Coding, families: Mapping[str, Family], rows: Rows | None) -> Tally:
    """Which levels have answers, and how far out the grid has to reach for outlying continuous answers."""
    factors = [factor.name for factor in coding.factors]
    if rows is None:
        terms = [term for family in families.values() for term in family.random_effects]
        levels = sum(len(coding.factors[factors.index(term)].labels) for term in terms)
        return {"levels_heard": torch.ones(levels, dtype=torch.bool), "reach": torch.tensor(6)}
    heard = [torch.zeros(0, dtype=torch.bool)]
    for item in coding.items:
        for term in families[item.name].random_effects:
            level = rows.factors[factors.index(term)]
            known = (level >= 0) & ~_answers(coding, rows, item).isnan()
            sizes = level[known].bincount(rows.counts[known], len(coding.factors[factors.index(term)].labels))
            if (sizes > 0).sum() < 2 or sizes.max() < 2:
                raise InputError(
                    f"The random effect of {term!r} on {item.name!r} needs two or more levels with answers, and "
                    f"some level with more than one. The data has {(sizes > 0).sum()} such levels, the largest "
                    f"with {sizes.max():g}."
                )
            heard.append(sizes > 0)
    extreme = float(rows.values.nan_to_num(0).abs().max()) if len(rows.values) else 0.0
    return {"levels_heard": torch.cat(heard), "reach": torch.tensor(max(6, math.ceil(extreme) + 2))}


def _sites(
    coding: Coding, families: Mapping[str, Family], priors: Priors, anchor: int | None, device: torch.device
) -> list[Site]:
    levels = {factor.name: factor.labels for factor in coding.factors}
    size = sum(3 + sum(len(levels[term]) for term in family.random_effects) for family in families.values())
    require_room(size, "Use fewer items, or random effects with fewer levels.")
    declared: dict[str, list[Parameter]] = defaultdict(list)
    owners = []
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
            name = Name.of("effect_sd", item=item.name, term=term)
            declared["effect_sd"].append(Parameter(name, own.effect_scale or item.sd, unit=item.sd))
            names = (Name.of("effect", item=item.name, term=term, level=level) for level in levels[term])
            declared["effect"] += [Parameter(name, math.nan, unit=item.sd) for name in names]
    kinds = {"threshold": Locations, "intercept": Locations, "residual_sd": Residuals, "effect_sd": Scales}
    sites: list[Site] = [Slopes(declared["discrimination"], anchor, device)]
    sites += [kind(quantity, declared[quantity], device) for quantity, kind in kinds.items() if quantity in declared]
    return [*sites, Effects(declared["effect"], owners, device)] if owners else sites


class TraitProgram(Program):
    """The discriminations come first in the values, one for each item."""

    ways_to_identify = "A trait needs three or more items that respondents answered together."

    def __init__(
        self,
        coding: Coding,
        families: Mapping[str, Family],
        anchor: str | None,
        priors: Priors,
        tally: Tally,
        device: torch.device,
    ) -> None:
        self.coding, self.tally, self.families = coding, tally, families
        self.anchor = None if anchor is None else [item.name for item in coding.items].index(anchor)
        self.layout = Layout(_sites(coding, families, priors, self.anchor, device))
        estimated = [True] * self.layout.shared_size + tally["levels_heard"].tolist()
        self.quantities = list(map(Quantity, self.layout.names, self.layout.supports, estimated))
        blocks: dict[tuple[object, ...], list[ItemCoding]] = defaultdict(list)
        for item in coding.items:
            family = families[item.name]
            blocks[family.family, len(item.labels), *family.random_effects].append(item)
        self._terms = [self._term(items, device) for items in blocks.values()]
        sds = [item.sd for item in coding.items if item.scale == "continuous"]
        self._log_units = torch.tensor(sds, dtype=torch.float64, device=device).log()

    def _own(self, item: ItemCoding) -> Tensor:
        own = [parameter.name for parameter in self.families[item.name].parameters(item, Priors())]
        return self.layout.positions([Name.of("discrimination", item=item.name), *own])

    def _term(self, items: Sequence[ItemCoding], device: torch.device) -> PredictorTerm:
        family, columns = self.families[items[0].name], _columns(self.coding)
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

    def _on_grid(self, rows: Rows, spacing: float, reach: float) -> Likelihood:
        unknown = (rows.factors < 0).any(1).tolist()
        terms = [replace(term, strangers=any(unknown[e.factor] for e in term.random_effects)) for term in self._terms]
        return Likelihood(terms, *even_grid(spacing, reach, self._log_units.device), True, self._log_units)

    def _sharpness(self, values: Tensor) -> Tensor:
        """How fast each item's log-probability turns with the trait: its slope, in residual SDs if it has one."""
        slopes = values[:, : len(self.coding.items)].clone()
        if len(self._log_units):
            continuous = [j for j, item in enumerate(self.coding.items) if item.scale == "continuous"]
            slopes[:, continuous] *= 2 / self.layout.split(values)["residual_sd"]
        return slopes.abs()

    def likelihood(self, values: Tensor, rows: Rows, coarsest: Likelihood | None = None) -> Likelihood:
        reach = float(self.tally["reach"])
        blank = self._on_grid(rows, grid.COARSEST, reach)
        spacing = grid.spacing_of(coarsest or blank)
        sharpness = self._sharpness(values)
        hardest = torch.stack([sharpness.amax(1).argmax(), sharpness.norm(dim=1).argmax()]).unique()
        return grid.confirmed(blank, values[hardest], rows, spacing, reach)

    def scoring_likelihood(self, values: Tensor, rows: Rows) -> Likelihood:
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
        columns = _columns(self.coding)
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
        others = self.layout.free(first) + 0.5 * normal(((count or 1) - 1, self.layout.free_size), generator, first)
        return torch.cat([first[None], self.layout.values(others)])

    def generic_values(self, generator: torch.Generator) -> Tensor:
        shares = [(1 + torch.rand(len(item.labels), generator=generator)) for item in self.coding.items]
        correlations = 0.3 + 0.3 * torch.rand(len(shares), generator=generator)
        return self._from_margins([share / share.sum() for share in shares], correlations.tolist())

    def _deciding_item(self, slopes: Tensor) -> int | None:
        """The item that sets the direction of the scale, or None where a clear majority does."""
        if self.anchor is not None:
            return self.anchor
        return 0 if slopes.sign().sum().abs() <= max(1, 0.1 * len(slopes)) and slopes.sign().std() > 0 else None

    def align(self, draws: Tensor, reference: Tensor) -> Tensor:
        items = len(self.coding.items)
        slopes, guide = draws[:, :items], reference[:items]
        if self.anchor is not None:
            agreement = slopes[:, self.anchor]
        else:
            upward = guide.sign().sum() if self._deciding_item(guide) is None else guide[0]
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
        slopes = values[: len(self.coding.items)]
        if self._deciding_item(slopes) is None:
            return [
                f"No anchor was given, so the scale points the way of most items ({(slopes > 0).sum()} of {len(slopes)})."
            ]
        return [
            f"No anchor was given and the items point both ways, so {self.coding.items[0].name} sets the direction."
        ]
