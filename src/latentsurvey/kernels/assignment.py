"""Matching labels to classes."""

import torch
from torch import Tensor


def best_permutations(gain: Tensor) -> Tensor:
    """For each matrix in `gain` (draws, labels, classes), the class for each label that maximises the total."""
    choice = gain.argmax(-1)
    # Where every label prefers a different class, that choice is already the best.
    clashes = (choice.sort(-1).values != torch.arange(gain.shape[-1], device=gain.device)).any(-1)
    if clashes.any():
        from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

        solved = [
            linear_sum_assignment(matrix, maximize=True)[1].tolist() for matrix in gain[clashes].numpy(force=True)
        ]
        choice[clashes] = choice.new_tensor(solved)
    return choice
