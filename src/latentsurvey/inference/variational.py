"""From the peak to the posterior: the Gaussian guide, and its repair where no Gaussian will do.

Budgets are in the units of `Likelihood.cost`. A thousand million take about half a second on two cores.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from latentsurvey.guides.gaussian import Approximation, Gaussian, natural_gradient
from latentsurvey.inference.climb import Climber, ascend, settled_expansion
from latentsurvey.inference.density import Exact, Quadratic, finite_or_lowest, posterior_density
from latentsurvey.inference.laplace import marginal_log_likelihood
from latentsurvey.inference.objective import Objective
from latentsurvey.inference.repair import repair
from latentsurvey.inference.run import Outcome, Run, Step
from latentsurvey.kernels.derivatives import Function, second_order
from latentsurvey.kernels.diagnostics import pareto_k
from latentsurvey.kernels.linalg import balanced_draws, covariance_root, normal
from latentsurvey.program.layout import Layout

DRAWS = 4000
# A density this cheap is always sampled, whatever the diagnostics say.
_CHEAP = 3e4
# The most that a repair may cost, and the fewest gradients with which one is worth starting.
_REPAIR_BUDGET, _REPAIR_GRADIENTS = 6e10, 15_000
# Up to this roughness a Gaussian's SDs are within a few percent, and its limits within a fifth of an SD.
_ROUGH = 0.3
# Where no free coordinate is less certain than this, terms beyond the quadratic move nothing that shows.
_PINNED = 0.02


@dataclass(frozen=True)
class Fitted:
    """The Gaussian guide, and the log-likelihoods that it was fitted to.

    Attributes
    ----------
    expansion : what stood in for `exact`, if anything did.
    misfit : the roughness of the difference between the two.
    """

    layout: Layout
    approximation: Approximation
    exact: Exact
    expansion: Quadratic | None = None
    misfit: float = 0.0


def _improve(run: Run, layout: Layout, guide: Gaussian, log_likelihood: Function, noise: Tensor) -> Approximation:
    def record(current: Gaussian, elbo: float, length: float) -> None:
        rows = len(run.rows) * len(noise) * isinstance(log_likelihood, Exact)
        run.record(Step("variational", elbo / run.rows.total, length, len(run.rows), rows, layout.values(current.mean)))

    return natural_gradient(guide, posterior_density(layout, log_likelihood), noise, record)


def _for_draws(run: Run, layout: Layout, guide: Gaussian, exact: Exact) -> Exact:
    """The log-likelihood on states that serve the guide's draws, and not only its mean."""
    draws = layout.values(guide.at(balanced_draws(16, run.generator, guide.mean)))
    return Exact(run.program.likelihood(draws, run.rows, exact.likelihood), run.rows)


def _corrected(
    run: Run, layout: Layout, guide: Gaussian, exact: Exact, expansion: Quadratic
) -> tuple[Quadratic, float]:
    """The expansion tilted to match the exact gradient on average over the guide, and its misfit.

    The expansion takes out all but the cubic part, so a few draws give that average to within 2% of an SD.
    """
    most = min(len(guide.mean) + 1, max(2, int(_REPAIR_BUDGET / 20 / exact.likelihood.cost(run.rows))))
    pairs = min(4, most)
    while True:
        free = guide.at(balanced_draws(pairs, run.generator, guide.mean)).requires_grad_()
        with torch.enable_grad():
            linked = layout.values(free)
            values = linked.detach()
            totals, slopes = exact.likelihood.total(values, run.rows)
            gaps = slopes - expansion.slope_at(values)
            (pulled,) = torch.autograd.grad((linked * gaps).sum(), free)
        misfit = float(guide.pull(pulled @ guide.root).std(0, correction=0).max())
        needed = min(most, int((misfit / 0.02) ** 2))
        if needed <= 1.5 * pairs:
            break
        pairs = needed
    # A bounded value is exponential in its free coordinate, so its draws count by their size.
    weights = values.where(layout.bounded, 1)
    tilted = replace(expansion, slope=expansion.slope + (gaps * weights).sum(0) / weights.sum(0))
    return replace(tilted, value=tilted.value + (totals - tilted(values)).mean()), misfit


def fit_guide(run: Run, peak: Climber) -> Fitted:
    assert peak.likelihood is not None and peak.expansion is not None
    exact = Exact(peak.likelihood, run.rows)
    expansion = settled_expansion(run, exact, peak.expansion, bayesian=True)
    objective = Objective.near(run.program.layout, exact, expansion, bayesian=True)
    layout = objective.layout
    free = layout.free(peak.values)
    guide = Gaussian(free, covariance_root(-second_order(objective.using(expansion), free)[2], floor=0.1))
    noise = balanced_draws(len(free) + 128, run.generator, free)
    if exact.likelihood.cost(run.rows) <= _CHEAP:
        exact = _for_draws(run, layout, guide, exact)
        approximation = _improve(run, layout, guide, exact, noise)
        return Fitted(layout, approximation, _for_draws(run, layout, approximation.guide, exact))
    if guide.sd.max() < _PINNED:
        return Fitted(layout, _improve(run, layout, guide, expansion, noise), exact, expansion)

    exact = _for_draws(run, layout, guide, exact)
    for _ in range(12):
        tilted, misfit = _corrected(run, layout, guide, exact, expansion)
        approximation = _improve(run, layout, guide, tilted, noise)
        guide = approximation.guide
        draws = layout.values(guide.at(noise))
        mean = draws.mean(0)
        # Curvature changes by about the misfit for each SD that its point moves.
        if ((mean - expansion.centre) / draws.std(0)).abs().max() * min(misfit, _ROUGH) < 0.03:
            return Fitted(layout, approximation, exact, tilted, misfit)
        expansion = settled_expansion(run, exact, Quadratic.of(exact, mean, expansion.information), bayesian=True)
    return Fitted(layout, replace(approximation, converged=False), exact, tilted, misfit)


def _pareto_k(run: Run, fitted: Fitted) -> dict[str, float]:
    guide = fitted.approximation.guide
    if fitted.exact.likelihood.cost(run.rows) > 1e6:
        return {}
    noise = normal((500, len(guide.mean)), run.generator, guide.mean)
    log_density = posterior_density(fitted.layout, fitted.exact)(guide.at(noise))
    return {"pareto_k": pareto_k(finite_or_lowest(log_density) + noise.square().sum(1) / 2)}


def _density_to_repair(run: Run, fitted: Fitted) -> tuple[Function, float] | None:
    """The log-likelihood to sample and the cost of its gradient, or None if the Gaussian stands."""
    overhead = 100 * len(fitted.layout.names) + len(fitted.layout.names) ** 2 / 4
    cost = fitted.exact.likelihood.cost(run.rows) + overhead
    rough = fitted.approximation.roughness > _ROUGH or not fitted.approximation.converged
    if fitted.expansion is None or (fitted.misfit > _ROUGH and cost * _REPAIR_GRADIENTS < _REPAIR_BUDGET):
        return fitted.exact, cost
    if rough and overhead * _REPAIR_GRADIENTS < _REPAIR_BUDGET:
        return fitted.expansion, overhead
    return None


def summarise(run: Run, draws: Tensor) -> Outcome:
    """The outcome for aligned draws."""
    draws = draws[torch.linspace(0, len(draws) - 1, min(len(draws), 2 * DRAWS), device=draws.device).round().long()]
    mean = draws.mean(0)
    exact = Exact(run.program.likelihood(mean[None], run.rows), run.rows)
    outcome = Outcome(mean, marginal_log_likelihood(run.program.layout, exact, mean), draws)
    if not exact.likelihood.accurate:
        outcome.problems.append("an item is so precise that no grid could integrate the trait")
    return outcome


def posterior(run: Run, starts: Tensor) -> Outcome:
    peak = ascend(run, starts, bayesian=True)
    fitted = fit_guide(run, peak)
    layout, guide = fitted.layout, fitted.approximation.guide
    metrics = {"elbo": fitted.approximation.elbo} | _pareto_k(run, fitted)

    def aligned_values(free: Tensor) -> Tensor:
        return run.program.align(layout.values(free), layout.values(guide.mean))

    target = _density_to_repair(run, fitted) if run.options.refine else None
    if target is None:
        outcome = summarise(run, aligned_values(guide.at(balanced_draws(DRAWS // 2, run.generator, guide.mean))))
        if not (peak.converged and fitted.approximation.converged):
            outcome.problems.append("the natural-gradient steps did not settle")
    else:
        log_likelihood, cost = target
        chains = int(min(max(6e6 / cost, 48), 512))

        def record(mean: Tensor, step: float, gradients: int) -> None:
            rows = len(run.rows) * chains * gradients * isinstance(log_likelihood, Exact)
            run.record(Step("sampling", None, step, len(run.rows), rows, mean))

        wanted, most = 3000 if cost < 1e5 else 1500, int(min(_REPAIR_BUDGET / cost / chains, 6000))
        density = posterior_density(layout, log_likelihood)
        sample = repair(density, guide, aligned_values, chains, wanted, most, run.generator, record)
        outcome = summarise(run, sample.draws)
        metrics["effective_draws"] = sample.effective
        if not sample.mixed:
            outcome.problems.append(
                "the chains that repair the guide did not mix; the posterior may have several modes"
            )
    outcome.metrics |= metrics
    return outcome
