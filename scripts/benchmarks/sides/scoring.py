"""latentsurvey's scores, from a DataFrame that the fit has not seen."""

from functools import partial
from typing import Any

import pandas as pd

from benchmarks.sides import Result, timed
from latentsurvey.models.registry import model_from


def score(model: dict[str, Any], path: str, new: str, warm_up: str) -> Result:
    fitted = model_from(model).fit(path)
    fitted.scores(warm_up)
    return {"seconds": timed(partial(fitted.scores, pd.read_parquet(new)), repeats=3)[0]}
