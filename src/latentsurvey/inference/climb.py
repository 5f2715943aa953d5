"""Natural-gradient steps on growing mini-batches, with the likelihood evaluated at the guide's mean.

The guide's precision is the curvature of the objective, so a natural-gradient step is a Newton step and
there is no learning rate. A batch grows fourfold once the next step would be lost in its noise.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from latentsurvey.data.rows import DOUBLE_PRECISION_ROWS, Rows
from latentsurvey.inference.density import Exact, Quadratic, finite_or_lowest
from latentsurvey.inference.objective import Objective
from latentsurvey.inference.run import Run, Step
from latentsurvey.kernels.derivatives import second_order
from latentsurvey.kernels.linalg import bounded_step, covariance_root
from latentsurvey.kernels.rivals import rivals
from latentsurvey.program.likelihood import Likelihood

FIRST_BATCH = 8192
# A smaller batch than this could lead a good start to another peak.
_ROWS_PER_PARAMETER = 30
MAX_STEPS = 300
# No free coordinate moves further than this in a step. They are logits, logs and standardised values.
_RADIUS = 2.0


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
    likelihood: Likelihood | None = None
    unit_information: Tensor | None = None
    expansion: Quadratic | None = None
    sample_size: int = FIRST_BATCH
    converged: bool = False

    def _expand(self, rows: Rows, regrid: bool) -> tuple[Exact, Quadratic]:
        """The batch's log-likelihood and its expansion at the current values, renewing only what is stale."""
        program, known = self.run.program, self.expansion
        if regrid or self.likelihood is None:
            likelihood = program.likelihood(self.values[None], rows, self.likelihood)
            if self.likelihood is None or not likelihood.states.equal(self.likelihood.states):
                known = None
            self.likelihood = likelihood
        exact = Exact(self.likelihood, rows)
        if self.unit_information is None:
            sample = rows.sample(self.sample_size, self.run.generator)
            self.unit_information = exact.information(program.layout, self.values, sample) / rows.total
        information = self.unit_information * rows.total
        self.expansion = (
            replace(known, information=information) if known else Quadratic.of(exact, self.values, information)
        )
        return exact, self.expansion

    def climb(self, rows: Rows, bayesian: bool, tolerance: float) -> None:
        """Step until the Newton decrement, twice the gain that is left, is below `tolerance`."""
        self.expansion, self.converged, regrid = None, False, True
        rounding = (1e-12 * rows.total) if rows.dtype == torch.float64 else 2e-5 * rows.error_gain
        for _ in range(MAX_STEPS):
            fresh = self.unit_information is None
            exact, expansion = self._expand(rows, regrid)
            objective = Objective.near(self.run.program.layout, exact, expansion, bayesian)
            layout = objective.layout
            free = layout.free(self.values)
            height, gradient, hessian = second_order(objective.using(expansion), free)
            step = bounded_step(-hessian, gradient, _RADIUS)
            decrement, length = float(gradient @ step), 1.0
            if decrement < tolerance:
                self.converged = True
                # Where the objective is flat, a step that promises nothing can still be long and wrong.
                self.values = layout.values(free + step) if step.abs().max() < 0.5 else self.values
                self._record(rows, height, hessian, length)
                return
            while True:
                trial = Quadratic.of(exact, layout.values(free + length * step), expansion.information)
                if finite_or_lowest(objective.using(trial)(free + length * step)) > height - rounding:
                    break
                length /= 3
                if length < 1e-4:
                    return
            self.values, self.expansion = trial.centre, trial
            self._record(rows, height, hessian, length)

            surprise = (trial.slope - expansion.slope_at(trial.centre)) @ (trial.centre - expansion.centre)
            mispredicted = length < 1 or abs(surprise) > 0.15 * decrement
            if mispredicted and fresh and decrement * self.sample_size < rows.total * len(free):
                # The step was too short for the curvature to have changed, so the sample is at fault.
                self.sample_size *= 4
            if mispredicted or len(rows) <= DOUBLE_PRECISION_ROWS or objective.tilt is not None:
                self.unit_information = None
            regrid = bool(length * step.abs().max() > 0.05)

    def _record(self, rows: Rows, height: Tensor, hessian: Tensor, length: float) -> None:
        # The ELBO of a Gaussian with this curvature, were the objective quadratic.
        volume = len(hessian) * math.log(2 * math.pi) / 2 - hessian.slogdet().logabsdet / 2
        self.run.record(Step("batches", float(height + volume) / rows.total, length, len(rows), len(rows), self.values))


def ascend(run: Run, starts: Tensor, bayesian: bool) -> Climber:
    """Climb from each start, dropping those that a batch shows to be beaten, and end on all rows."""
    climbers = [Climber(run, start) for start in starts]
    dimension = run.program.layout.free_size
    # The first batch has to find the peak. A later one only corrects the one before, whose own noise is
    # worth a decrement of about three for each dimension.
    size, tolerance = (
        max(run.options.batch_size or FIRST_BATCH, _ROWS_PER_PARAMETER * dimension),
        dimension / 4,
    )
    while True:
        batch = run.rows.sample(size, run.generator)
        last = batch is run.rows
        if last:
            # Maximum likelihood goes on until an estimate on the boundary can be told from a small one.
            tolerance = 0.1 if bayesian else 1e-7 if batch.dtype == torch.float64 else 1e-4
        for climber in climbers:
            # On a batch the prior keeps a rare answer, which the batch may lack, off the boundary.
            climber.climb(batch, bayesian or not last, tolerance)
        if len(climbers) > 1:
            log_probs = torch.stack([c.likelihood.log_prob(c.values, batch) for c in climbers if c.likelihood])
            climbers = [climbers[k] for k in rivals(log_probs, batch.counts, most=len(climbers), doubt=2.5)]
        if last:
            return climbers[0]
        size, tolerance = 4 * size, 8 * dimension if len(climbers) == 1 else dimension / 4


def settled_expansion(run: Run, exact: Exact, expansion: Quadratic, bayesian: bool) -> Quadratic:
    """The expansion with information from enough rows that standard errors are within about 2% of those from all."""
    layout, size = run.program.layout, 4 * FIRST_BATCH
    while (sample := run.rows.sample(size, run.generator)) is not run.rows:
        halves = [exact.information(layout, expansion.centre, sample[side::2]) for side in (0, 1)]
        pooled = replace(expansion, information=(halves[0] + halves[1]) / 2)
        objective = Objective.near(layout, exact, pooled, bayesian)
        free = objective.layout.free(expansion.centre)
        hessians = [second_order(objective.using(replace(expansion, information=half)), free)[2] for half in halves]
        first, second = (covariance_root(-hessian).norm(dim=1).log() for hessian in hessians)
        error = (first - second) / 2
        excess = float(max(error.square().mean().sqrt() / 0.02, error.abs().max() / 0.06))
        if excess <= 1:
            return pooled
        size = int(size * min(max(2, 1.3 * excess**2), 1e3))
    return replace(expansion, information=exact.information(layout, expansion.centre))
