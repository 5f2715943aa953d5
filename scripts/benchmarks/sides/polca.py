"""polca: latent classes by EM, in C++."""

import numpy as np
import polars as pl
import pypolca

from benchmarks.sides import Result, timed, versions


def fit(path: str, seed: int, classes: int = 5) -> Result:
    """One start, with standard errors."""
    frame = pl.read_parquet(path)
    formula = f"cbind({', '.join(frame.columns)}) ~ 1"
    # By default it would drop every row with a missing answer.
    settings = {"nclass": classes, "na_rm": False, "seed": seed}
    pypolca.fit(formula, frame.head(1000), maxiter=5, **settings)
    seconds, fitted = timed(lambda: pypolca.fit(formula, frame, **settings))
    estimates = {f"prevalence[{k}]": float(share) for k, share in enumerate(fitted.P, 1)}
    for item, table in zip(frame.columns, fitted.probs, strict=True):
        estimates |= {f"response[{item},{c + 1},{k + 1}]": float(p) for (k, c), p in np.ndenumerate(table)}
    return {"seconds": seconds, "estimates": estimates, "versions": versions("polca")}
