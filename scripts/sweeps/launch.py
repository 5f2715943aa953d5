"""Starting a cell's processes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from local_ranks import limited_to, torchrun

from sweeps.plan import Cell


def run(cell: Cell, data: Path, log_dir: Path) -> dict[str, float] | None:
    """The cell's figures, or None if its process failed, which will have said why."""
    paths = [str(Path(__file__).resolve().parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as scratch:
        launcher, meeting = torchrun(cell.ranks, Path(scratch))
        environment = os.environ | meeting | limited_to(cell.threads) | {"PYTHONPATH": os.pathsep.join(paths)}
        result = Path(scratch, "result.json")
        arguments = [cell.model_dump_json(), str(data), str(log_dir), str(result)]
        done = subprocess.run(
            [sys.executable, *launcher, "-m", "sweeps.cell", *arguments], env=environment, check=False
        )
        return None if done.returncode else json.loads(result.read_text())
