"""Population size from overlapping lists."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import pydantic

from latentsurvey.data.coding import Coding
from latentsurvey.data.columns import Selection
from latentsurvey.data.rows import Data
from latentsurvey.errors import InputError
from latentsurvey.items.base import Item
from latentsurvey.items.binary import Binary
from latentsurvey.models import given
from latentsurvey.models.latent_class import ClassModel
from latentsurvey.program.program import Tally
from latentsurvey.results.class_fit import ListFit
from latentsurvey.results.fit import Fit
from latentsurvey.structure.context import Context
from latentsurvey.structure.lists.program import ListProgram


class CaptureRecapture(ClassModel[ListFit]):
    """Two or more lists of a population, with a row for everybody who is on at least one.

    Parameters
    ----------
    items
        A selection of columns, or `Binary` items. The second answer means listed.
    classes
        The number of latent classes, which differ in their chances of being listed.
    erroneous
        The lists that may hold records of non-members. Those form one more class, which is left out of the size.
    covariates
        With one class, they shift the chance of being on each list. With more, they predict the class.

    See `ClassModel` for `dependence`, `impossible`, `heterogeneity` and `link`, and `Model` for `groups`,
    `measurement`, `fixed`, `equal` and `priors`.

    Examples
    --------
    >>> import latentsurvey as ls, pandas as pd
    >>> lists = pd.DataFrame({"census": [1, 1, 0], "survey": [1, 0, 1], "n": [60, 140, 30]})
    >>> fit = ls.CaptureRecapture(["census", "survey"]).fit(lists, counts="n", method="mle")
    >>> round(fit.summary().loc["population_size", "estimate"])
    300
    """

    result_type: ClassVar[type[Fit]] = ListFit
    bare_family: ClassVar[type[Item]] = Binary

    kind: Literal["capture-recapture"] = "capture-recapture"
    classes: int = 1
    erroneous: Selection = pydantic.Field(default_factory=list)

    @pydantic.model_validator(mode="after")
    def _lists(self) -> Self:
        if any(item.scale != "binary" for item in self.items):
            raise ValueError("lists are binary items")
        if any(item.random_effects for item in self.items):
            raise ValueError(
                "lists take no random_effects, since nobody knows the level of a person who was never seen"
            )
        if self.nonresponse:
            raise ValueError("lists have no `nonresponse`: being missed by a list is what the model is of")
        return self

    def resolved(self, header: Sequence[str]) -> Self:
        model = super().resolved(header)
        update = {"erroneous": model.own_items(self.erroneous, header, "erroneous")}
        if self.classes == 1 and not self.erroneous:
            items = [
                item.model_copy(update={"covariates": list(dict.fromkeys([*item.covariates, *model.covariates]))})
                for item in model.items
            ]
            return model.model_copy(update={**update, "items": items, "covariates": []})
        return model.model_copy(update=update)

    def tally(self, coding: Coding, data: Data) -> Tally:
        if unseen := float(data.sum(lambda rows: rows.counts[~(rows.codes == 1).any(0)].sum())):
            raise InputError(
                f"{unseen:,.0f} rows are on no list, and such people cannot have been seen. Remove them, or check that "
                "each list's second category means listed."
            )
        return super().tally(coding, data)

    def build(self, context: Context) -> ListProgram:
        return ListProgram(context, self.classes, self.errors(), list(self.erroneous))

    def implied_data(self, parameters: given.Given) -> given.Implied:
        implied = super().implied_data(parameters)
        groups = [parts[3] for parts in parameters.indices("response", "baseline") if len(parts) > 3]
        levels = implied.levels if any(implied.levels.values()) else self.implied_levels(parameters, groups)
        return given.Implied(
            {item: sorted(own, key=str) if len(own) == 2 else [0, 1] for item, own in implied.categories.items()},
            levels,
        )
