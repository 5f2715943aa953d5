"""Maximum likelihood, with standard errors from the observed information."""

from statistics import NormalDist

import torch
from torch import Tensor

from latentsurvey.inference.climb import ascend, settled_expansion
from latentsurvey.inference.density import Exact, Quadratic, finite_or_lowest
from latentsurvey.inference.objective import Objective
from latentsurvey.inference.run import Outcome, Run
from latentsurvey.kernels.derivatives import Function, pushforward, second_order, value_and_gradient
from latentsurvey.kernels.linalg import covariance_root
from latentsurvey.program.layout import Layout
from latentsurvey.program.program import Program

Z = NormalDist().inv_cdf(0.975)
# In units of a value's distance from its bound: beyond the first standard error a Wald interval is useless,
# and beyond the second the estimate is on the boundary.
_NEAR, _ON = 2.0, 30.0


def _profile_limits(layout: Layout, objective: Function, values: Tensor, near: Tensor, root: Tensor) -> Tensor:
    """For each position in `near`, the values at which raising it has cost the profile likelihood Z² / 2.

    The others follow by a few Newton steps within the directions `root`, in which the peak is curved.
    """
    peak = objective(layout.free(values)[None])
    probability = torch.tensor([layout.supports[at] == "probability" for at in near.tolist()], device=values.device)
    low = values[near].log().clamp_min(-25)
    high, best = torch.where(probability, 7.0, 3.0).to(values), values.repeat(len(near), 1)
    for _ in range(13):
        middle = (low + high) / 2
        # A simplex is renormalised by `free`, so the value set here is the odds.
        free = layout.free(values.repeat(len(near), 1).scatter(1, near[:, None], middle.exp()[:, None]))
        _, across = value_and_gradient(lambda x: layout.values(x).gather(1, near[:, None]).log(), free)
        across = torch.nn.functional.normalize(across @ root, dim=1, eps=1e-9)
        height = torch.full_like(low, -torch.inf)
        point = free
        for _ in range(4):
            trial, gradient = value_and_gradient(objective, free)
            better = finite_or_lowest(trial) > height
            height, point = trial.where(better, height), free.where(better[:, None], point)
            step = gradient @ root
            step = (step - (step * across).sum(1, keepdim=True) * across) @ root.T
            free = torch.where(
                better[:, None],
                free + step / step.abs().amax(1, keepdim=True).clamp_min(1),
                (free + point) / 2,
            )
        inside = height > peak - Z**2 / 2
        low, high = middle.where(inside, low), high.where(inside, middle)
        best = layout.values(point).where(inside[:, None], best)
    return best


def _intervals(program: Program, objective: Objective, exact: Exact, expansion: Quadratic) -> Tensor:
    """(3, quantities): Wald intervals on the logit or log scale, and profile ones at a boundary."""
    layout, values = objective.layout, expansion.centre
    free = layout.free(values)
    precision = -second_order(objective.using(expansion), free)[2]
    root = covariance_root(precision)
    estimate = program.report(values)
    changes = pushforward(lambda x: program.report(layout.values(x)), free, root.T)
    sd = changes.norm(dim=0)
    supports = [quantity.support for quantity in program.quantities]
    probability, positive = (
        torch.tensor([s == kind for s in supports], device=sd.device) for kind in ("probability", "positive")
    )
    sides = sd.new_tensor([[-Z], [Z]]) * sd
    limits = torch.where(positive, estimate * (sides / estimate).exp(), estimate + sides)
    limits = (estimate.logit() + sides / (estimate * (1 - estimate))).sigmoid().where(probability, limits)

    room = torch.where(probability, estimate.minimum(1 - estimate), estimate.where(positive, torch.inf))
    close = (sd > _NEAR * room) | ((room <= 0) & (sd > 0))
    if close.any():
        near = (layout.bounded & (pushforward(layout.values, free, root.T).norm(dim=0) > _NEAR * values)).nonzero()[
            :, 0
        ]
        curvatures, axes = torch.linalg.eigh(precision)
        firm = axes[:, curvatures > _NEAR**-2] / curvatures[curvatures > _NEAR**-2].sqrt()
        reached = program.report(_profile_limits(layout, objective.using(exact), values, near, firm))
        top = probability & (estimate > 0.5)
        one_sided = torch.stack([reached.amin(0).minimum(estimate) * top, reached.amax(0).where(~top, 1)])
        limits = one_sided.where(close, limits)

    # A parameter that ran into its limit, or along a flat direction, has no finite estimate.
    walled = (
        pushforward(lambda x: program.report(layout.values(x)), free, objective.overshoot(free).sign().abs()[None])[0]
        != 0
    )
    scale = pushforward(program.report, values, torch.ones_like(values)[None])[0].abs()
    runaway = walled | (~probability & ~positive & (sd > _ON * scale))
    outward = torch.stack([(estimate < 0) | positive, (estimate > 0) & ~positive])
    edge = torch.stack([torch.where(positive, 0, -torch.inf).to(sd), torch.full_like(sd, torch.inf)])
    limits = edge.where(outward, torch.nan).where(runaway, limits)
    return torch.cat([sd.where(~runaway & (sd <= _ON * room), torch.nan)[None], limits])


def maximum_likelihood(run: Run, starts: Tensor) -> Outcome:
    program = run.program
    peak = ascend(run, starts, bayesian=False)
    values = program.align(peak.values[None], peak.values)[0]
    exact = Exact(program.likelihood(values[None], run.rows, peak.likelihood), run.rows)
    expansion = settled_expansion(run, exact, Quadratic.of(exact, values, values.new_zeros(())), bayesian=False)
    objective = Objective.near(program.layout, exact, expansion, bayesian=False)
    log_likelihood = expansion.value + (objective.laplace.correction(expansion.slope) if objective.laplace else 0)
    outcome = Outcome(values, float(log_likelihood), intervals=_intervals(program, objective, exact, expansion))
    if not peak.converged:
        outcome.problems.append("the Newton steps did not settle")
    if not exact.likelihood.accurate:
        outcome.problems.append("an item is so precise that no grid could integrate the trait")
    return outcome
