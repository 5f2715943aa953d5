"""A rough one-factor analysis, for starting values."""

import torch
from torch import Tensor


def one_factor_loadings(answers: Tensor, owners: Tensor, counts: Tensor) -> Tensor:
    """The correlation of each row of `answers` (indicators, rows; NaN for no answer) with the common factor.

    Indicators of one item, those with equal `owners`, say nothing about each other. Other pairs count by how often
    they were answered together, so split questionnaires work.
    """
    answered = (~answers.isnan()).double()
    sizes = (answered @ counts).clamp_min(1e-9)
    centred = (answers - (answers.nan_to_num(0) @ counts / sizes)[:, None]).nan_to_num(0)
    standard = centred / (centred**2 @ counts / sizes).sqrt().clamp_min(1e-9)[:, None]
    apart = owners[:, None] != owners
    products, pairs = (standard * counts) @ standard.T * apart, (answered * counts) @ answered.T * apart
    # Unequal entries, so that a scale with half of its items reversed does not cancel to nothing.
    loadings = 0.45 + 0.15 * torch.arange(len(answers), dtype=answers.dtype).square().cos()
    for _ in range(50):
        # Alternating least squares. Without averaging, the loadings' common size would oscillate.
        loadings = (loadings + (products @ loadings / (pairs @ loadings**2 + 1e-9)).clamp(-1, 1)) / 2
    # A factor on which nothing loads is a saddle, which no step would leave.
    return loadings.where(loadings.abs() > 0.05, 0.05)
