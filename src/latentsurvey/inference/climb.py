"""Natural-gradient steps on growing mini-batches, with the likelihood evaluated at the guide's mean.

The guide's precision is the curvature of the objective, so a natural-gradient step is a Newton step and
there is no learning rate. A batch grows fourfold once the next step would be lost in its noise.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from latentsurvey.data.rows import DOUBLE_PRECISION_ROWS, Data, Rows
from latentsurvey.inference.density import Exact, Quadratic, finite_or_lowest
from latentsurvey.inference.marginal import FEW_ABSORBED, Marginal
from latentsurvey.inference.objective import Objective
from latentsurvey.inference.run import Run, Step
from latentsurvey.kernels.arrow import Arrow
from latentsurvey.kernels.derivatives import second_order
from latentsurvey.kernels.linalg import bounded_step, covariance_root
from latentsurvey.kernels.rivals import rivals
from latentsurvey.program.likelihood import Likelihood

FIRST_BATCH = 8192
MAX_STEPS = 300
# A smaller batch than this could lead a good start to another peak.
_ROWS_PER_PARAMETER = 20
# No free coordinate moves further than this in a step. They are logits, logs and standardised values.
_RADIUS = 2.0
# Importance draws are doubled until that moves the estimates by less than this many SDs. The bias that is left is
# no more than the move, since it falls at least as fast as the draws grow.
_SETTLED = 0.4


@dataclass
class Climber:
    """One start on its way up.

    Attributes
    ----------
    unit_information : per respondent, from a sample of `sample_size`. It is kept while it predicts well.
    expansion : of the log-likelihood of the last batch, at the last point where that was evaluated.
    """

    run: Run
    values: Tensor
    sample_size: int
    likelihood: Likelihood | None = None
    unit_information: Arrow | None = None
    expansion: Quadratic | None = None
    converged: bool = False

    def _expand(self, rows: Data, regrid: bool) -> tuple[Exact, Quadratic]:
        """The batch's log-likelihood and its expansion at the current values, renewing only what is stale."""
        known = self.expansion
        if regrid or self.likelihood is None:
            likelihood = self.run.program.likelihood(self.values[None], rows, self.likelihood)
            if likelihood is not self.likelihood:
                known = None
            self.likelihood = likelihood
        exact = Exact(self.run, self.likelihood, rows)
        if self.unit_information is None:
            self.unit_information = exact.information(self.values, exact.sample(self.sample_size)) * (1 / rows.total)
        information = self.unit_information * rows.total
        self.expansion = replace(known, information=information) if known else exact.expansion(self.values, information)
        return exact, self.expansion

    def _search(self, exact: Exact, objective: Objective, marginal: Marginal, step: Tensor) -> float:
        """Move along `step` as far as gains. Returns the share of it that was taken."""
        layout, expansion, rows = objective.layout, marginal.expansion, exact.rows
        free, first = layout.free(marginal.shared.centre), len(layout)

        def height(at: Quadratic) -> Tensor:
            total = at.value + marginal.penalty(at.centre)
            return finite_or_lowest(objective.using(lambda _: total)(layout.free(at.centre[:first])))

        floor = height(expansion) - (1e-12 * rows.total if rows.dtype == torch.float64 else 2e-5 * rows.error_gain)
        unclaimed = marginal.complete(marginal.shared.centre) - expansion.centre
        length = 1.0
        while length > 1e-4:
            values = marginal.complete(layout.values(free + length * step)) - (1 - length) * unclaimed
            trial = exact.expansion(values, expansion.information)
            if height(trial) > floor:
                self.values, self.expansion = values, trial
                return length
            length /= 3
        return 0.0

    def climb(self, rows: Data, bayesian: bool, tolerance: float) -> None:
        """Step until the Newton decrement, twice the gain that is left, is below `tolerance`."""
        layout = self.run.program.layout.shared
        self.expansion, self.converged, regrid = None, False, True
        if self.run.program.layout.effects:
            # Each batch has other numbers of rows in the levels.
            self.unit_information = None
        for _ in range(MAX_STEPS):
            fresh = self.unit_information is None
            exact, expansion = self._expand(rows, regrid)
            marginal = Marginal.of(self.run, expansion)
            # A posterior only starts from this peak, so it can wait for the bend unless that would move it far.
            if not bayesian or marginal.absorbed > FEW_ABSORBED * rows.total:
                marginal = marginal.bent(exact)
            objective, free = Objective(layout, bayesian), layout.free(marginal.shared.centre)
            height, gradient, hessian = second_order(objective.using(marginal), free)
            step = bounded_step(-hessian, gradient, _RADIUS)
            decrement = float(gradient @ step) + marginal.unclaimed * min(1, len(free) / max(1, marginal.levels))
            self.converged = decrement < tolerance
            # Where the objective is flat, a step that promises nothing can still be long and wrong.
            if self.converged and step.abs().max() < 0.5:
                self.values = marginal.complete(layout.values(free + step))
            length = 1.0 if self.converged else self._search(exact, objective, marginal, step)
            if self.run.options.method != "mle":
                # The ELBO of a Gaussian with this curvature, were the objective quadratic.
                height = height + len(free) * math.log(2 * math.pi) / 2 - hessian.slogdet().logabsdet / 2
            self.run.record(Step("batches", float(height) / rows.total, length, len(rows), len(rows), self.values))
            if self.converged or (not length and fresh and self.sample_size >= len(rows)):
                return

            assert self.expansion is not None
            moved = self.values - expansion.centre
            surprise = (self.expansion.slope - expansion.slope_at(self.values)) @ moved
            mispredicted = length < 1 or abs(surprise) > 0.15 * (decrement + marginal.unclaimed)
            if mispredicted and fresh and (not length or decrement * self.sample_size < rows.total * len(free)):
                # The step was too short for the curvature to have changed, so the sample is at fault.
                self.sample_size *= 4
            if mispredicted or len(rows) <= DOUBLE_PRECISION_ROWS:
                self.unit_information = None
            regrid = bool(length * step.abs().max() > 0.05)

    def refine(self, bayesian: bool, tolerance: float) -> None:
        """Take finer and finer likelihoods, where there are any, until one has hardly moved the peak."""
        layout = self.run.program.layout.shared
        while self.converged and self.likelihood is not None and (finer := self.likelihood.finer()) is not None:
            assert self.expansion is not None
            before, information, self.likelihood = self.values, self.expansion.information, finer
            self.climb(self.run.rows, bayesian, tolerance)
            moved = self.values - before
            if moved @ information.times(moved) < _SETTLED**2 * layout.free_size:
                return

    def relabel(self) -> None:
        """Take the labels that will be reported, so that what is computed from here on can be kept."""
        aligned = self.run.program.align(self.values[None], self.values)[0]
        if not aligned.equal(self.values):
            self.values, self.unit_information, self.expansion = aligned, None, None


def _survivors(climbers: list[Climber], batch: Data) -> list[Climber]:
    if len(climbers) == 1:
        return climbers
    if not isinstance(batch, Rows) or batch is climbers[0].run.rows:
        heights = [Marginal.of(c.run, c.expansion).shared.value for c in climbers if c.expansion]
        return [climbers[int(torch.stack(heights).argmax())]]
    log_probs = torch.stack([c.likelihood.log_prob(c.values, batch) for c in climbers if c.likelihood])
    return [climbers[k] for k in rivals(log_probs, batch.counts, most=len(climbers))]


def ascend(run: Run, starts: Tensor, bayesian: bool) -> tuple[Exact, Marginal, bool]:
    """Climb from each start, dropping those that a batch shows to be beaten, and end on all rows.

    Returns their log-likelihood, its expansion at the peak, and whether the steps settled.
    """
    layout = run.program.layout
    dimension, least = layout.shared.free_size, _ROWS_PER_PARAMETER * layout.free_size
    sample_size = max(run.program.information_rows, _ROWS_PER_PARAMETER * dimension)
    climbers = [Climber(run, start, sample_size) for start in starts]
    # The first batch has to find the peak. A later one only corrects the one before, whose own noise is
    # worth a decrement of about three for each dimension.
    size, tolerance = max(run.options.batch_size or FIRST_BATCH, least), dimension / 4
    while True:
        batch = run.rows.sample(size, run.generator)
        last = batch is run.rows
        if last:
            # Maximum likelihood goes on until an estimate on the boundary can be told from a small one.
            tolerance = 0.02 * dimension if bayesian else 1e-7 if batch.dtype == torch.float64 else 1e-4
        for climber in climbers:
            climber.relabel()
            # On a batch the prior keeps a rare answer, which the batch may lack, off the boundary.
            climber.climb(batch, bayesian or not last, tolerance)
        climbers = _survivors(climbers, batch)
        if last:
            break
        size, tolerance = 4 * size, 8 * dimension if len(climbers) == 1 else dimension / 4
    best = climbers[0]
    best.refine(bayesian, tolerance)
    best.relabel()
    exact = Exact(run, best.likelihood or run.program.likelihood(best.values[None], batch), batch)
    # A posterior can go on from the expansion before the last step, which saves a pass over much data.
    known = best.expansion if bayesian and exact.cost > 5e7 else None
    return exact, settle(exact, best.values, bayesian, known, best.sample_size), best.converged


def settle(exact: Exact, values: Tensor, bayesian: bool, known: Quadratic | None = None, size: int = 0) -> Marginal:
    """The expansion at `values`, or at the `known` one's centre, with information from enough rows.

    Two independent samples show how far the standard errors are from those that all rows would give. The
    samples grow, from at least `size`, until that is about 2%.
    """
    run = exact.run
    objective = Objective(run.program.layout.shared, bayesian)
    centre = known.centre if known else values

    marginal: Marginal | None = None

    def with_information(information: Arrow) -> Marginal:
        nonlocal marginal
        if marginal is not None:
            return marginal.like(replace(marginal.expansion, information=information))
        expansion = replace(known, information=information) if known else exact.expansion(centre, information)
        marginal = Marginal.of(run, expansion).bent(exact)
        return marginal

    # The samples must be worth taking twice over, and large against the number of parameters.
    size = max(size, 2 * run.program.information_rows, _ROWS_PER_PARAMETER * objective.layout.free_size)
    while 4 * size < len(exact.rows) and (sample := exact.sample(size)) is not exact.rows:
        halves = [exact.information(centre, rows) for rows in (sample, exact.sample(size))]
        first, second = (covariance_root(objective.precision(with_information(h))).norm(dim=1).log() for h in halves)
        error = (first - second) / 2
        excess = float(max(error.square().mean().sqrt() / 0.02, error.abs().max() / 0.06))
        if excess <= 1:
            return with_information((halves[0] + halves[1]) * 0.5).curved(exact, sample)
        size = int(size * min(max(2, 1.3 * excess**2), 1e3))
    return with_information(exact.information(centre, exact.rows)).curved(exact, exact.rows)
