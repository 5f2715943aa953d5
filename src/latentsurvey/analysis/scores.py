"""Each respondent's trait or class probabilities."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.guides.amortized import Encoder
from latentsurvey.guides.factors import factor_for
from latentsurvey.inference.run import Outcome
from latentsurvey.kernels.mixture import exponentiate_
from latentsurvey.program.likelihood import Likelihood
from latentsurvey.program.program import Program

DRAWS = 32
# With more respondents than this for each parameter, the parameters' uncertainty does not show in a score.
_CERTAIN = 1000

Posterior = Callable[[Rows], tuple[Tensor, Tensor]]


def representative_values(program: Program, outcome: Outcome, posterior: bool, respondents: float) -> Tensor:
    """A few draws, moved so that their mean is that of all, or the estimate if it is no `posterior` mean."""
    if not posterior or respondents > _CERTAIN * len(program.layout) / 2:
        return outcome.values[None]
    few = outcome.joint_draws[:: max(1, len(outcome.effects) // DRAWS)][:DRAWS]
    mean = few.mean(0)
    return torch.where(program.layout.bounded, few * (outcome.values / mean), few + (outcome.values - mean))


def _exact(likelihood: Likelihood, values: Tensor) -> Posterior:
    table = likelihood.table(values)

    def posterior(rows: Rows) -> tuple[Tensor, Tensor]:
        weights = likelihood.log_joint(values, rows, table)
        return weights.div_(exponentiate_(weights)[1]).mean(0), likelihood.states[:, None]

    return posterior


def _encoded(likelihood: Likelihood, values: Tensor, weights: Mapping[str, Tensor]) -> Posterior:
    encoder = Encoder(factor_for(likelihood), torch.Generator())
    encoder.load_state_dict(weights)
    encoder.double()
    return lambda rows: encoder.factor.support(encoder(values, rows))


def _columns(program: Program, posterior: Posterior, rows: Rows, size: int) -> dict[str, np.ndarray]:
    pieces = defaultdict(list)
    for chunk in rows.chunks(size) if len(rows) else [rows]:
        for name, column in program.describe_states(*posterior(chunk)).items():
            pieces[name].append(column)
    return {name: np.concatenate(columns) for name, columns in pieces.items()}


@torch.no_grad()
def score(program: Program, outcome: Outcome, values: Tensor, rows: Rows) -> dict[str, np.ndarray]:
    """The columns of the scores of `rows`, averaged over the draws `values`."""
    program.require_factors(rows)
    likelihood = program.scoring_likelihood(values, rows)
    return likelihood.room.attempt(lambda: _score(program, likelihood, outcome, values, rows))


def _score(
    program: Program, likelihood: Likelihood, outcome: Outcome, values: Tensor, rows: Rows
) -> dict[str, np.ndarray]:
    exact, size = _exact(likelihood, values), likelihood.chunk_size(len(values) * len(likelihood.states))
    answered = program.nonresponse.strip(rows).answered()
    if outcome.encoder:
        columns = _columns(
            program, _encoded(likelihood, outcome.values, outcome.encoder), rows, likelihood.chunk_size()
        )
        # The encoder never saw an empty row, whose score is the prior.
        empty = (rows.answered() == 0).nonzero()[:, 0]
        for name, column in _columns(program, exact, rows[empty], size).items():
            columns[name][empty.numpy(force=True)] = column
    else:
        columns = _columns(program, exact, rows, size)
    return columns | {"answered": answered.numpy(force=True)}
