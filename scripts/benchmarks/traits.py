"""Comparisons for graded items, for several traits, and for scoring."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import accuracy
from benchmarks.bench import Bench
from benchmarks.likelihood import NODES, Estimates, _chunks, _numbers, _total
from benchmarks.measures import Peer, Workload, _ours
from benchmarks.report import Row
from benchmarks.sides import Result
from benchmarks.workloads import Data

MIRT = Peer("mirt from PyPI", "mirt_em.fit", "mirt")
DEEPIRTOOLS = Peer("deepirtools, estimates alone", "deepirtools_iwave.fit", "torch")


def graded_log_likelihood(path: Path, estimates: Estimates) -> float:
    """Five-category items coded from 1, on one normal trait."""
    total, prior = 0.0, -(NODES**2) / 2 - np.logaddexp.reduce(-(NODES**2) / 2)
    for rows in _chunks(path):
        joint = np.tile(prior, (len(rows), 1))
        for item in rows:
            cuts = np.array([-np.inf, *(estimates[f"threshold[{item},{c}]"] for c in range(2, 6)), np.inf])
            below = np.exp(-np.logaddexp(0, estimates[f"discrimination[{item}]"] * NODES - cuts[:, None]))
            # Code 0, no answer, has probability one.
            table = np.log([np.ones_like(NODES), *np.diff(below, axis=0)])
            joint += table[np.nan_to_num(_numbers(rows[item])).astype(int)]
        total += _total(joint)
    return total


def slope_error(data: Data, result: Result) -> float:
    slopes = {name: value for name, value in data.truth().items() if name.startswith("discrimination[")}
    return float(np.sqrt(np.mean([(result["estimates"][name] - value) ** 2 for name, value in slopes.items()])))


def against_mirt(workload: Workload, bench: Bench) -> Row:
    data = workload(bench)
    ours, other = _ours(bench, data), MIRT.run(bench, data, warm_up=data.warm_up)
    own = graded_log_likelihood(data.path, ours["estimates"])
    notes = [*accuracy.convergence(ours), accuracy.recovery(data, ours), f"log-likelihood {own:,.2f}"]
    if other:
        theirs = graded_log_likelihood(data.path, other["estimates"])
        notes[-1] += f" against {theirs:,.2f} ({own - theirs:+,.2f})"
    return Row(data.label, ours["seconds"], MIRT.label, other["seconds"] if other else None, notes)


def against_deepirtools(workload: Workload, guide: str, bench: Bench) -> Row:
    data = workload(bench)
    ours, other = _ours(bench, data, guide=guide), DEEPIRTOOLS.run(bench, data, traits=len(data.model["traits"]))
    error = slope_error(data, ours)
    notes = [*accuracy.convergence(ours), accuracy.recovery(data, ours), f"slope RMSE {error:.4f}"]
    if other:
        theirs = slope_error(data, other)
        notes[-1] += f" against {theirs:.4f}: {'half or less' if error <= theirs / 2 else '**more than half**'}"
    return Row(
        f"{data.label}, `{guide}`", ours["seconds"], DEEPIRTOOLS.label, other["seconds"] if other else None, notes
    )


def scoring_cost(workload: Workload, bench: Bench) -> Row:
    data, new = workload(bench), workload(replace(bench, seed=bench.seed + 2))
    found = bench.run("scoring.score", model=data.model, path=data.path, new=new.path, warm_up=data.warm_up)
    fitting = _ours(bench, new)
    notes = accuracy.convergence(fitting)
    return Row(f"{data.label}, scoring new respondents", found["seconds"], "fitting them", fitting["seconds"], notes)
