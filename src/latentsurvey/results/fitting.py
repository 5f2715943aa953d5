"""One fit from start to finish: inference, with its observers, and then the result."""

import os
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from latentsurvey.analysis import metrics, summary
from latentsurvey.data.coding import Coded
from latentsurvey.data.options import DataOptions
from latentsurvey.data.rows import Rows
from latentsurvey.errors import ConvergenceWarning, InputError
from latentsurvey.inference.methods import infer
from latentsurvey.inference.options import FitOptions
from latentsurvey.inference.run import Run, Step
from latentsurvey.program.program import Program
from latentsurvey.reporting.progress import ProgressBar
from latentsurvey.reporting.tensorboard import TensorBoard
from latentsurvey.results.fit import Fit
from latentsurvey.settings import Settings


@dataclass(frozen=True)
class Problem:
    """A resolved specification with its data: `coded` as it came, and `rows` collapsed and on the device."""

    model: Settings
    data_options: DataOptions
    coded: Coded
    program: Program
    rows: Rows


def _hold_out(
    problem: Problem, share: float | None, generator: torch.Generator
) -> tuple[Rows, Callable[[Tensor], float] | None]:
    """The rows to fit, and the log-likelihood per respondent of the others as a function of the values."""
    if share is None:
        return problem.rows, None
    device = problem.rows.counts.device
    kept, aside = (rows.to(device) for rows in problem.rows.to(torch.device("cpu")).split(share, generator))
    if not len(kept) or not len(aside):
        raise InputError(f"holdout = {share} leaves {kept.total:g} respondents to fit and {aside.total:g} to test on.")

    def held_out(values: Tensor) -> float:
        likelihood = problem.program.scoring_likelihood(values[None], aside)
        return float(likelihood.total(values[None], aside, gradient=False)[0]) / aside.total

    return kept, held_out


def _history(steps: list[Step], started: float) -> pd.DataFrame:
    records = [
        (s.stage, np.nan if s.elbo is None else s.elbo, s.step_size, s.batch_size, s.time - started) for s in steps
    ]
    return pd.DataFrame(records, columns=["stage", "elbo", "step_size", "batch_size", "seconds"])


def fit(prepare: Callable[[], Problem], options: FitOptions, log_dir: str | os.PathLike[str] | None) -> Fit:
    started = time.perf_counter()
    problem = prepare()
    program, generator = problem.program, torch.Generator().manual_seed(options.seed)
    rows, held_out = _hold_out(problem, options.holdout, generator)
    steps: list[Step] = []
    with ExitStack() as stack:
        observers: list[Callable[[Step], None]] = [steps.append, stack.enter_context(closing(ProgressBar()))]
        if log_dir is not None:
            settings = dict(options) | {
                "model": type(problem.model).__name__,
                "items": len(program.coding.items),
            }
            board = stack.enter_context(closing(TensorBoard(Path(log_dir).expanduser(), program, settings, held_out)))
            observers.append(board)
        run = Run(program, rows, options, generator, observers)
        outcome = infer(run)
        table, figures = summary.summary_table(program, outcome), metrics.metrics(run, outcome)
        if held_out:
            figures["holdout_log_likelihood"] = held_out(outcome.values)
        figures["seconds"] = time.perf_counter() - started
        if log_dir is not None:
            board.log_result(figures)
    for reason in outcome.problems:
        warnings.warn(f"The fit has not converged: {reason}.", ConvergenceWarning, stacklevel=3)
    notes, history = metrics.notes(run, outcome), _history(steps, started)
    return Fit(
        problem.model,
        options,
        problem.data_options,
        figures,
        notes,
        history,
        program,
        outcome,
        table,
        problem.coded,
    )
