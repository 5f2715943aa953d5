"""Tables of estimates with 95% intervals."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from torch import Tensor

COLUMNS = ["estimate", "sd", "lower", "upper"]
PROPORTIONS = ("prevalence", "share", "misclassified", "correct")


def multiplier(df: "float | np.ndarray") -> np.ndarray:
    """Student's, which is the normal one for infinite degrees of freedom."""
    from scipy.special import stdtrit  # slow to import

    return stdtrit(df, 0.975)


def wald_table(
    estimate: Tensor, variance: Tensor, df: "float | np.ndarray", axes: Mapping[str, Sequence[str]]
) -> pd.DataFrame:
    """A row for each combination of `axes`, of which the first names the quantity. Limits keep within its range."""
    # Levels in their own order make the index count as sorted, which pandas needs to select by several of them.
    levels = [list(own) for own in axes.values()]
    codes = np.indices([len(own) for own in levels]).reshape(len(levels), -1).tolist()
    index = pd.MultiIndex(levels, codes, names=list(axes))
    centre, sd = estimate.flatten().numpy(force=True), variance.flatten().sqrt().numpy(force=True)
    limits, quantity = centre + np.array([[-1], [1]]) * multiplier(df) * sd, index.get_level_values(0)
    limits = np.where(quantity.isin(PROPORTIONS), limits.clip(0, 1), limits)
    limits = np.where(quantity == "total", limits.clip(0), limits)
    return pd.DataFrame(dict(zip(COLUMNS, [centre, sd, *limits], strict=True)), index=index)
