"""A run: a config fitted into a folder of its own."""

import itertools
import json
import time
import warnings
from dataclasses import replace
from pathlib import Path

from latentsurvey.config import Config
from latentsurvey.errors import ConvergenceWarning, InputError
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


def run(config: Config, folder: Path) -> Fit:
    """Fit `config`, and write the summary, metrics, resolved config, fit and TensorBoard events into `folder`."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and a run is never overwritten. Choose another --out.")
    try:
        if config.path is None:
            raise InputError("No data: set data.path in the config, or pass --data.")
        # The printed result and the exit status say it.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = config.model.fit(config.path, log_dir=folder, **dict(config.data), **dict(config.fit))
    finally:
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    fit.save(folder)
    write_table(fit.summary().reset_index(), folder / "summary.csv")
    texts = {
        "metrics.json": json.dumps(fit.metrics, indent=2) + "\n",
        "config.toml": replace(config, model=fit.model).to_toml(),
    }
    for name, text in texts.items():
        with replacing(folder / name) as temporary:
            temporary.write_text(text, encoding="utf-8")
    return fit
