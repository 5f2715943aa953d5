"""The full-rank Gaussian over the free coordinates, and its natural-gradient fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from latentsurvey.kernels.derivatives import Function, value_and_gradient

MAX_STEPS = 60


@dataclass(frozen=True)
class Gaussian:
    """Normal(mean, root rootᵀ). The root need not be triangular."""

    mean: Tensor
    root: Tensor

    @property
    def sd(self) -> Tensor:
        return self.root.norm(dim=1)

    def at(self, noise: Tensor) -> Tensor:
        """The draws that standard normal `noise` (draws, free) stands for."""
        return self.mean + noise @ self.root.T

    def entropy(self) -> Tensor:
        return self.root.slogdet().logabsdet + len(self.mean) * (1 + math.log(2 * math.pi)) / 2

    def pull(self, whitened_gradients: Tensor) -> Tensor:
        """How far each coordinate's mean would move, in its SDs, under each of these gradients."""
        return whitened_gradients @ self.root.T / self.sd


@dataclass(frozen=True)
class Approximation:
    """A fitted Gaussian.

    Attributes
    ----------
    roughness : the largest root-mean-square pull of the part of the gradient that no Gaussian has. It is
        about 0.7 times the skewness of the most skewed coordinate.
    """

    guide: Gaussian
    elbo: float
    roughness: float
    converged: bool


def natural_gradient(
    guide: Gaussian, density: Function, noise: Tensor, on_step: Callable[[Gaussian, float, float], None]
) -> Approximation:
    """Maximise the ELBO as estimated on fixed, whitened `noise`, calling `on_step(guide, elbo, length)`.

    By Stein's identity the same gradients give the expected curvature, exactly so for a Gaussian density.
    """

    def evaluate(candidate: Gaussian) -> tuple[float, Tensor]:
        log_density, gradients = value_and_gradient(density, candidate.at(noise))
        return float(log_density.mean() + candidate.entropy()), gradients @ candidate.root

    elbo, gradients = evaluate(guide)
    for _ in range(40):
        if math.isfinite(elbo):
            break
        guide = Gaussian(guide.mean, guide.root / 2)
        elbo, gradients = evaluate(guide)
    identity = torch.eye(len(guide.mean), dtype=noise.dtype, device=noise.device)
    length, converged = 1.0, False
    for _ in range(MAX_STEPS):
        slope, curvature = gradients.mean(0), -gradients.T @ noise / len(noise)
        excess = (curvature + curvature.T) / 2 - identity
        change = (guide.pull(excess).T * guide.root).sum(1) / guide.sd
        promised = float(slope @ slope + excess.square().sum() / 2)
        if promised < 1e-3 or (guide.pull(slope).abs().max() < 0.01 and change.abs().max() < 0.02):
            converged = True
            break
        # The fourth root of the sum of fourth powers bounds the largest eigenvalue, for one matrix product.
        squared = excess @ excess
        length = min(2 * length, 1, 1 / float(squared.norm().sqrt()))
        while length > 1e-6:
            # The series of (I + length · excess)^(-1/2), which is positive definite wherever it is cut off here.
            shrink = identity - length / 2 * excess + 3 / 8 * length**2 * squared
            root = guide.root @ shrink
            trial = Gaussian(guide.mean + length * root @ (shrink @ slope), root)
            trial_elbo, trial_gradients = evaluate(trial)
            if trial_elbo > elbo + 0.2 * length * promised - 1e-4:
                break
            length /= 3
        else:
            break
        guide, elbo, gradients = trial, trial_elbo, trial_gradients
        on_step(guide, elbo, length)
    roughness = guide.pull(gradients + noise).square().mean(0).max().sqrt()
    return Approximation(guide, elbo, float(roughness), converged)
