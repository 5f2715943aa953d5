"""Item-response models."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import pydantic

from latentsurvey.data.columns import Selection, select
from latentsurvey.data.labels import Label
from latentsurvey.errors import InputError
from latentsurvey.models import given
from latentsurvey.models.base import Model
from latentsurvey.program.nonresponse import indicator_name
from latentsurvey.results.fit import Fit
from latentsurvey.results.trait_fit import TraitFit
from latentsurvey.structure.context import Context
from latentsurvey.structure.traits.program import TraitProgram

MAX_TRAITS = 20


class ItemResponse(Model[TraitFit]):
    """Items of any families that measure one or several normal traits.

    Parameters
    ----------
    items
        `Binary`, `Ordinal`, `PartialCredit`, `Nominal` and `Continuous` items.
    traits
        Each trait's name and the items that measure it. The traits are correlated. By default there is one.
    anchor
        The item whose discrimination is positive, one for each trait. Without it a trait points the way of most items.
    free_scale
        Whether the first group's means and SDs are estimated. By default a mean is if one of the trait's thresholds
        or intercepts is `fixed`, and an SD if one of its discriminations is.

    See `Model` for `covariates`, `groups`, `measurement`, `fixed`, `equal`, `priors` and `nonresponse`.

    Examples
    --------
    >>> import latentsurvey as ls
    >>> items = [ls.Binary("Q1..Q19"), ls.Continuous("Q20", random_effects="interviewer")]
    >>> ls.ItemResponse(items, anchor="Q20").fit(ls.example("sophistication")).metrics["parameters"]
    42
    """

    result_type: ClassVar[type[Fit]] = TraitFit

    kind: Literal["item-response"] = "item-response"
    traits: dict[str, Selection] | None = pydantic.Field(default=None, min_length=1, max_length=MAX_TRAITS)
    anchor: str | list[str] | None = None
    free_scale: bool | None = None

    @pydantic.model_validator(mode="after")
    def _meaningful(self) -> Self:
        if self.anchor is not None and len(self._anchors()) != len(self.traits or [None]):
            raise ValueError(f"`anchor` needs one item for each trait, in their order, not {self.anchor!r}")
        if "answered" in (self.traits or {}):
            raise ValueError("a trait cannot be called 'answered', which is a column of the scores")
        usable = {"correlation_concentration"} if len(self.traits or {}) > 1 else set()
        for item in self.items:
            own = {"discrimination_sd", *item.prior_keys, *self.shift_priors(item)}
            item.priors.require_only(own, f"the {item.family} item {item.columns!r}")
            usable |= own | ({"rates"} if getattr(item, "guessing", False) else set())
        usable |= {"threshold_sd"} if self.nonresponse else set()
        self.priors.require_only(
            usable | ({"coefficient_sd"} if self.covariates or self.groups else set()), "this model"
        )
        return self

    def _anchors(self) -> list[str]:
        return [self.anchor] if isinstance(self.anchor, str) else self.anchor or []

    def resolved(self, header: Sequence[str]) -> Self:
        model = super().resolved(header)
        traits = self.traits and {
            name: model.own_items(columns, header, "traits") for name, columns in self.traits.items()
        }
        for column in (
            column for column in model.columns() if traits and not any(column in own for own in traits.values())
        ):
            raise InputError(f"The item {column!r} measures none of the `traits`.")
        anchors = [column for anchor in self._anchors() for column in select(anchor, header)]
        for anchor, own in zip(anchors, (traits or {"": model.columns()}).values(), strict=False):
            if anchor not in own or len(anchors) != len(self._anchors()):
                raise InputError(f"The anchor {anchor!r} is not one of its trait's items.")
        return model.model_copy(
            update={"traits": traits, "anchor": anchors[0] if len(anchors) == 1 else anchors or None}
        )

    def build(self, context: Context) -> TraitProgram:
        traits = {
            name: [*columns, *(indicator_name(column) for column in self.nonresponse if column in columns)]
            for name, columns in (self.traits or {"trait": self.columns()}).items()
        }
        return TraitProgram(context, traits, self._anchors(), self.free_scale)

    def implied_data(self, parameters: given.Given) -> given.Implied:
        columns = dict.fromkeys(item for item, *_ in parameters.indices("discrimination", "threshold", "intercept"))
        items, categories = self.resolved([*columns, *self.other_columns()]).by_column(), dict[str, list[Label]]()
        for column in columns:
            later = [rest[0] for item, *rest in parameters.indices("threshold", "intercept") if item == column and rest]
            labels = (
                list(dict.fromkeys(later))
                if column in items and items[column].scale in ("ordered", "nominal")
                else ["1"]
            )
            if not (labels and all(text.lstrip("-").isdigit() for text in labels)) and not items[column].categories:
                raise InputError(
                    f"No parameter names the first category of {column!r}. Give the item its `categories`."
                )
            categories[column] = (
                [] if column in items and items[column].categories else [int(labels[0]) - 1, *map(int, labels)]
            )
        groups = [parts[-1] for parts in parameters.indices("trait_mean") if parts]
        return given.Implied(categories, self.implied_levels(parameters, groups))
