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

from benchmarks.sides import Result, timed

NOT_CONVERGED = 3


def _torchrun(ranks: int, folder: Path) -> tuple[list[str], dict[str, str]]:
    """The launcher's arguments and environment. Its default TCP stores listen on every interface, so use files."""
    arguments = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    arguments += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}"]
    return arguments, {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "LATENTSURVEY_INIT_METHOD": (folder / "store").as_uri(),
    }


def fit(model: dict[str, Any], path: str, ranks: int = 1, threads: int | None = None) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        config, run = Path(scratch, "config.toml"), Path(scratch, "run")
        config.write_text(tomli_w.dumps({"data": {"path": path}, "model": model}))
        launcher, environment = _torchrun(ranks, Path(scratch)) if ranks > 1 else ([], {})
        if threads:
            # Arrow sizes its pool by OMP_NUM_THREADS too.
            environment |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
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
