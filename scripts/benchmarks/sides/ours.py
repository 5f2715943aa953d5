"""latentsurvey, from a DataFrame to the summary with its intervals."""

import statistics
import tempfile
from functools import partial
from typing import Any

import pandas as pd

from benchmarks.sides import Result, timed, versions
from latentsurvey import Fit
from latentsurvey.models.registry import model_from


def _read(path: str) -> pd.DataFrame:
    return pd.read_csv(path) if path.endswith(".csv") else pd.read_parquet(path)


def _fit(model: dict[str, Any], frame: pd.DataFrame, **settings: Any) -> tuple[Fit, pd.DataFrame]:
    fitted = model_from(model).fit(frame, **settings)
    return fitted, fitted.summary()


def fit(model: dict[str, Any], path: str, warm_up: str, **settings: Any) -> Result:
    _fit(model, _read(warm_up), **settings)
    seconds, (fitted, summary) = timed(partial(_fit, model, _read(path), **settings), repeats=3)
    columns = {"estimates": "estimate", "sds": "sd", "lower": "lower", "upper": "upper"}
    found = {key: summary[column].to_dict() for key, column in columns.items()}
    found["elbos"] = [
        [at, elbo * fitted.metrics["n"]]
        for at, elbo in fitted.history[["seconds", "elbo"]].dropna().to_numpy().tolist()
    ]
    return found | {"seconds": seconds, "metrics": fitted.metrics, "versions": versions("torch", "pyro-ppl", "pandas")}


def logging(model: dict[str, Any], path: str, warm_up: str) -> Result:
    """The seconds of a fit with `log_dir`, and `without`."""
    work = partial(_fit, model, _read(path))
    with tempfile.TemporaryDirectory() as folder:
        _fit(model, _read(warm_up), log_dir=f"{folder}/warm-up")
        # The difference is no larger than the machine's drift, so the two take turns in one process.
        pairs = [(timed(partial(work, log_dir=f"{folder}/{turn}"))[0], timed(work)[0]) for turn in range(7)]
    logged, plain = map(statistics.median, zip(*pairs, strict=True))
    return {"seconds": logged, "without": plain, "versions": versions("tensorboard")}
