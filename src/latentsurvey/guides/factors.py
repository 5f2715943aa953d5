"""A respondent's own variational distribution. Its parameters are (parameters, rows)."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.kernels.derivatives import value_and_gradient
from latentsurvey.kernels.quadrature import gauss_hermite
from latentsurvey.program.likelihood import Likelihood


class Factor(ABC):
    """Parameters that are all zero give a standard normal trait, or equally likely classes."""

    size: int

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood

    @abstractmethod
    def from_evidence(self, evidence: Tensor) -> Tensor:
        """Parameters from a form in which each answer's contribution about adds to the others'."""

    @abstractmethod
    def support(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities (states, rows) and the states (states, 1 or rows) that they are of."""

    @abstractmethod
    def elbo(self, values: Tensor, rows: Rows, parameters: Tensor) -> Tensor:
        """E log p(row, state) − E log q(state) at each draw of the values, (draws, rows)."""

    @abstractmethod
    def improve(self, values: Tensor, rows: Rows, parameters: Tensor) -> Tensor:
        """The parameters after a natural-gradient step on the ELBO, averaged over the draws `values`."""


class ClassFactor(Factor):
    """A categorical distribution by its logits. It is summed over, never drawn."""

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__(likelihood)
        self.size = len(likelihood.states)

    def from_evidence(self, evidence: Tensor) -> Tensor:
        return evidence

    def support(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        return parameters.softmax(0), self.likelihood.states[:, None]

    def elbo(self, values: Tensor, rows: Rows, parameters: Tensor) -> Tensor:
        log_q = parameters.log_softmax(0)
        return (log_q.exp() * (self.likelihood.log_joint(values, rows) - log_q)).sum(-2)

    def improve(self, values: Tensor, rows: Rows, parameters: Tensor) -> Tensor:
        return self.likelihood.log_joint(values, rows).mean(0)


class TraitFactor(Factor):
    """A normal distribution by its mean and log SD. Quadrature stands in for draws, and adds no noise."""

    size = 2

    def from_evidence(self, evidence: Tensor) -> Tensor:
        precision = 1 + torch.nn.functional.softplus(evidence[1])
        return torch.stack([evidence[0] / precision, -precision.log() / 2])

    def support(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        nodes, log_weights = gauss_hermite(4, parameters.dtype, parameters.device)
        return log_weights.exp()[:, None], parameters[0] + parameters[1].exp() * nodes[:, None]

    def elbo(self, values: Tensor, rows: Rows, parameters: Tensor) -> Tensor:
        weights, traits = self.support(parameters)
        mean, log_sd = parameters
        divergence = (mean**2 + (2 * log_sd).exp() - 1) / 2 - log_sd
        return (weights * self.likelihood.log_conditional(values, traits, rows)).sum(-2) - divergence

    def improve(self, values: Tensor, rows: Rows, parameters: Tensor) -> Tensor:
        weights, traits = self.support(parameters)
        _, slopes = value_and_gradient(lambda x: self.likelihood.log_conditional(values, x, rows).mean(0), traits)
        mean, log_sd = parameters
        # Stein's identity gives the expected curvature from the slopes.
        precision = 1 - ((weights * slopes * (traits - mean)).sum(0) / (2 * log_sd).exp()).clamp_max(0)
        step = ((weights * slopes).sum(0) - mean) / precision
        return torch.stack([mean + step.clamp(-2, 2), -precision.log() / 2])


def factor_for(likelihood: Likelihood) -> Factor:
    return TraitFactor(likelihood) if likelihood.continuous else ClassFactor(likelihood)
