"""How good a side's answers are, in words for the table."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import likelihood, panels
from benchmarks.sides import Result
from benchmarks.workloads import Data

Evaluator = Callable[[Path, likelihood.Estimates], float]

_EVALUATORS: dict[str, Evaluator] = {
    "item-response": likelihood.trait,
    "latent-class": likelihood.classes,
    "latent-markov": panels.log_likelihood,
}


def convergence(*results: Result) -> list[str]:
    return [] if all(result["metrics"]["converged"] for result in results) else ["**not converged**"]


def against(own: float, other: float | None) -> str:
    return f"log-likelihood {own:,.2f}" + ("" if other is None else f" against {other:,.2f} ({own - other:+,.2f})")


def log_likelihoods(data: Data, ours: Result, peer: Result | None, evaluate: Evaluator | None = None) -> str:
    """Both sides' estimates, judged by one function. By default it is that of the model's kind."""
    evaluate = evaluate or _EVALUATORS[data.model["kind"]]
    return against(evaluate(data.path, ours["estimates"]), evaluate(data.path, peer["estimates"]) if peer else None)


def worst_gap(ours: Result, other: Result) -> str:
    gaps = {
        name: abs(ours["estimates"][name] - value) / other["sds"][name] for name, value in other["estimates"].items()
    }
    worst = max(gaps, key=gaps.__getitem__)
    return f"worst gap {gaps[worst]:.3f} SD, in `{worst}`"


def recovery(data: Data, ours: Result) -> str:
    """Errors against the truth in reported SDs, and the coverage of the 95% intervals."""
    truth = data.truth()
    # An interviewer who drew no respondent has no estimate.
    names = [name for name in truth if name in ours["estimates"] or not name.startswith("effect[")]
    errors = np.array([(ours["estimates"][name] - truth[name]) / ours["sds"][name] for name in names])
    covered = np.mean([ours["lower"][name] <= truth[name] <= ours["upper"][name] for name in names])
    text = f"RMS error {np.sqrt(np.mean(errors**2)):.2f} SD"
    # Thousands of effects would hide what happens to the few other parameters.
    if (effects := np.char.startswith(names, "effect[")).any():
        text += f" ({np.sqrt(np.mean(errors[~effects] ** 2)):.2f} without the {effects.sum():,} effects)"
    return f"{text}, {covered:.1%} of {len(names):,} intervals cover"
