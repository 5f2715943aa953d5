"""A run: a config fitted into a folder of its own."""

import itertools
import json
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from latentsurvey.config import Config
from latentsurvey.data.ranks import ALONE, Ranks
from latentsurvey.errors import ConvergenceWarning, InputError
from latentsurvey.models.base import Model
from latentsurvey.reporting.files import replacing, write_table
from latentsurvey.results.fit import Fit


def new_folder(name: str) -> Path:
    """A path under runs/ that no other run has."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"Cannot create {folder}: {error.strerror}. Choose a folder with --out.") from None
        return folder
    raise AssertionError


def _require_usable(folder: Path, resume: bool) -> None:
    if (folder / "metrics.json").exists():
        raise InputError(f"{folder} already exists, and a finished run is never overwritten. Choose another --out.")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    unfinished = folder.is_dir() and any(folder.glob("events.out.tfevents*"))
    if not (unfinished and resume):
        hint = " To go on with the fit that it holds, add --resume." if unfinished else ""
        raise InputError(f"{folder} already exists, and is never overwritten. Choose another --out.{hint}")


def _write(fit: Fit, config: Config, folder: Path) -> None:
    config = replace(config, model=cast(Model[Any], fit.model))
    fit.save(folder)
    write_table([fit.summary().reset_index()], folder / "summary.csv")
    # The metrics come last, since they mark a run as finished.
    texts = {"config.toml": config.to_toml(), "metrics.json": json.dumps(fit.metrics, indent=2) + "\n"}
    for name, text in texts.items():
        with replacing(folder / name) as temporary:
            temporary.write_text(text, encoding="utf-8")


def run(config: Config, folder: Path, resume: bool = False, ranks: Ranks = ALONE) -> Fit:
    """Fit `config`. Rank 0 writes the summary, metrics, resolved config, fit and TensorBoard events into `folder`."""
    if ranks.rank == 0:
        _require_usable(folder, resume)
    write = partial(_write, config=config, folder=folder)
    try:
        # The printed result and the exit status say it.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return config.fitted(log_dir=folder, resume=resume, distributed=ranks.size > 1, on_result=write)
    finally:
        if ranks.rank == 0 and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
