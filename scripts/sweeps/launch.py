"""Starting a cell's processes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from sweeps.plan import Cell


def run(cell: Cell, data: Path, log_dir: Path) -> dict[str, float] | None:
    """The cell's figures, or None if its process failed, which will have said why."""
    paths = [str(Path(__file__).resolve().parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(cell.threads))
    environment, launcher = os.environ | threads | {"PYTHONPATH": os.pathsep.join(paths)}, list[str]()
    with tempfile.TemporaryDirectory() as scratch:
        if cell.ranks > 1:
            # PyTorch's default stores listen on every interface, so the ranks meet through files.
            launcher = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={cell.ranks}"]
            launcher += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
            launcher += [f"--rdzv-endpoint={Path(scratch, 'rendezvous')}"]
            environment |= dict.fromkeys(
                ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo"
            )
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            environment["LATENTSURVEY_INIT_METHOD"] = Path(scratch, "store").as_uri()
        result = Path(scratch, "result.json")
        arguments = [cell.model_dump_json(), str(data), str(log_dir), str(result)]
        done = subprocess.run(
            [sys.executable, *launcher, "-m", "sweeps.cell", *arguments], env=environment, check=False
        )
        return None if done.returncode else json.loads(result.read_text())
