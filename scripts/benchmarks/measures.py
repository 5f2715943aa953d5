"""The kinds of comparison. Each runs its two sides and returns a row of the table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks import accuracy
from benchmarks.bench import Bench
from benchmarks.report import Row
from benchmarks.sides import Result
from benchmarks.workloads import Data, as_csv, french

Workload = Callable[[Bench], Data]


@dataclass(frozen=True)
class Peer:
    """`side` takes a `path` and a `seed`, and runs in the peers' `environment` of that name, or in ours."""

    label: str
    side: str
    environment: str | None = None

    def run(self, bench: Bench, data: Data, **settings: Any) -> Result | None:
        if bench.skip_peers:
            return None
        return bench.run(self.side, self.environment, path=data.path, seed=bench.seed, **settings)

    def row(self, work: str, seconds: float, own: Result | None, notes: list[str]) -> Row:
        """Our `seconds` beside this peer's `own` result, if it was run."""
        return Row(work, seconds, self.label, own["seconds"] if own else None, notes)


def our_fit(bench: Bench, data: Data, **settings: Any) -> Result:
    return bench.run("ours.fit", model=data.model, path=data.path, warm_up=data.warm_up, **settings)


def _command(bench: Bench, data: Data, **settings: Any) -> Result:
    return bench.run("command_line.fit", model=data.model, path=data.path, **settings)


def against_peer(workload: Workload, peer: Peer, bench: Bench) -> Row:
    data = workload(bench)
    ours, other = our_fit(bench, data), peer.run(bench, data)
    notes = [*accuracy.convergence(ours), accuracy.log_likelihoods(data, ours, other)]
    return peer.row(data.label, ours["seconds"], other, notes)


def against_nuts(bench: Bench, *, integrated: bool) -> Row:
    data, draws = french(bench), max(round(1000 * min(bench.scale, 1)), 50)
    label = f"NumPyro NUTS, 2 chains of {draws:,} + {draws:,}, traits {'on a grid' if integrated else 'sampled'}"
    peer = Peer(label, "numpyro_nuts.fit", "jax")
    ours, other = our_fit(bench, data), peer.run(bench, data, draws=draws, integrated=integrated)
    notes = [*accuracy.convergence(ours), f"{accuracy.log_likelihoods(data, ours, other)} given the effects"]
    if other:
        notes += [accuracy.worst_gap(ours, other), f"NUTS has at least {other['effective_draws']:,.0f} effective draws"]
    return peer.row(data.label, ours["seconds"], other, notes)


def against_textbook(workload: Workload, guide: str, bench: Bench) -> Row:
    data, peer = workload(bench), Peer("textbook Pyro, to its final ELBO", "textbook_pyro.fit")
    ours, other = our_fit(bench, data, guide=guide, refine=False), peer.run(bench, data)
    elbo, seconds = ours["metrics"]["elbo"], ours["seconds"]
    notes = [*accuracy.convergence(ours), f"ELBO {elbo:,.0f}"]
    if other:
        verdict = "no lower" if elbo >= other["elbo"] else "**lower**"
        notes[-1] += f" against {other['elbo']:,.0f} ± {other['elbo_error']:,.0f}: {verdict}"
        notes.append(f"to their own stops, ours ran {seconds:.1f} s and Pyro {other['seconds_to_stop']:.1f} s")
        seconds = next((at for at, reached in ours["elbos"] if reached >= other["elbo"]), seconds)
    work = f"{data.label}, `{guide}` unrefined, to Pyro's final ELBO"
    return peer.row(work, seconds, other, notes)


def against_reader(workload: Workload, reader: str, bench: Bench, *, csv: bool = False) -> Row:
    data = workload(bench)
    path, warm_up = (as_csv(file) if csv else file for file in (data.path, data.warm_up))
    ours, other = (bench.run("reading.read", reader=name, path=path, warm_up=warm_up) for name in ("ours", reader))
    work = f"{data.label}, read and coded from {'CSV' if csv else 'Parquet'}"
    return Row(work, ours["seconds"], f"`{reader}`", other["seconds"], [])


def logging_cost(workload: Workload, bench: Bench) -> Row:
    data = workload(bench)
    found = bench.run("ours.logging", model=data.model, path=data.path, warm_up=data.warm_up)
    notes = [f"logging adds {found['seconds'] / found['without'] - 1:.1%}"]
    return Row(f"{data.label}, with `log_dir`", found["seconds"], "ours without", found["without"], notes)


def against_smaller(workload: Workload, smaller: Workload, bench: Bench) -> Row:
    data, base = workload(bench), smaller(bench)
    ours, other = our_fit(bench, data), our_fit(bench, base)
    notes = [*accuracy.convergence(ours, other), accuracy.recovery(data, ours)]
    return Row(data.label, ours["seconds"], f"ours on {base.label}", other["seconds"], notes)


def memory_growth(workload: Workload, smaller: Workload, bench: Bench) -> Row:
    data, base = workload(bench), smaller(bench)
    ours, other = _command(bench, data), _command(bench, base)
    peak, base_peak = ours["peak_bytes"] / 1e9, other["peak_bytes"] / 1e9
    notes = accuracy.convergence(ours, other)
    notes.append(f"peak memory {peak:.2f} GB against {base_peak:.2f} GB ({peak / base_peak:.2f}×)")
    work = f"{data.label}, command line from Parquet"
    return Row(work, ours["seconds"], f"ours on {base.label}", other["seconds"], notes)


def two_ranks(workload: Workload, bench: Bench) -> Row:
    data = workload(bench)
    two, one = (_command(bench, data, ranks=ranks, threads=1) for ranks in (2, 1))
    notes = [*accuracy.convergence(two, one), accuracy.worst_gap(two, one)]
    own = [side["metrics"]["seconds"] for side in (two, one)]
    notes.append(f"without start-up, {own[0]:.1f} s against {own[1]:.1f} s ({own[1] / own[0]:.2f}×)")
    return Row(f"{data.label}, two ranks of one thread", two["seconds"], "one of one thread", one["seconds"], notes)
