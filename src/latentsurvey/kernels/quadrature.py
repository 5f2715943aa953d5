"""Rules for integrating against the standard normal distribution. Each returns nodes and log-weights."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor


def even_grid(spacing: float, reach: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The trapezoid rule on [-reach, reach].

    Its error falls exponentially once the spacing is near the integrand's SD, wherever that integrand
    lies. Gauss-Hermite nodes thin out in the tails, and need many more for the same accuracy on a long test.
    """
    half = math.ceil(reach / spacing)
    nodes = spacing * torch.arange(-half, half + 1, dtype=torch.float64, device=device)
    return nodes, (-0.5 * nodes**2).log_softmax(0)


@cache
def gauss_hermite(size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(size)
    log_weights = np.log(weights / weights.sum())
    return torch.tensor(nodes, dtype=dtype, device=device), torch.tensor(log_weights, dtype=dtype, device=device)
