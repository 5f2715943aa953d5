"""The Markdown table, and the hardware and versions beneath it."""

import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.bench import Bench

HEADER = (
    "| Name | Work | Seconds | Against | Seconds | Ratio | Target | Accuracy and notes |\n"
    "|---|---|--:|---|--:|---|---|---|"
)


@dataclass(frozen=True)
class Row:
    work: str
    seconds: float
    against: str
    other_seconds: float | None
    notes: list[str]


@dataclass(frozen=True)
class SpeedUp:
    """The ratio is the other side's time over ours."""

    least: float | None = None

    def cells(self, ours: float, other: float) -> tuple[str, str]:
        ratio = other / ours
        target = f"at least {self.least:g}×: {_verdict(ratio >= self.least)}" if self.least else ""
        return f"{ratio:.2f}× as fast", target


@dataclass(frozen=True)
class Cost:
    """The ratio is our time over the other side's."""

    most: float | None = None

    def cells(self, ours: float, other: float) -> tuple[str, str]:
        ratio = ours / other
        target = f"at most {self.most:g}×: {_verdict(ratio <= self.most)}" if self.most else ""
        return f"{ratio:.2f}× the time", target


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _cells(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def line(name: str, row: Row, target: SpeedUp | Cost) -> str:
    other = row.other_seconds
    compared = ("skipped", "", "") if other is None else (f"{other:.3f}", *target.cells(row.seconds, other))
    return _cells(name, row.work, f"{row.seconds:.3f}", row.against, *compared, "; ".join(row.notes))


def failure(name: str) -> str:
    return _cells(name, "**failed**", *[""] * 6)


def _hardware() -> str:
    description = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)$", description.read_text(), re.M) if description.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return f"{model[1] if model else platform.machine()}, {cores} cores, {memory:.0f} GiB, {platform.system()}"


def footer(bench: Bench) -> str:
    versions = {"Python": platform.python_version(), "latentsurvey": version("latentsurvey")} | bench.versions
    listed = ", ".join(f"{package} {number}" for package, number in versions.items())
    return f"Seed {bench.seed}, scale {bench.scale:g}. Targets judge the time alone.\n{_hardware()}.\n{listed}."
