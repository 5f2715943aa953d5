"""Who the misclassified are."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from latentsurvey.analysis.classes.intervals import wald_table
from latentsurvey.analysis.classes.linearisation import linearised
from latentsurvey.analysis.classes.rates import error_names, indicator_place
from latentsurvey.analysis.classes.study import Study
from latentsurvey.errors import InputError
from latentsurvey.program.nonresponse import item_rows


def profile(study: Study, item: str, variable: str, error: str, by: Sequence[str]) -> pd.DataFrame:
    program, place = study.program, indicator_place(study.program, item)
    if error not in (names := error_names(program)):
        raise InputError(f"`error` must be one of {', '.join(names)}, not {error!r}.")
    truth, cells = names.index(error), study.survey.cells([*by, variable])
    answers = study.survey.rows.codes[item_rows(program.coding)[program.coding.items[place].name]]
    right = answers == program.meanings[place][truth]
    sides = torch.stack([~right, right]) & (answers >= 0) & (cells.index >= 0)

    def update(values: Tensor, counts: Tensor, totals: Tensor) -> Tensor:
        members = study.log_joint(values).softmax(0)[truth] * counts * sides
        return torch.zeros_like(totals).index_add(1, cells.index.clamp_min(0), members)

    def shares(totals: Tensor) -> Tensor:
        table = totals.view(2, -1, len(cells.labels[-1]))
        return table / table.sum(2, keepdim=True)

    totals = update(study.values, study.survey.rows.counts, study.values.new_zeros(2, len(cells)))
    axes = {"among": ["misclassified", "correct"], **dict(zip(cells.columns, cells.labels, strict=True))}
    return wald_table(*linearised(study, update, totals, shares), study.survey.df, axes)
