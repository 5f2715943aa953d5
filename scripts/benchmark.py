"""Time latentsurvey beside its peers and against itself, and print a Markdown table.

Run it on a quiet machine, after `make peers`. Without names, every comparison is run.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.bench import Bench, SideError
from benchmarks.comparisons import COMPARISONS

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
PEERS = ("jax", "polca", "hmmlearn", "mirt", "torch")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(COMPARISONS)}")
    add("--seed", type=int, default=0, help="of the simulated workloads and the peers")
    add("--scale", type=float, default=1.0, help="a factor on row counts and, below 1, on the draws of NUTS")
    add("--generator", type=Path, default=SHARED / "workloads/make_survey.py", help="the script that writes workloads")
    add("--french", type=Path, default=SHARED / "data/french_sophistication.csv", help="the French survey")
    add("--scratch", type=Path, default=Path(tempfile.gettempdir(), "latentsurvey-benchmark"), help="keeps workloads")
    for peer in PEERS:
        default = ROOT / ".peers" / peer / "bin/python"
        add(f"--{peer}-python", type=Path, default=default, help=f"by default {default.relative_to(ROOT)}")
    add("--skip-peers", action="store_true", help="leave out the other packages' fits, and textbook Pyro")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in COMPARISONS]:
        parser.error(f"there is no comparison {unknown[0]!r}. The names are {', '.join(COMPARISONS)}")
    if not options.scale > 0:
        parser.error("--scale must be positive")
    return options


def main() -> int:
    options = arguments()
    pythons = {peer: getattr(options, f"{peer}_python") for peer in PEERS}
    bench = Bench(
        options.seed, options.scale, options.generator, options.french, options.scratch, pythons, options.skip_peers
    )
    print(report.HEADER, flush=True)
    failed = False
    for name in options.names or COMPARISONS:
        comparison = COMPARISONS[name]
        try:
            line = report.line(name, comparison.measure(bench), comparison.target)
        except SideError as error:
            # The other comparisons take minutes, and are still worth having.
            print(f"{name}: {error}", file=sys.stderr)
            line, failed = report.failure(name), True
        print(line, flush=True)
    print(f"\n{report.footer(bench)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
