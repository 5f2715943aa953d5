"""Item-response models."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self, cast

import pydantic
import torch

from latentsurvey.data.coding import Coding
from latentsurvey.data.columns import select
from latentsurvey.data.rows import Data
from latentsurvey.errors import InputError
from latentsurvey.items.base import Family
from latentsurvey.models import given
from latentsurvey.models.base import Model
from latentsurvey.program.nonresponse import Nonresponse
from latentsurvey.program.program import Tally
from latentsurvey.structure import trait


class ItemResponse(Model):
    """Items of any families that measure one standard normal trait.

    Parameters
    ----------
    items
        `Binary` and `Continuous` items.
    anchor
        The item whose discrimination is positive. Without one, the scale points the way of most items.
    priors
        A table of prior settings, or `Priors`.
    nonresponse
        Items for which answering at all depends on the latent variable. Others are missing at random.

    Examples
    --------
    >>> import latentsurvey as ls
    >>> items = [ls.Binary("Q1..Q19"), ls.Continuous("Q20", random_effects="interviewer")]
    >>> model = ls.ItemResponse(items, anchor="Q20")
    >>> model.fit(ls.example("sophistication")).metrics["parameters"]
    42
    """

    kind: Literal["item-response"] = "item-response"
    anchor: str | None = None

    @pydantic.model_validator(mode="after")
    def _meaningful(self) -> Self:
        usable = set()
        for item in self.items:
            if not isinstance(item, Family):
                raise ValueError(f"a trait model takes binary and continuous items, not {item.family} ones")
            if len(set(item.random_effects)) < len(item.random_effects):
                raise ValueError(f"random_effects lists a column twice: {item.random_effects}")
            own = {"discrimination_sd", *item.prior_keys, *(["effect_scale"] if item.random_effects else [])}
            item.priors.require_only(own, f"the {item.family} item {item.columns!r}")
            usable |= own | ({"threshold_sd"} if self.nonresponse else set())
        self.priors.require_only(usable, "this model")
        return self

    def resolved(self, header: Sequence[str]) -> Self:
        model = super().resolved(header)
        if self.anchor is None:
            return model
        anchor, *others = select(self.anchor, header)
        if others or anchor not in model.columns():
            raise InputError(f"The anchor {self.anchor!r} is not one of the model's items.")
        return model.model_copy(update={"anchor": anchor})

    def _families(self) -> dict[str, Family]:
        return cast(dict[str, Family], self.by_column())

    def factor_columns(self) -> list[str]:
        return list(dict.fromkeys(term for item in self.items for term in item.random_effects))

    def tally(self, coding: Coding, data: Data | None) -> Tally:
        return trait.tally(coding, self._families(), data)

    def program(self, nonresponse: Nonresponse, tally: Tally, device: torch.device) -> trait.TraitProgram:
        return trait.TraitProgram(nonresponse, self._families(), self.anchor, self.priors, tally, device)

    def implied_data(self, parameters: Mapping[str, float]) -> given.Implied:
        columns = list(given.indices(parameters, "discrimination"))
        items = self.resolved(columns).by_column()
        levels: dict[str, dict[str, None]] = {term: {} for term in self.factor_columns()}
        for column, item in items.items():
            for term in item.random_effects:
                prefix = f"{column},{term},"
                found = (index for index in given.indices(parameters, "effect") if index.startswith(prefix))
                levels[term] |= dict.fromkeys(index.removeprefix(prefix) for index in found)
        categories = {column: [0, 1] for column, item in items.items() if item.scale == "binary"}
        return given.Implied(columns, categories, {term: list(found) for term, found in levels.items()})
