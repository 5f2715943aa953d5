"""Every comparison, under its name on the command line."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import class_models, measures, traits
from benchmarks.bench import Bench
from benchmarks.class_models import POLCA
from benchmarks.measures import Peer, against_nuts, against_peer, against_reader, against_smaller, against_textbook
from benchmarks.panels import Panel
from benchmarks.report import Cost, Row, SpeedUp
from benchmarks.workloads import Simulated, french


class Comparison(NamedTuple):
    measure: Callable[[Bench], Row]
    target: SpeedUp | Cost


THETA = Peer("theta-irt, estimates alone", "theta_irt.fit", "jax")
HMMLEARN = Peer("hmmlearn, one start, estimates alone", "baum_welch.fit", "hmmlearn")

BINARY_100K, BINARY_1M, BINARY_10M = (Simulated("binary", rows, 40) for rows in (10**5, 10**6, 10**7))
TRAITS = Simulated("traits", 10**5, 50)

COMPARISONS = {
    "french": Comparison(partial(against_nuts, integrated=False), SpeedUp(20)),
    "french-grid": Comparison(partial(against_nuts, integrated=True), SpeedUp()),
    "binary": Comparison(partial(against_peer, BINARY_1M, THETA), SpeedUp(10)),
    "graded": Comparison(partial(traits.against_mirt, Simulated("graded", 200_000, 30)), SpeedUp(15)),
    "traits": Comparison(partial(traits.against_deepirtools, TRAITS, "marginal"), SpeedUp(12)),
    "traits-amortized": Comparison(partial(traits.against_deepirtools, TRAITS, "amortized"), SpeedUp(8)),
    "scoring": Comparison(partial(traits.scoring_cost, BINARY_1M), Cost(1)),
    "classes-100k": Comparison(partial(against_peer, Simulated("classes", 10**5, 20), POLCA), SpeedUp(15)),
    "classes-1m": Comparison(partial(against_peer, Simulated("classes", 10**6, 20), POLCA), SpeedUp(50)),
    "classes-covariates": Comparison(
        partial(class_models.with_covariates, Simulated("classes", 10**5, 20)), SpeedUp(10)
    ),
    "bootstrap": Comparison(partial(class_models.bootstrap, seconds=10), Cost(1)),
    "panel": Comparison(partial(against_peer, Panel(200_000, 8), HMMLEARN), SpeedUp(10)),
    "waves": Comparison(partial(against_smaller, Panel(200_000, 32), Panel(200_000, 8)), Cost(5)),
    "read-parquet": Comparison(partial(against_reader, BINARY_1M, "pandas.read_parquet"), Cost()),
    "read-csv": Comparison(partial(against_reader, BINARY_1M, "pyarrow.csv.read_csv", csv=True), Cost()),
    "logging-french": Comparison(partial(measures.logging_cost, french), Cost(1.1)),
    "logging-binary": Comparison(partial(measures.logging_cost, BINARY_100K), Cost(1.1)),
    "mixed": Comparison(partial(against_smaller, Simulated("mixed", 10**6, 19), BINARY_1M), Cost(4)),
    "items": Comparison(partial(against_smaller, Simulated("binary", 10**5, 400), BINARY_100K), Cost(20)),
    "amortized": Comparison(partial(against_textbook, BINARY_100K, "amortized"), SpeedUp(5)),
    "mean-field": Comparison(partial(against_textbook, BINARY_100K, "mean-field"), SpeedUp(5)),
    "streaming": Comparison(partial(measures.memory_growth, BINARY_10M, BINARY_1M), Cost(12)),
    "ranks": Comparison(partial(measures.two_ranks, BINARY_10M), SpeedUp(1.6)),
}
