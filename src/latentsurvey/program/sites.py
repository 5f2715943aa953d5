"""The kinds of parameter. Each site is one `pyro.sample` statement and a map from free coordinates.

Three scales appear throughout the library:

- *free*: unconstrained coordinates, in which guides are Gaussian and Newton steps are taken;
- *values*: constrained, and standardised so that a continuous item has mean 0 and SD 1;
- *units*: values in the user's own units, in which priors are stated and results reported.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from latentsurvey.program.names import Name

Support = Literal["real", "positive", "probability"]


@dataclass(frozen=True)
class Parameter:
    """One scalar: its prior in the user's units, and the map `origin + unit * value` into them."""

    name: Name
    prior_scale: float
    prior_mean: float = 0.0
    origin: float = 0.0
    unit: float = 1.0


class Site(ABC):
    """Parameters that share one prior family and one constraint."""

    support: ClassVar[Support] = "real"

    def __init__(self, name: str, parameters: Sequence[Parameter], device: torch.device) -> None:
        self.name = name
        self.names = [parameter.name for parameter in parameters]
        self.shape: tuple[int, ...] = (len(parameters),)
        self.free_size = len(parameters)
        numbers = [(p.prior_scale, p.prior_mean, p.origin, p.unit) for p in parameters]
        columns = torch.tensor(numbers, dtype=torch.float64, device=device).T.contiguous()
        self.prior_scale, self.prior_mean, self.origin, self.unit = columns
        # Maximum likelihood has no prior to stop a parameter that runs away, so it stops at these
        # free coordinates, far beyond any estimate that means something.
        self.limits = (-math.inf, math.inf)

    @abstractmethod
    def prior(self, earlier: Mapping[str, Tensor]) -> dist.TorchDistribution:
        """The prior, given the earlier sites in the user's units."""

    def constrain(self, free: Tensor, earlier: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | float]:
        """Values, given those of the earlier sites, and the log-determinant of this map."""
        return free, 0.0

    def unconstrain(self, values: Tensor, earlier: Mapping[str, Tensor]) -> Tensor:
        return values


class Locations(Site):
    """Real numbers with normal priors."""

    def prior(self, earlier: Mapping[str, Tensor]) -> dist.TorchDistribution:
        return dist.Normal(self.prior_mean, self.prior_scale, validate_args=False).to_event(1)


class _AnchoredNormal(dist.TorchDistribution):
    """Independent zero-mean normals, one of them restricted to be positive."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(self, scale: Tensor, anchor: int) -> None:
        self._normal = dist.Normal(torch.zeros_like(scale), scale, validate_args=False)
        self._anchor = anchor
        super().__init__(scale.shape[:-1], scale.shape[-1:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        pieces = [constraints.real, constraints.positive, constraints.real]
        lengths = [self._anchor, 1, self.event_shape[0] - self._anchor - 1]
        return constraints.independent(constraints.cat(pieces, -1, lengths), 1)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "_AnchoredNormal":
        return _AnchoredNormal(self._normal.scale.expand(*batch_shape, -1), self._anchor)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = self._normal.sample(torch.Size(sample_shape))
        return draws * draws[..., self._anchor, None].sign()

    def log_prob(self, value: Tensor) -> Tensor:
        return self._normal.log_prob(value).sum(-1) + math.log(2)


class Slopes(Locations):
    """Discriminations, of which the anchor's is positive.

    The density is symmetric in their common sign, so inference leaves the anchor free and reflects its
    draws afterwards. A bound would trap a weak anchor that starts on the wrong side.
    """

    def __init__(self, parameters: Sequence[Parameter], anchor: int | None, device: torch.device) -> None:
        super().__init__("discrimination", parameters, device)
        self.anchor = anchor
        self.limits = (-15.0, 15.0)

    def prior(self, earlier: Mapping[str, Tensor]) -> dist.TorchDistribution:
        return super().prior(earlier) if self.anchor is None else _AnchoredNormal(self.prior_scale, self.anchor)


class Scales(Site):
    """Standard deviations with half-Cauchy priors."""

    support = "positive"

    def prior(self, earlier: Mapping[str, Tensor]) -> dist.TorchDistribution:
        return dist.HalfCauchy(self.prior_scale, validate_args=False).to_event(1)

    def constrain(self, free: Tensor, earlier: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | float]:
        return free.exp(), free.sum(-1)

    def unconstrain(self, values: Tensor, earlier: Mapping[str, Tensor]) -> Tensor:
        return values.log()


class Residuals(Scales):
    """Standard deviations of continuous answers. Near zero no grid could resolve the trait."""

    def __init__(self, name: str, parameters: Sequence[Parameter], device: torch.device) -> None:
        super().__init__(name, parameters, device)
        self.limits = (math.log(0.01), math.inf)


class Simplexes(Site):
    """Probability vectors of one length with Dirichlet priors, whose concentration is `prior_scale`."""

    support = "probability"

    def __init__(self, name: str, parameters: Sequence[Parameter], length: int, device: torch.device) -> None:
        super().__init__(name, parameters, device)
        self.shape = (len(parameters) // length, length)
        self.free_size = self.shape[0] * (length - 1)

    def prior(self, earlier: Mapping[str, Tensor]) -> dist.TorchDistribution:
        return dist.Dirichlet(self.prior_scale.view(self.shape), validate_args=False).to_event(1)

    def constrain(self, free: Tensor, earlier: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | float]:
        vectors, length = self.shape
        # Categories run along the second-last axis, because softmax is slow over a short last one.
        logits = torch.nn.functional.pad(free.unflatten(-1, (length - 1, vectors)), (0, 0, 1, 0))
        log_values = logits.log_softmax(-2)
        return log_values.exp().mT.flatten(-2), log_values.sum((-2, -1))

    def unconstrain(self, values: Tensor, earlier: Mapping[str, Tensor]) -> Tensor:
        log_values = values.unflatten(-1, self.shape).log()
        return (log_values[..., 1:] - log_values[..., :1]).mT.flatten(-2)


class Effects(Site):
    """Random effects, each Normal(0, effect_sd[owner]).

    An effect is effect_sd^centring times its free coordinate. The posterior is nearest to Gaussian when
    `centring` is the share of the effect's prior variance that the data leave.

    Attributes
    ----------
    factors : for each owner, the row of `Rows.factors` that holds its levels.
    blocks : the number of sets of effects that share no respondent. Effect i is in set i % blocks.
    """

    def __init__(
        self, parameters: Sequence[Parameter], owners: Sequence[int], factors: Sequence[int], device: torch.device
    ) -> None:
        super().__init__("effect", parameters, device)
        self.factors = list(factors)
        levels = Counter(owners)
        self.blocks = levels[0] if len(set(factors)) == 1 else 1
        self.finest_factor = factors[levels.most_common(1)[0][0]]
        self.owners = torch.tensor(owners, device=device)
        self.centring = torch.zeros_like(self.unit)

    def spread(self, earlier: Mapping[str, Tensor]) -> Tensor:
        return earlier["effect_sd"].index_select(-1, self.owners)

    def prior(self, earlier: Mapping[str, Tensor]) -> dist.TorchDistribution:
        return dist.Normal(self.prior_mean, self.spread(earlier), validate_args=False).to_event(1)

    def constrain(self, free: Tensor, earlier: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | float]:
        log_factor = self.centring * self.spread(earlier).log()
        return free * log_factor.exp(), log_factor.sum(-1)

    def unconstrain(self, values: Tensor, earlier: Mapping[str, Tensor]) -> Tensor:
        return values / self.spread(earlier) ** self.centring
