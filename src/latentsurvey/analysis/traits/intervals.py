"""Estimates and intervals for functions of the parameters, through their draws."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from latentsurvey.inference.sandwich import Z


def critical_multiple(metrics: Mapping[str, Any]) -> float:
    """Of a 95% interval, on the design's degrees of freedom if there is one."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(metrics["design_df"], 0.975)) if "design_df" in metrics else Z


def describe(draws: pd.DataFrame, peak: "pd.Series[float] | None", metrics: Mapping[str, Any]) -> pd.DataFrame:
    """A summary's numbers for each column. The estimate is the mean, or the maximum-likelihood value `peak`."""
    middle, widening = draws.median(), critical_multiple(metrics) / Z
    lower, upper = (middle + widening * (draws.quantile(share) - middle) for share in (0.025, 0.975))
    estimate = draws.mean() if peak is None else peak
    return pd.DataFrame({"estimate": estimate, "sd": draws.std(ddof=0), "lower": lower, "upper": upper})
