"""Simulated panels of three states and three indicators, and their log-likelihood by a recursion of its own."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.bench import Bench
from benchmarks.likelihood import Estimates
from benchmarks.workloads import FEWEST_ROWS, WARM_UP_ROWS, Data

ITEMS, STATES = "ABC", (1, 2, 3)
INITIAL = np.array([0.5, 0.3, 0.2])
MOVES = np.array([[0.85, 0.1, 0.05], [0.15, 0.75, 0.1], [0.1, 0.15, 0.75]])
RESPONSES = [right * np.eye(3) + (1 - right) / 2 * (1 - np.eye(3)) for right in (0.85, 0.75, 0.65)]


def _truth() -> dict[str, float]:
    truth = {f"prevalence[{k + 1}]": p for (k,), p in np.ndenumerate(INITIAL)}
    truth |= {f"transition[{a + 1},{b + 1}]": p for (a, b), p in np.ndenumerate(MOVES)}
    for item, table in zip(ITEMS, RESPONSES, strict=True):
        truth |= {f"response[{item},{c + 1},{k + 1}]": p for (k, c), p in np.ndenumerate(table)}
    return truth


def _simulated(bench: Bench, rows: int, waves: int, seed: int) -> Path:
    path = bench.scratch.resolve() / f"panel-{rows}x{waves}-seed{seed}.parquet"
    random, state, columns = np.random.default_rng(seed), None, {}

    def draw(chances: np.ndarray) -> np.ndarray:
        return (chances.cumsum(-1)[..., :-1] < random.random((rows, 1))).sum(1)

    for wave in range(1, waves + 1):
        state = draw(INITIAL if state is None else MOVES[state])
        columns |= {f"{item}{wave}": 1 + draw(table[state]) for item, table in zip(ITEMS, RESPONSES, strict=True)}
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns, dtype="int8").to_parquet(path)
    pd.Series(_truth()).to_json(path.with_suffix(".json"))
    return path


@dataclass(frozen=True)
class Panel:
    """A panel at its size before `--scale`."""

    rows: int
    waves: int

    def __call__(self, bench: Bench) -> Data:
        rows = max(round(self.rows * bench.scale), FEWEST_ROWS)
        items = [{"name": item, "waves": [f"{item}{t + 1}" for t in range(self.waves)]} for item in ITEMS]
        return Data(
            f"`panel` {rows:,} × {self.waves} waves × {len(ITEMS)}",
            {"kind": "latent-markov", "items": items, "classes": list(STATES)},
            _simulated(bench, rows, self.waves, bench.seed),
            _simulated(bench, min(rows, WARM_UP_ROWS), self.waves, bench.seed + 1),
        )


def log_likelihood(path: Path, estimates: Estimates) -> float:
    frame, total = pd.read_parquet(path), 0.0
    moves = np.array([[estimates[f"transition[{a},{b}]"] for b in STATES] for a in STATES])
    weights = np.array([estimates[f"prevalence[{k}]"] for k in STATES])
    for wave in range(1, frame.shape[1] // len(ITEMS) + 1):
        for item in ITEMS:
            table = np.array([[estimates[f"response[{item},{c},{k}]"] for k in STATES] for c in STATES])
            weights = weights * table[frame[f"{item}{wave}"] - 1]
        sums = weights.sum(1, keepdims=True)
        total, weights = total + np.log(sums).sum(), weights / sums @ moves
    return float(total)
