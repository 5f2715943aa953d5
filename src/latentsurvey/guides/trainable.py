"""The Gaussian over the free coordinates, in the form that first-order optimisers train."""

import math

import torch
from torch import Tensor, nn


class TrainableGaussian(nn.Module):
    """free = mean + scale · (noise + mixing · noise), with `mixing` strictly lower triangular or absent.

    Every parameter is then of order one, and the log-determinant is that of the scales alone.
    """

    def __init__(self, mean: Tensor, scale: float, full_rank: bool) -> None:
        super().__init__()
        self.mean = nn.Parameter(mean.clone())
        self.log_scale = nn.Parameter(torch.full_like(mean, math.log(scale)))
        self.mixing = nn.Parameter(mean.new_zeros(len(mean), len(mean))) if full_rank else None

    def forward(self, noise: Tensor) -> Tensor:
        if self.mixing is not None:
            # An optimiser's jitter in a row's many entries would otherwise add up to a variance of its own.
            noise = noise + noise @ self.mixing.tril(-1).T / len(self.mean) ** 0.5
        return torch.addcmul(self.mean, self.log_scale.exp(), noise)

    def log_prob(self, noise: Tensor) -> Tensor:
        """The density at `self(noise)`."""
        return -noise.square().sum(-1) / 2 - self.log_scale.sum() - len(self.mean) * math.log(2 * math.pi) / 2
