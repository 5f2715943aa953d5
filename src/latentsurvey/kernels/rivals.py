"""Telling apart the local maxima that several starts have reached."""

from torch import Tensor


def rivals(log_probs: Tensor, counts: Tensor, most: int, doubt: float) -> list[int]:
    """The best of the points with row log-likelihoods `log_probs` (points, rows), and those that may yet beat it.

    A rival is within `doubt` standard errors of the best, and on a peak of its own. Below a peak, the sum of
    squared differences from it is about twice the shortfall; between peaks it is far larger.
    """
    totals = log_probs @ counts
    order = totals.argsort(descending=True, stable=True).tolist()
    kept = order[:1]
    for point in order[1:]:
        shortfall = totals[kept] - totals[point]
        distance = (log_probs[kept] - log_probs[point]) ** 2 @ counts
        if shortfall[0] < doubt * distance[0].sqrt() and (distance > 4 * shortfall + 1e-3 * counts.sum()).all():
            kept.append(point)
            if len(kept) == most:
                break
    return kept
