"""The fit statistics and remarks that come with every fit."""

import math
from typing import Any

from latentsurvey.analysis.table_fit import table_fit
from latentsurvey.inference.run import Outcome, Run
from latentsurvey.structure.classes import ClassProgram


def metrics(run: Run, outcome: Outcome) -> dict[str, Any]:
    n, parameters = run.rows.total, run.program.layout.parameters
    found: dict[str, Any] = {
        "converged": not outcome.problems,
        "n": int(n) if n.is_integer() else n,
        "parameters": parameters,
        "log_likelihood": outcome.log_likelihood,
        "aic": 2 * parameters - 2 * outcome.log_likelihood,
        "bic": math.log(n) * parameters - 2 * outcome.log_likelihood,
    }
    if isinstance(run.program, ClassProgram):
        found |= table_fit(run.program, outcome.values, run.rows)
    return found | {key: value for key, value in outcome.metrics.items() if math.isfinite(value)}


def notes(run: Run, outcome: Outcome) -> list[str]:
    found = [f"Not converged: {problem}." for problem in outcome.problems]
    return found + run.program.notes(outcome.values)
