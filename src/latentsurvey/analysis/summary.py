"""The table of estimates, and the tables that rearrange it."""

from typing import Any

import numpy as np
import pandas as pd

from latentsurvey.errors import InputError
from latentsurvey.inference.run import Outcome
from latentsurvey.program.names import PARTS
from latentsurvey.program.program import Program


def summary_table(program: Program, outcome: Outcome) -> pd.DataFrame:
    estimated = np.array([quantity.estimated for quantity in program.quantities])
    columns: dict[str, Any] = {
        key: np.where(estimated, column.numpy(force=True), np.nan) for key, column in outcome.numbers.items()
    }
    cases = [~estimated, np.isnan(columns["sd"]), columns["sd"] == 0]
    names = [quantity.name for quantity in program.quantities]
    parts = [dict(name.parts) for name in names]
    columns |= {
        "status": np.select(cases, ["not estimated", "boundary", "fixed"], "ok"),
        "quantity": [name.quantity for name in names],
    }
    columns |= {part: [own.get(part) for own in parts] for part in PARTS if any(part in own for own in parts)}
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
