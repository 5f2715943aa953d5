"""Pyro's No-U-Turn sampler on the model's Pyro program, as a cross-check."""

import pyro
import torch
from pyro import poutine
from pyro.infer.mcmc import MCMC, NUTS
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from latentsurvey.inference.climb import ascend
from latentsurvey.inference.density import finite_or_lowest
from latentsurvey.inference.run import Outcome, Run, Step
from latentsurvey.inference.variational import fit_guide, summarise
from latentsurvey.kernels.linalg import normal
from latentsurvey.program.pyro_model import PyroModel

CHAINS, DRAWS, WARMUP = 2, 1000, 200


def sample(run: Run, starts: Tensor) -> Outcome:
    """The Gaussian guide only scales the coordinates. It has no bearing on what the chains converge to."""
    fitted = fit_guide(run, ascend(run, starts, bayesian=True))
    layout, guide = fitted.layout, fitted.approximation.guide
    model = PyroModel(layout, fitted.exact.likelihood, run.program.coding, run.rows)

    def potential(point: dict[str, Tensor]) -> Tensor:
        values, log_det = layout.constrain(guide.at(point["whitened"]))
        trace = poutine.trace(poutine.condition(model, layout.to_sites(values))).get_trace()
        return -finite_or_lowest(trace.log_prob_sum() + log_det)

    def record(kernel: NUTS, point: dict[str, Tensor], stage: str, iteration: int) -> None:
        if iteration % 100 == 99:
            values = layout.values(guide.at(point["whitened"].detach()))
            run.record(Step("sampling", None, kernel.step_size, len(run.rows), 100 * len(run.rows), values))

    chains = []
    # Pyro draws from the global generator and talks to any handlers of the caller's; both are put back.
    devices = [] if guide.mean.is_cpu else [guide.mean.device]
    with torch.random.fork_rng(devices), pyro.validation_enabled(False), poutine.block(), torch.enable_grad():
        torch.manual_seed(run.options.seed)
        for _ in range(CHAINS):
            start = {"whitened": normal(guide.mean.shape, run.generator, guide.mean)}
            kernel = NUTS(potential_fn=potential, step_size=0.5, target_accept_prob=0.85, max_tree_depth=8)
            mcmc = MCMC(kernel, run.options.draws or DRAWS, WARMUP, start, hook_fn=record, disable_progbar=True)
            mcmc.run()
            chains.append(mcmc.get_samples()["whitened"])
    draws = run.program.align(layout.values(guide.at(torch.cat(chains))), layout.values(guide.mean))
    by_chain = draws.unflatten(0, (CHAINS, -1))[..., draws.std(0) > 0].cpu()
    r_hat = float(split_gelman_rubin(by_chain).max())
    outcome = summarise(run, draws)
    outcome.metrics |= {"r_hat": r_hat, "effective_draws": float(effective_sample_size(by_chain).min())}
    if not r_hat < 1.05:
        outcome.problems.append(f"the chains disagree (R-hat {r_hat:.2f}); raise `draws`")
    return outcome
