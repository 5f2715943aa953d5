"""`latentsurvey fit` as a whole command, with its imports and its reading on the clock.

Linux starts a child's peak memory at its parent's, so this module must import nothing large.
"""

import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tomli_w
from local_ranks import limited_to, torchrun

from benchmarks.sides import Result, timed

NOT_CONVERGED = 3


def fit(model: dict[str, Any], path: str, ranks: int = 1, threads: int | None = None) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        config, run = Path(scratch, "config.toml"), Path(scratch, "run")
        config.write_text(tomli_w.dumps({"data": {"path": path}, "model": model}))
        launcher, environment = torchrun(ranks, Path(scratch))
        if threads:
            environment |= limited_to(threads)
        command = [sys.executable, *launcher, "-m", "latentsurvey", "fit", str(config), "--out", str(run)]
        seconds, done = timed(lambda: subprocess.run(command, env=os.environ | environment, check=False))
        if done.returncode != NOT_CONVERGED:
            done.check_returncode()
        rows = [row for row in csv.DictReader((run / "summary.csv").read_text().splitlines()) if row["sd"]]
        metrics = json.loads((run / "metrics.json").read_text())
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": seconds,
        "peak_bytes": peak,
        "metrics": metrics,
        "estimates": {row["parameter"]: float(row["estimate"]) for row in rows},
        "sds": {row["parameter"]: float(row["sd"]) for row in rows},
    }
