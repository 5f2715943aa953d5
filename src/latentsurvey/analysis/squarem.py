"""Varadhan and Roland's squared extrapolation (SQUAREM), for where EM crawls."""

from torch import Tensor


def leap(start: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Weights further along two EM steps on probabilities, which fill the last two axes. They are not normalised."""
    # In square roots, a leap cannot make a probability negative.
    origin, middle = start.sqrt(), first.sqrt()
    move, bend = middle - origin, second.sqrt() - 2 * middle + origin
    length = (move.norm(dim=(-2, -1), keepdim=True) / bend.norm(dim=(-2, -1), keepdim=True)).nan_to_num(1).clamp(1, 1e3)
    return (origin + 2 * length * move + length**2 * bend).square()
