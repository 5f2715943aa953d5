"""What a user says about an item, and what a response family has to supply."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import pydantic
import torch
from torch import Tensor

from latentsurvey.data.coding import ItemCoding, ItemRequest
from latentsurvey.data.columns import Selection
from latentsurvey.data.options import Labels
from latentsurvey.kernels.mixture import one_hot
from latentsurvey.kernels.quadrature import gauss_hermite
from latentsurvey.program.priors import Priors
from latentsurvey.program.sites import Parameter
from latentsurvey.settings import Settings

Columns = Annotated[list[str], pydantic.BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Item(Settings):
    """Columns of answers that share a response family.

    Parameters
    ----------
    columns
        A name, a list of names, or an inclusive range in file order such as ``"Q1..Q19"``.
    categories
        The possible answers in order. By default, those in the data.
    missing
        Codes that mean no answer. They replace the fit's own `missing` for these items.
    priors
        Priors for these items, which override the model's.
    random_effects
        Columns, such as an interviewer's id, whose levels each shift the linear predictor.
    """

    scale: ClassVar[Literal["binary", "ordered", "nominal", "continuous"]]

    columns: Selection
    family: str
    categories: Labels | None = None
    missing: Labels | None = None
    priors: Priors = pydantic.Field(default_factory=Priors)
    random_effects: Columns = pydantic.Field(default_factory=list)

    def __init__(self, columns: Selection | None = None, **settings: Any) -> None:
        super().__init__(**settings, **({} if columns is None else {"columns": columns}))

    def request(self, name: str) -> ItemRequest:
        return ItemRequest(name, self.scale, self.categories, self.missing)


class Family(Item):
    """An item whose answers depend on a linear predictor, `signal + offset`.

    The signal varies over latent states and the offset, the sum of random effects, over rows. They come
    apart so that a family can do most of its arithmetic before they broadcast against each other.

    `own` holds the family's own parameters. Formulas are elementwise and standardised. Missing answers, counts
    and tables are handled outside, and `answers` are always valid, as floats.
    """

    # The keys of `Priors` that `parameters` reads.
    prior_keys: ClassVar[frozenset[str]]

    @abstractmethod
    def parameters(self, item: ItemCoding, priors: Priors) -> list[Parameter]:
        """The item's own parameters."""

    @abstractmethod
    def start(self, shares: Tensor, correlation: float) -> tuple[float, list[float]]:
        """A discrimination and own parameters, from the shares of the categories and the item-trait correlation."""

    @abstractmethod
    def log_prob(self, own: Sequence[Tensor], signal: Tensor, offset: Tensor | float, answers: Tensor) -> Tensor: ...

    @abstractmethod
    def draw(self, own: Sequence[Tensor], predictor: Tensor, uniform: Tensor) -> Tensor:
        """The answers at these quantiles."""

    def log_prob_spread(
        self, own: Sequence[Tensor], signal: Tensor, offset: Tensor, variance: Tensor, answers: Tensor
    ) -> Tensor:
        """`log_prob` averaged over a normal offset, for a row whose random effect is its own."""
        # The tiny term keeps the gradient of the root finite where nothing is unknown.
        sd = (variance + 1e-20).sqrt()
        rule = zip(*gauss_hermite(15, signal.dtype, signal.device), strict=True)
        return torch.stack([self.log_prob(own, signal, offset + sd * x, answers) + w for x, w in rule]).logsumexp(0)

    def knots(self, item: ItemCoding) -> list[float]:
        """Answers at which `log_prob` determines its value at all others."""
        return list(range(len(item.labels)))

    def write_features(self, answers: Tensor, out: Tensor) -> None:
        """Fill `out` (items, knots, rows) with each knot's weight in an answer, and zeros for no answer."""
        one_hot(answers, out)
