"""From a fit and some data, or the data that it was fitted to, to `Respondents`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latentsurvey.analysis import placing
from latentsurvey.analysis.traits.respondents import Respondents
from latentsurvey.data.coding import Coded
from latentsurvey.data.options import DataOptions
from latentsurvey.design.spec import Design
from latentsurvey.errors import InputError
from latentsurvey.results.fit import NO_RESPONDENTS, Fit
from latentsurvey.results.problem import as_rows


def respondents(fit: Fit, data: Any, reading: Mapping[str, Any], weighted: bool = True) -> Respondents:
    """`data` is read with the fit's `counts`, and if `weighted` with its design."""
    design, nonresponse = (weighted and fit.design) or Design(), fit._program.nonresponse
    whole, coded = fit._fitted_coding, fit._fitted_data
    if data is not None:
        settings = dict(fit.data_options.for_new_data()) | {"counts": fit.data_options.counts}
        whole, coded = placing.read(nonresponse.observed, design, data, DataOptions(**settings | dict(reading)))
    elif reading:
        raise InputError("Settings for reading need `data`.")
    elif isinstance(coded, Path):
        whole, coded = placing.read(nonresponse.observed, design, coded, fit.data_options)
    if whole is None or not isinstance(coded, Coded):
        raise InputError(NO_RESPONDENTS)

    plain = as_rows(coded, nonresponse)
    rows, lacking = fit._usable(plain)
    rows, placement, sample = placing.placed(
        rows, nonresponse.observed, whole, coded, design, fit.data_options.drop_missing
    )
    return Respondents(rows, plain.counts, lacking, coded.index, placement, sample)
