"""What every algorithm is given, what it reports while it works, and what it returns."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.inference.options import FitOptions
from latentsurvey.program.program import Program


@dataclass(frozen=True)
class Step:
    """One step of a fit.

    Attributes
    ----------
    stage : "training", "batches", "variational" or "sampling".
    elbo : per respondent. A sampler has none.
    step_size : the share of a full Newton or natural-gradient step, Adam's rate, or the leapfrog step.
    rows : rows evaluated since the last step, counted once for each draw of the parameters.
    values : the current estimate.
    """

    stage: str
    elbo: float | None
    step_size: float
    batch_size: int
    rows: int
    values: Tensor
    time: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True)
class Run:
    program: Program
    rows: Rows
    options: FitOptions
    generator: torch.Generator
    observers: Sequence[Callable[[Step], None]] = ()

    def record(self, step: Step) -> None:
        for observer in self.observers:
            observer(step)


@dataclass
class Outcome:
    """What an algorithm found.

    Attributes
    ----------
    values : the posterior mean or the maximum-likelihood estimate.
    log_likelihood : at `values`, with any random effects integrated out.
    draws : (draws, values) from the posterior. Maximum likelihood has `intervals` instead.
    intervals : (3, quantities): standard error, lower and upper limit. A boundary has no standard error.
    problems : why the fit has not converged.
    encoder : the weights of the amortized guide, where it is the reported one.
    """

    values: Tensor
    log_likelihood: float
    draws: Tensor | None = None
    intervals: Tensor | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    encoder: dict[str, Tensor] = field(default_factory=dict)
