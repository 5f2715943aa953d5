"""A rough one-factor analysis, for starting values."""

import torch
from torch import Tensor


def one_factor_loadings(answers: Tensor, counts: Tensor) -> Tensor:
    """Each item's correlation with the common factor, from `answers` (items, rows) with NaN for no answer.

    Pairs of items count by how often they were answered together, so split questionnaires work.
    """
    answered = (~answers.isnan()).double()
    sizes = (answered @ counts).clamp_min(1e-9)
    centred = (answers - (answers.nan_to_num(0) @ counts / sizes)[:, None]).nan_to_num(0)
    standard = centred / (centred**2 @ counts / sizes).sqrt().clamp_min(1e-9)[:, None]
    products = ((standard * counts) @ standard.T).fill_diagonal_(0)
    pairs = ((answered * counts) @ answered.T).fill_diagonal_(0)
    # Unequal entries, so that a scale with half of its items reversed does not cancel to nothing.
    loadings = torch.linspace(0.6, 0.3, len(answers), dtype=answers.dtype)
    for _ in range(50):
        # Alternating least squares. Without averaging, the loadings' common size would oscillate.
        loadings = (loadings + (products @ loadings / (pairs @ loadings**2 + 1e-9)).clamp(-1, 1)) / 2
    return loadings
