"""Latent classes with covariates, and the bootstrap likelihood-ratio test."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import accuracy, likelihood
from benchmarks.bench import Bench, SideError
from benchmarks.measures import Peer, Workload, our_fit
from benchmarks.report import Row
from benchmarks.workloads import Data

COVARIATES = ["x1", "x2"]
POLCA = Peer("polca, one start", "polca.fit", "polca")


def _add_covariates(data: Data, seed: int) -> Path:
    """A copy of a `classes` workload with two covariates that are normal within classes, and so give a logit.

    The generator does not write the classes. Drawing each from its true posterior gives the same joint distribution.
    """
    path, truth = data.path.with_name(f"{data.path.stem}-covariates.parquet"), data.truth()
    frame, random = pd.read_parquet(data.path), np.random.default_rng(seed)
    joint = likelihood.class_joint(frame, truth)
    member = (joint + random.gumbel(size=joint.shape)).argmax(1)
    means = random.normal(0, 0.5, (joint.shape[1], len(COVARIATES)))
    frame[COVARIATES] = random.normal(means[member])
    frame.to_parquet(path, index=False)
    return path


def with_covariates(workload: Workload, bench: Bench) -> Row:
    plain = workload(bench)
    path, warm_up = (_add_covariates(replace(plain, path=own), bench.seed) for own in (plain.path, plain.warm_up))
    data = Data(f"{plain.label}, two covariates", plain.model | {"covariates": COVARIATES}, path, warm_up)
    ours, other = our_fit(bench, data), POLCA.run(bench, data, covariates=COVARIATES)
    reported = accuracy.against(ours["metrics"]["log_likelihood"], other["log_likelihood"] if other else None)
    return POLCA.row(data.label, ours["seconds"], other, [*accuracy.convergence(ours), f"reported {reported}"])


def bootstrap(bench: Bench, *, seconds: float) -> Row:
    path, replicates = bench.french.with_name("carcinoma.csv"), max(round(500 * bench.scale), 20)
    if not path.exists():
        raise SideError(f"There is no {path.name} beside the French survey.")
    found = bench.run("class_tests.bootstrap", path=path, replicates=replicates, seed=bench.seed)
    work = f"carcinoma, two against three classes: both fits and {replicates} replicates"
    notes = [f"likelihood ratio {found['likelihood_ratio']:.2f}, p = {found['p_value']:.3f}"]
    return Row(work, found["seconds"], "the time allowed", seconds, notes)
