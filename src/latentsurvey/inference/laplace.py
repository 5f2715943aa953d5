"""Integrating random effects out by Laplace's method."""

import torch
from torch import Tensor

from latentsurvey.inference.density import Exact, Quadratic
from latentsurvey.kernels.linalg import covariance_root, normal
from latentsurvey.program.layout import Layout

# Work, as `Likelihood.cost` counts it, that one exact gradient of the log-determinant may take.
_BUDGET = 2e9


class Laplace:
    """The random effects' Gaussian given the other `values`, from the likelihood's `information` there.

    Attributes
    ----------
    layout : the layout, with each effect centred as far as the data determine it.
    """

    def __init__(self, layout: Layout, values: Tensor, information: Tensor) -> None:
        assert layout.effects is not None
        self._effects, self._first = layout.effects, layout.shared_size
        self._values, self._information = values, information
        self._base = layout
        sd = self._sd(values)
        precision = sd[:, None] * information[self._first :, self._first :] * sd
        precision.diagonal().add_(1)
        root = covariance_root(precision)
        self._log_det = -2 * root.slogdet().logabsdet
        self._root = sd[:, None] * root
        left = root.square().sum(1).clamp_max(1)
        self.layout = layout.centred(left)
        # With this much information in each level alone, `log_volume` has the exact slope in effect_sd.
        self._equivalent = (1 / left - 1) / sd**2

    def _sd(self, values: Tensor) -> Tensor:
        return self._effects.spread(self._base.split(values))

    def log_volume(self, values: Tensor) -> Tensor:
        """The log of the share of the effects' prior volume that the data leave, as effect_sd varies."""
        return -0.5 * (self._equivalent * self._sd(values) ** 2).log1p().sum(-1)

    def log_kernel(self, values: Tensor) -> Tensor:
        """The effects' log prior, less its value at zero."""
        return -0.5 * (values[..., self._first :] / self._sd(values)).square().sum(-1)

    def log_peak(self, values: Tensor) -> Tensor:
        """The effects' log prior at zero in free coordinates, up to a constant."""
        assert self.layout.effects is not None
        return ((self.layout.effects.centring - 1) * self._sd(values).log()).sum(-1)

    def correction(self, slope: Tensor) -> Tensor:
        """What the log-likelihood here, whose gradient is `slope`, needs added to become the marginal one."""
        to_mode = (slope[self._first :] - self._values[self._first :] / self._sd(self._values) ** 2) @ self._root
        return self.log_kernel(self._values) + (to_mode @ to_mode - self._log_det) / 2

    def tilt(self, exact: Exact, slope: Tensor, generator: torch.Generator) -> Tensor:
        """The slope of the log-determinant that `log_volume` leaves out: through the information, and the mode.

        The first is a third derivative of the log-likelihood, whose gradient here is `slope`, summed over the
        effects' covariance. Second differences of the gradient along a root of that covariance give it.
        """
        levels, first = len(self._root), self._first
        affordable = max(1, int(_BUDGET / exact.likelihood.cost(exact.rows) / 2))
        # Random signs are exact if no row has two effects, and unbiased otherwise.
        mix = None if levels <= affordable else normal((levels, affordable), generator, slope).sign() / affordable**0.5
        width = 0.05 if exact.rows.dtype == torch.float64 else 0.5
        moves = torch.nn.functional.pad(width * (self._root if mix is None else self._root @ mix).T, (first, 0))
        _, slopes = exact.likelihood.total(self._values + torch.cat([moves, -moves]), exact.rows)
        tilt = (slopes - slope).sum(0) / (2 * width**2)
        shift = self._root @ (tilt[first:] @ self._root)
        tilt = tilt - self._information[:, first:] @ shift
        tilt[first:] = 0
        pull = 2 * self._values[first:] / self._sd(self._values) ** 3 * shift
        self._base.split(tilt)["effect_sd"].index_add_(0, self._effects.owners, pull)
        return tilt


def marginal_log_likelihood(layout: Layout, exact: Exact, values: Tensor) -> float:
    """The log-likelihood at `values`, with the random effects among them integrated out."""
    if not layout.effects:
        return float(exact(values[None]))
    expansion = Quadratic.of(exact, values, exact.information(layout, values))
    return float(expansion.value + Laplace(layout, values, expansion.information).correction(expansion.slope))
