"""What Newton's method climbs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from latentsurvey.inference.density import Exact, Quadratic
from latentsurvey.inference.laplace import Laplace
from latentsurvey.kernels.derivatives import Function
from latentsurvey.program.layout import Layout

_WALL = 10.0


@dataclass(frozen=True)
class Objective:
    """The log-likelihood, with the prior if `bayesian`, and with any random effects integrated out.

    The joint mode of effects and their SD lies at SD = 0, so the effects stay as coordinates, but carry
    Laplace's volume in place of their prior's height.
    """

    layout: Layout
    bayesian: bool
    laplace: Laplace | None = None
    tilt: Tensor | None = None

    @classmethod
    def near(cls, layout: Layout, exact: Exact, expansion: Quadratic, bayesian: bool) -> "Objective":
        if not layout.effects:
            return cls(layout, bayesian)
        laplace = Laplace(layout, expansion.centre, expansion.information)
        # A posterior only starts from this peak, and the tilt is a fraction of an SD.
        tilt = None if bayesian else laplace.tilt(exact, expansion.slope, torch.Generator().manual_seed(0))
        return cls(laplace.layout, bayesian, laplace, tilt)

    def overshoot(self, free: Tensor) -> Tensor:
        """How far each coordinate lies beyond its site's limits."""
        sites = self.layout.sites
        low, high = torch.cat([free.new_tensor(site.limits).expand(site.free_size, 2) for site in sites]).T
        return free - free.clamp(low, high)

    def using(self, log_likelihood: Function) -> Function:
        def objective(free: Tensor) -> Tensor:
            values, log_det = self.layout.constrain(free)
            total = log_likelihood(values)
            if self.bayesian:
                total = total + self.layout.log_prior(values) + log_det
            else:
                total = total - _WALL * self.overshoot(free).square().sum(-1)
            if self.laplace:
                prior = -self.laplace.log_peak(values) if self.bayesian else self.laplace.log_kernel(values)
                total = total + prior + self.laplace.log_volume(values)
            return total if self.tilt is None else total + values @ self.tilt

        return objective
