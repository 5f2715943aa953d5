"""The setting of one benchmark run: it supplies the workloads, and runs each side in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.sides import Result

SCRIPTS = Path(__file__).resolve().parents[1]


class SideError(Exception):
    """A side or the workload generator could not be run, or failed."""


def _call(python: Path | str, *arguments: object, environment: dict[str, str] | None = None) -> None:
    try:
        done = subprocess.run(
            [python, *map(str, arguments)], env=environment, capture_output=True, text=True, check=False
        )
    except OSError as error:
        raise SideError(f"Cannot run {python}: {error.strerror}. Run `make peers`, or pass --skip-peers.") from None
    if done.returncode:
        raise SideError(f"exit status {done.returncode}\n{done.stderr[-3000:]}")


@dataclass
class Bench:
    seed: int
    scale: float
    generator: Path
    french: Path
    scratch: Path
    pythons: dict[str, Path]
    skip_peers: bool
    versions: dict[str, str] = field(default_factory=dict)
    _results: dict[tuple[str, str], Result] = field(default_factory=dict)

    def simulated(self, kind: str, rows: int, items: int, seed: int) -> Path:
        """A Parquet file from the generator, with the true parameters beside it as JSON."""
        path = self.scratch.resolve() / f"{kind}-{rows}x{items}-seed{seed}.parquet"
        # The generator writes the truth last, so a file that was cut short is made again.
        if not (path.exists() and path.with_suffix(".json").exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            _call(sys.executable, self.generator, kind, rows, path, "--seed", seed, "--items", items)
        return path

    def run(self, side: str, environment: str | None = None, **arguments: Any) -> Result:
        """Call `module.function` under `sides/`, in a peer's environment or ours. Comparisons share equal calls."""
        call = side, json.dumps(arguments, default=str, sort_keys=True)
        if call not in self._results:
            python = self.pythons[environment] if environment else sys.executable
            paths = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
            with tempfile.TemporaryDirectory() as folder:
                out = Path(folder, "result.json")
                _call(python, "-m", "benchmarks.sides", *call, out, environment=os.environ | {"PYTHONPATH": paths})
                self._results[call] = json.loads(out.read_text())
            self.versions |= self._results[call].get("versions", {})
        return self._results[call]
