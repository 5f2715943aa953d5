"""A progress bar that appears on a terminal once a fit has run for a second."""

import sys
import time
from typing import TYPE_CHECKING

from latentsurvey.inference.run import Step

if TYPE_CHECKING:
    from rich.progress import Progress

_STAGES = {
    "training": "Training the guide",
    "batches": "Climbing",
    "variational": "Fitting the guide",
    "sampling": "Sampling",
}


class ProgressBar:
    """An observer of steps. A fit stops by itself, so the bar pulses and does not fill."""

    def __init__(self) -> None:
        self._due = time.perf_counter() + 1
        self._bar: Progress | None = None
        self._steps = 0

    def __call__(self, step: Step) -> None:
        self._steps += 1
        if self._bar is None and step.time > self._due and sys.stderr is not None and sys.stderr.isatty():
            from rich import console, progress  # most fits end before they need it

            columns = (
                progress.TextColumn("{task.description}"),
                progress.BarColumn(),
                progress.TimeElapsedColumn(),
            )
            self._bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
            self._bar.add_task("", total=None)
            self._bar.start()
        if self._bar is not None:
            elbo = "" if step.elbo is None else f", ELBO {step.elbo:.4f} per respondent"
            text = f"{_STAGES[step.stage]}: step {self._steps}, {step.batch_size:,} rows{elbo}"
            self._bar.update(self._bar.task_ids[0], description=text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
