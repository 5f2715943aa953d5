"""Log-likelihoods as functions of the values, and the densities over free coordinates made from them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.kernels.derivatives import Function
from latentsurvey.program.information import Derivatives
from latentsurvey.program.layout import Layout
from latentsurvey.program.likelihood import Likelihood


@dataclass(frozen=True)
class Exact:
    """The log-likelihood of all rows. Autograd gets its first derivative only; `information` is the second."""

    likelihood: Likelihood
    rows: Rows

    def __call__(self, values: Tensor) -> Tensor:
        total, slope = self.likelihood.total(values, self.rows, gradient=values.requires_grad)
        return total + ((values - values.detach()) * slope).sum(-1)

    def information(self, layout: Layout, values: Tensor, sample: Rows | None = None) -> Tensor:
        """The observed information of all rows, estimated from `sample` if there is one."""
        sample = sample or self.rows
        matrix = Derivatives(self.likelihood, values, layout.shared_size, self.rows.dtype).information(sample)
        return matrix * (self.rows.total / sample.total)


@dataclass(frozen=True)
class Quadratic:
    """The second-order expansion of a log-likelihood, which costs nothing in the number of rows.

    It is taken in the values, where a likelihood stays near quadratic right up to a boundary. The prior and
    the constraints, which make a posterior skewed there, are kept exact.
    """

    centre: Tensor
    value: Tensor
    slope: Tensor
    information: Tensor

    @classmethod
    def of(cls, exact: Exact, centre: Tensor, information: Tensor) -> Self:
        total, slope = exact.likelihood.total(centre[None], exact.rows)
        return cls(centre, total[0], slope[0], information)

    def __call__(self, values: Tensor) -> Tensor:
        offset = values - self.centre
        return self.value + ((self.slope - offset @ self.information / 2) * offset).sum(-1)

    def slope_at(self, values: Tensor) -> Tensor:
        return self.slope - (values - self.centre) @ self.information


def posterior_density(layout: Layout, log_likelihood: Function) -> Function:
    """log p(parameters, answers) over free coordinates (draws, free)."""

    def density(free: Tensor) -> Tensor:
        values, log_det = layout.constrain(free)
        return log_likelihood(values) + layout.log_prior(values) + log_det

    return density


def finite_or_lowest(log_density: Tensor) -> Tensor:
    """A point so extreme that its density overflows is one to reject."""
    return log_density.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
