"""How far draws can be trusted."""

import math

import torch
from torch import Tensor


def pareto_k(log_weights: Tensor) -> float:
    """The shape of the importance weights' upper tail. Above 0.7, a guide is a poor stand-in for its target.

    This is Zhang and Stephens's (2009) estimate, shrunk towards 0.5 as in Pareto-smoothed importance sampling.
    """
    size = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    largest = (log_weights - log_weights.max()).topk(size + 1).values.flip(0).exp()
    excess = largest[1:] - largest[0]
    points = 30 + math.isqrt(size)
    ranks = torch.arange(1, points + 1).to(excess)
    rates = 1 / excess[-1] + (1 - (points / (ranks - 0.5)).sqrt()) / (3 * excess[(size + 2) // 4 - 1])
    shapes = (-rates[:, None] * excess).log1p().mean(1)
    rate = (size * ((-rates / shapes).log() - shapes - 1)).softmax(0) @ rates
    return (size * float((-rate * excess).log1p().mean()) + 5) / (size + 10)


def draws_per_chain(draws: Tensor) -> Tensor:
    """The effective draws in each of many chains (iterations, chains, quantities), by Geyer's monotone sequence.

    Deviations are from the mean of all chains, so one that stays apart counts as correlated at every lag.
    """
    length = len(draws)
    power = torch.view_as_real(torch.fft.rfft((draws - draws.mean((0, 1))).float(), 2 * length, 0)).square().sum((1, 3))
    covariances = torch.fft.irfft(power, dim=0)[: length // 2 * 2]
    pairs = (covariances / covariances[0]).unflatten(0, (-1, 2)).sum(1).clamp_min(0).cummin(0).values
    return (length / (2 * pairs.sum(0) - 1).clamp_min(1)).nan_to_num(length)
