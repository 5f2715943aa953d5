"""Latent class models."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic
import torch

from latentsurvey.data.coding import Coding
from latentsurvey.data.labels import Label, key
from latentsurvey.data.rows import Data
from latentsurvey.items.base import Item
from latentsurvey.items.nominal import Nominal
from latentsurvey.models import given
from latentsurvey.models.base import Model
from latentsurvey.program.nonresponse import Nonresponse
from latentsurvey.program.program import Program, Tally
from latentsurvey.structure import classes

MAX_CLASSES = 100


class LatentClass(Model):
    """Indicators that are independent given a latent class: P(a, b, c) = Σ_x P(x) P(a|x) P(b|x) P(c|x).

    Parameters
    ----------
    items
        A selection of columns, or `Nominal` and `Binary` items.
    classes
        A number: the classes are then 1, 2, … by falling prevalence. Or the answers that the classes stand
        for, the positive one last, which gives error rates.
    groups
        A column, such as the survey's year, whose groups each have their own prevalence.
    measurement
        Whether the groups' response probabilities are ``"shared"`` or ``"separate"``.
    priors
        A table of prior settings, or `Priors`.
    nonresponse
        Items for which answering at all depends on the latent variable. Others are missing at random.

    Examples
    --------
    >>> import latentsurvey as ls
    >>> model = ls.LatentClass("A..C", classes=["No", "Yes"], groups="year", measurement="separate")
    >>> model.fit(ls.example("marijuana"), counts="count").error_rates().shape
    (9, 10)
    """

    kind: Literal["latent-class"] = "latent-class"
    classes: int | list[Label]
    groups: str | None = None
    measurement: Literal["shared", "separate"] = "shared"

    @staticmethod
    def _as_list(items: Any) -> Any:
        several = items if isinstance(items, list | tuple) else [items]
        return [item if isinstance(item, Item | Mapping) else Nominal(columns=item) for item in several]

    @pydantic.model_validator(mode="after")
    def _meaningful(self) -> Self:
        count = self.classes if isinstance(self.classes, int) else len(self.classes)
        if not 1 <= count <= MAX_CLASSES:
            raise ValueError(f"the number of classes must be from 1 to the limit of {MAX_CLASSES}, not {count}")
        if isinstance(self.classes, list) and len(set(map(key, self.classes))) < max(count, 2):
            raise ValueError(f"named classes must be two or more different answers, not {self.classes}")
        if self.measurement == "separate" and self.groups is None:
            raise ValueError("measurement = 'separate' needs `groups` to be separate in")
        for item in self.items:
            if item.scale not in ("nominal", "binary"):
                raise ValueError(f"a class model takes nominal and binary items, not {item.family} ones")
            if item.random_effects:
                raise ValueError("a class model takes no random_effects")
            item.priors.require_only({"response_concentration"}, "an item of a class model")
        self.priors.require_only({"prevalence_concentration", "response_concentration"}, "a class model")
        return self

    def factor_columns(self) -> list[str]:
        return [] if self.groups is None else [self.groups]

    def tally(self, coding: Coding, data: Data | None) -> Tally:
        tally = classes.tally(coding, data)
        if self.measurement == "shared":
            classes.require_connected(coding, tally)
        return tally

    def program(self, nonresponse: Nonresponse, tally: Tally, device: torch.device) -> Program:
        item_priors = {column: item.priors for column, item in self.by_column().items()}
        separate = self.measurement == "separate"
        return classes.ClassProgram(nonresponse, self.classes, separate, self.priors, item_priors, tally, device)

    def implied_data(self, parameters: Mapping[str, float]) -> given.Implied:
        named = [] if isinstance(self.classes, int) else self.classes
        categories: dict[str, dict[Label, Label]] = {}
        for index in (*given.indices(parameters, "false_positive"), *given.indices(parameters, "response")):
            categories.setdefault(index.split(",")[0], {key(name): name for name in named})
        for item, category, *_ in (f"{index},".split(",") for index in given.indices(parameters, "response")):
            categories[item].setdefault(key(category), category)
        groups = dict.fromkeys(index.partition(",")[2] for index in given.indices(parameters, "prevalence"))
        levels = {name: [group for group in groups if group] for name in self.factor_columns()}
        return given.Implied(
            list(categories), {item: list(found.values()) for item, found in categories.items()}, levels
        )
