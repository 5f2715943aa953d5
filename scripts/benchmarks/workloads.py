"""The data sets that are timed, each with the model that fits it."""

import json
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import pyarrow.csv
import pyarrow.parquet

from benchmarks.bench import Bench

FEWEST_ROWS, WARM_UP_ROWS = 500, 20_000


@dataclass(frozen=True)
class Data:
    """`model` is a config's table of that name, and `warm_up` is other data that it fits."""

    label: str
    model: dict[str, Any]
    path: Path
    warm_up: Path

    def truth(self) -> dict[str, float]:
        return json.loads(self.path.with_suffix(".json").read_text())


def _rated(items: str, rating: str) -> dict[str, Any]:
    continuous = {"columns": rating, "family": "continuous", "random_effects": ["interviewer"]}
    return {"kind": "item-response", "anchor": rating, "items": [{"columns": items, "family": "binary"}, continuous]}


@dataclass(frozen=True)
class Simulated:
    """A kind of survey that the generator writes, at its size before `--scale`."""

    kind: str
    rows: int
    items: int

    def __call__(self, bench: Bench) -> Data:
        rows, items = max(round(self.rows * bench.scale), FEWEST_ROWS), f"Q1..Q{self.items}"
        fifth = self.items // 5
        models = {
            "binary": {"kind": "item-response", "items": [{"columns": items, "family": "binary"}]},
            "graded": (graded := {"kind": "item-response", "items": [{"columns": items, "family": "ordinal"}]}),
            "traits": graded | {"traits": {f"T{t + 1}": f"Q{t * fifth + 1}..Q{(t + 1) * fifth}" for t in range(5)}},
            "mixed": _rated(items, "rating"),
            "classes": {"kind": "latent-class", "items": items, "classes": 5},
        }
        return Data(
            f"`{self.kind}` {rows:,} × {self.items}",
            models[self.kind],
            bench.simulated(self.kind, rows, self.items, bench.seed),
            bench.simulated(self.kind, min(rows, WARM_UP_ROWS), self.items, bench.seed + 1),
        )


def french(bench: Bench) -> Data:
    example = Path(str(files("latentsurvey.examples") / "sophistication_simulated.csv"))
    return Data("French survey", _rated("Q1..Q19", "Q20"), bench.french, example)


def as_csv(parquet: Path) -> Path:
    path = parquet.with_suffix(".csv")
    if not path.exists():
        partial = path.with_suffix(".partial")
        pyarrow.csv.write_csv(pyarrow.parquet.read_table(parquet), partial)
        partial.replace(path)
    return path
