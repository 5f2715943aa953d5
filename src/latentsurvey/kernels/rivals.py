"""Telling apart the local maxima that several starts have reached, by their rows' log-likelihoods."""

from torch import Tensor

# A peak that is lower by more than this many standard errors would be lower on all rows too.
_DOUBT = 2.5


def same_peak(higher: Tensor, lower: Tensor, counts: Tensor) -> Tensor:
    """Below a peak, the squared differences from it sum to about twice the shortfall. Between peaks, to far more."""
    return (higher - lower) ** 2 @ counts <= 4 * (higher - lower) @ counts + 1e-3 * counts.sum()


def rivals(log_probs: Tensor, counts: Tensor, most: int) -> list[int]:
    """The best of the points (points, rows), and those on other peaks that may yet be higher."""
    order = (log_probs @ counts).argsort(descending=True, stable=True).tolist()
    gaps = log_probs[order[0]] - log_probs
    close, kept = (gaps @ counts < _DOUBT * (gaps**2 @ counts).sqrt()).tolist(), order[:1]
    for point in order[1:]:
        if len(kept) < most and close[point] and not same_peak(log_probs[kept], log_probs[point], counts).any():
            kept.append(point)
    return kept
