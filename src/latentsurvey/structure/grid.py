"""Choosing the nodes on which a trait is integrated."""

from dataclasses import replace

from torch import Tensor

from latentsurvey.data.rows import Data
from latentsurvey.kernels.quadrature import even_grid
from latentsurvey.program.likelihood import Likelihood

COARSEST, FINEST = 0.8, 0.008
_PROBE_ROWS = 256


def spacing_of(likelihood: Likelihood) -> float:
    return float(likelihood.states[1] - likelihood.states[0])


def confirmed(likelihood: Likelihood, values: Tensor, rows: Data, spacing: float, reach: float) -> Likelihood:
    """The likelihood on the first grid, from `spacing` down, on which rows agree with a much finer one.

    Too few nodes bias a long test or a precise item with no other sign, and the more rows there are, the
    smaller the error in each has to be.
    """

    def spaced(step: float) -> Likelihood:
        nodes, log_weights = even_grid(step, reach, values.device)
        return replace(likelihood, states=nodes, log_weights=log_weights)

    probe = rows.preview[:: max(1, len(rows.preview) // _PROBE_ROWS)]
    tolerance = 0.02 / max(rows.error_gain, 20)
    while True:
        finer = spacing / 2
        truth = spaced(finer).log_prob(values, probe)
        # One reference serves several candidates, as long as it stays well finer than they are.
        while spacing > 1.4 * finer:
            candidate = spaced(spacing)
            error = (candidate.log_prob(values, probe) - truth).square().mean(-1).max().sqrt()
            if error < tolerance:
                return candidate
            if spacing < FINEST:
                return replace(candidate, accurate=False)
            spacing *= 0.87 if error < 100 * tolerance else 0.7
