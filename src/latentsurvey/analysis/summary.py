"""The table of estimates, and the tables that rearrange it."""

import numpy as np
import pandas as pd
from torch import Tensor

from latentsurvey.errors import InputError
from latentsurvey.inference.run import Outcome
from latentsurvey.program.names import PARTS
from latentsurvey.program.program import Program

NUMBERS = ["estimate", "sd", "lower", "upper"]


def _describe(draws: Tensor) -> np.ndarray:
    # NumPy's vectorised sort is several times faster than either library's quantile function.
    ordered = np.sort(draws.T.contiguous().numpy(force=True), axis=1)
    ranks = np.array([0.025, 0.975]) * (len(draws) - 1)
    below = ranks.astype(int)
    limits = ordered[:, below] + (ranks - below) * (ordered[:, below + 1] - ordered[:, below])
    return np.column_stack([ordered.mean(1), ordered.std(1), limits])


def summary_table(program: Program, outcome: Outcome) -> pd.DataFrame:
    if outcome.draws is not None:
        numbers = _describe(program.report(outcome.draws))
    else:
        assert outcome.intervals is not None
        numbers = np.column_stack(
            [program.report(outcome.values).numpy(force=True), *outcome.intervals.numpy(force=True)]
        )
    estimated = np.array([quantity.estimated for quantity in program.quantities])
    status = np.select(
        [~estimated, np.isnan(numbers[:, 1]), numbers[:, 1] == 0],
        ["not estimated", "boundary", "fixed"],
        "ok",
    )
    numbers[~estimated] = np.nan
    names = [quantity.name for quantity in program.quantities]
    parts = [dict(name.parts) for name in names]
    used = [part for part in PARTS if any(part in own for own in parts)]
    columns = dict(zip(NUMBERS, numbers.T, strict=True)) | {
        "status": status,
        "quantity": [name.quantity for name in names],
    }
    columns |= {part: [own.get(part) for own in parts] for part in used}
    return pd.DataFrame(columns, index=pd.Index(map(str, names), name="parameter"))


def item_table(summary: pd.DataFrame) -> pd.DataFrame:
    """A trait model's estimates, one item to a row."""
    own = summary[summary["quantity"].isin(["discrimination", "threshold", "intercept", "residual_sd"])]
    if own.empty:
        raise InputError("Only a trait model has an item table. For a class model, see summary() or error_rates().")
    table = own.pivot(index="item", columns="quantity", values="estimate")
    table = table.reindex(index=own["item"].unique(), columns=own["quantity"].unique()).rename_axis(columns=None)
    if "threshold" in table:
        table.insert(2, "difficulty", table["threshold"] / table["discrimination"])
    return table
