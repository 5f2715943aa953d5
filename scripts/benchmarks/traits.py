"""Comparisons for graded items, for several traits, and for scoring."""

from dataclasses import replace

import numpy as np

from benchmarks import accuracy, likelihood
from benchmarks.bench import Bench
from benchmarks.measures import Peer, Workload, our_fit
from benchmarks.report import Row
from benchmarks.sides import Result
from benchmarks.workloads import Data

MIRT = Peer("mirt from PyPI", "mirt_em.fit", "mirt")
DEEPIRTOOLS = Peer("deepirtools, estimates alone", "deepirtools_iwave.fit", "torch")


def slope_error(data: Data, result: Result) -> float:
    slopes = {name: value for name, value in data.truth().items() if name.startswith("discrimination[")}
    return float(np.sqrt(np.mean([(result["estimates"][name] - value) ** 2 for name, value in slopes.items()])))


def against_mirt(workload: Workload, bench: Bench) -> Row:
    data = workload(bench)
    ours, other = our_fit(bench, data), MIRT.run(bench, data, warm_up=data.warm_up)
    judged = accuracy.log_likelihoods(data, ours, other, likelihood.graded)
    notes = [*accuracy.convergence(ours), accuracy.recovery(data, ours), judged]
    return MIRT.row(data.label, ours["seconds"], other, notes)


def against_deepirtools(workload: Workload, guide: str, bench: Bench) -> Row:
    data = workload(bench)
    ours, other = our_fit(bench, data, guide=guide), DEEPIRTOOLS.run(bench, data, traits=len(data.model["traits"]))
    error = slope_error(data, ours)
    notes = [*accuracy.convergence(ours), accuracy.recovery(data, ours), f"slope RMSE {error:.4f}"]
    if other:
        theirs = slope_error(data, other)
        notes[-1] += f" against {theirs:.4f}: {'half or less' if error <= theirs / 2 else '**more than half**'}"
    return DEEPIRTOOLS.row(f"{data.label}, `{guide}`", ours["seconds"], other, notes)


def scoring_cost(workload: Workload, bench: Bench) -> Row:
    data, new = workload(bench), workload(replace(bench, seed=bench.seed + 2))
    found = bench.run("scoring.score", model=data.model, path=data.path, new=new.path, warm_up=data.warm_up)
    fitting = our_fit(bench, new)
    notes = accuracy.convergence(fitting)
    return Row(f"{data.label}, scoring new respondents", found["seconds"], "fitting them", fitting["seconds"], notes)
