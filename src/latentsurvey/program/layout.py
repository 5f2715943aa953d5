"""The one map between free coordinates, the flat vector of values, and named Pyro sites."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import pyro
import torch
from torch import Tensor

from latentsurvey.errors import InputError
from latentsurvey.program.names import Name
from latentsurvey.program.sites import Effects, Site

# The guide and the information matrix are dense, so memory grows with the square of this.
MAX_PARAMETERS = 10_000
# Random effects of one factor cost a row of that matrix each. Crossed ones count as parameters.
MAX_EFFECT_CELLS = 100_000_000


def require_room(parameters: int, remedy: str) -> None:
    """Refuse a model that is too large, before anything of its size is built."""
    if parameters > MAX_PARAMETERS:
        raise InputError(f"The model has {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. {remedy}")


class Layout:
    """Sites laid end to end along the last axis, with random effects last. Leading axes are draws."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = list(sites)
        self.names = [name for site in sites for name in site.names]
        self.supports = [site.support for site in sites for _ in site.names]
        self.origin = torch.cat([site.origin for site in sites])
        self.unit = torch.cat([site.unit for site in sites])
        self.free_size = sum(site.free_size for site in sites)
        self.bounded = torch.tensor([support != "real" for support in self.supports], device=self.unit.device)
        self._positions = {name: position for position, name in enumerate(self.names)}

    @property
    def effects(self) -> Effects | None:
        return self.sites[-1] if isinstance(self.sites[-1], Effects) else None

    @cached_property
    def shared(self) -> "Layout":
        """The parameters proper: all but the random effects."""
        return Layout(self.sites[:-1]) if self.effects else self

    def __len__(self) -> int:
        return len(self.names)

    def positions(self, names: Iterable[Name]) -> Tensor:
        return torch.tensor([self._positions[name] for name in names], dtype=torch.int64, device=self.unit.device)

    def centred(self, centring: Tensor) -> "Layout":
        """The same values with other free coordinates for the random effects."""
        assert self.effects is not None
        layout, effects = copy.copy(self), copy.copy(self.effects)
        effects.centring = centring
        layout.sites = [*self.sites[:-1], effects]
        return layout

    def split(self, values: Tensor) -> dict[str, Tensor]:
        pieces = values.split([len(site.names) for site in self.sites], -1)
        return {site.name: piece for site, piece in zip(self.sites, pieces, strict=True)}

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Values, and the log-determinant of the map from free coordinates to the user's units."""
        values: dict[str, Tensor] = {}
        log_det = self.unit.log().sum().expand(free.shape[:-1])
        for site, piece in zip(self.sites, free.split([s.free_size for s in self.sites], -1), strict=True):
            values[site.name], change = site.constrain(piece, values)
            log_det = log_det + change
        return torch.cat(list(values.values()), -1), log_det

    def values(self, free: Tensor) -> Tensor:
        return self.constrain(free)[0]

    def free(self, values: Tensor) -> Tensor:
        pieces = self.split(values)
        return torch.cat([site.unconstrain(pieces[site.name], pieces) for site in self.sites], -1)

    def to_units(self, values: Tensor) -> Tensor:
        """These may be the shared values alone."""
        return torch.addcmul(self.origin[: values.shape[-1]], self.unit[: values.shape[-1]], values)

    def from_units(self, units: Tensor) -> Tensor:
        return (units - self.origin[: units.shape[-1]]) / self.unit[: units.shape[-1]]

    def to_sites(self, values: Tensor) -> dict[str, Tensor]:
        """What each Pyro site holds."""
        pieces = self.split(self.to_units(values))
        return {site.name: pieces[site.name].unflatten(-1, site.shape) for site in self.sites}

    def from_sites(self, sites: Mapping[str, Tensor]) -> Tensor:
        pieces = [sites[site.name].flatten(-len(site.shape)) for site in self.sites]
        batch = torch.broadcast_shapes(*(piece.shape[:-1] for piece in pieces))
        return self.from_units(torch.cat([piece.expand(*batch, -1) for piece in pieces], -1))

    def sample_prior(self) -> Tensor:
        """The prior as a Pyro program."""
        sites: dict[str, Tensor] = {}
        for site in self.sites:
            sites[site.name] = pyro.sample(site.name, site.prior(sites))
        return self.from_sites(sites)

    def log_prior(self, values: Tensor) -> Tensor:
        """The density of `sample_prior`, without Pyro's handler stack, which all threads share."""
        sites = self.to_sites(values)
        return torch.stack([site.prior(sites).log_prob(sites[site.name]) for site in self.sites]).sum(0)
