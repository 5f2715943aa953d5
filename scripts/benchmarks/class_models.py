"""Latent classes with covariates, and the bootstrap likelihood-ratio test."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import accuracy
from benchmarks.bench import Bench, SideError
from benchmarks.measures import Peer, Workload
from benchmarks.report import Row
from benchmarks.workloads import Data

COVARIATES = ["x1", "x2"]


def _add_covariates(data: Data, seed: int) -> Path:
    """A copy of a `classes` workload with two covariates that are normal within classes, and so give a logit.

    The generator does not write the classes. Drawing each from its true posterior gives the same joint distribution.
    """
    path, truth = data.path.with_name(f"{data.path.stem}-covariates.parquet"), data.truth()
    frame, random = pd.read_parquet(data.path), np.random.default_rng(seed)
    labels = range(1, data.model["classes"] + 1)
    joint = np.tile(np.log([truth[f"prevalence[{k}]"] for k in labels]), (len(frame), 1))
    for item in frame:
        codes = frame[item].fillna(0).to_numpy(int)
        table = [[truth[f"response[{item},{c},{k}]"] for k in labels] for c in range(1, codes.max() + 1)]
        joint += np.log([[1.0] * len(labels), *table])[codes]
    member = (joint + random.gumbel(size=joint.shape)).argmax(1)
    means = random.normal(0, 0.5, (len(labels), len(COVARIATES)))
    frame[COVARIATES] = random.normal(means[member])
    frame.to_parquet(path, index=False)
    return path


def with_covariates(workload: Workload, bench: Bench) -> Row:
    plain = workload(bench)
    path, warm_up = (_add_covariates(replace(plain, path=own), bench.seed) for own in (plain.path, plain.warm_up))
    data = Data(f"{plain.label}, two covariates", plain.model | {"covariates": COVARIATES}, path, warm_up)
    peer = Peer("polca, one start", "polca.fit", "polca")
    ours = bench.run("ours.fit", model=data.model, path=path, warm_up=warm_up)
    other, own = peer.run(bench, data, covariates=COVARIATES), ours["metrics"]["log_likelihood"]
    notes = [*accuracy.convergence(ours), f"reported log-likelihood {own:,.2f}"]
    if other:
        notes[-1] += f" against {other['log_likelihood']:,.2f} ({own - other['log_likelihood']:+,.2f})"
    return Row(data.label, ours["seconds"], peer.label, other["seconds"] if other else None, notes)


def bootstrap(bench: Bench, *, seconds: float) -> Row:
    path, replicates = bench.french.with_name("carcinoma.csv"), max(round(500 * bench.scale), 20)
    if not path.exists():
        raise SideError(f"There is no {path.name} beside the French survey.")
    found = bench.run("class_tests.bootstrap", path=path, replicates=replicates, seed=bench.seed)
    work = f"carcinoma, two against three classes: both fits and {replicates} replicates"
    notes = [f"likelihood ratio {found['likelihood_ratio']:.2f}, p = {found['p_value']:.3f}"]
    return Row(work, found["seconds"], "the time allowed", seconds, notes)
