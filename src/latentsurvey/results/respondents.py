"""From a fit and some data, or the data that it was fitted to, to `Respondents`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from latentsurvey.analysis.traits.respondents import Respondents
from latentsurvey.data import coding, source
from latentsurvey.data.coding import Coded, Coding
from latentsurvey.data.options import DataOptions
from latentsurvey.data.rows import CPU
from latentsurvey.design.columns import DesignColumns
from latentsurvey.design.sample import Census, Sample
from latentsurvey.design.spec import Design
from latentsurvey.errors import InputError
from latentsurvey.results.fit import Fit
from latentsurvey.results.problem import as_rows


def _read(known: Coding, design: Design, data: Any, options: DataOptions) -> tuple[Coding, Coded]:
    """The model's columns in the fit's coding, and after them the design's in their own."""
    found: list[DesignColumns] = []

    def choose(header: list[str]) -> list[str]:
        found.append(columns := DesignColumns(design, header))
        own = [*(column.name for column in (*known.items, *known.factors)), *known.numbers]
        return list(dict.fromkeys([*own, *columns.factors, *columns.numbers, *filter(None, [options.counts])]))

    frame = source.load(data, options, choose)
    factors = coding.learn(frame, [], found[0].factors, DataOptions())[0].factors
    whole = Coding(items=known.items, factors=[*known.factors, *factors], numbers=[*known.numbers, *found[0].numbers])
    return whole, coding.apply(whole, frame, options)


def respondents(fit: Fit, data: Any, reading: Mapping[str, Any], weighted: bool = True) -> Respondents:
    """`data` is read with the fit's `counts`, and if `weighted` with its design."""
    design, nonresponse = (weighted and fit.design) or Design(), fit._program.nonresponse
    whole, coded = fit._fitted_coding, fit._fitted_data
    if data is not None:
        settings = dict(fit.data_options.for_new_data()) | {"counts": fit.data_options.counts}
        whole, coded = _read(nonresponse.observed, design, data, DataOptions(**settings | dict(reading)))
    elif reading:
        raise InputError("Settings for reading need `data`.")
    elif isinstance(coded, Path):
        whole, coded = _read(nonresponse.observed, design, coded, fit.data_options)
    if whole is None or not isinstance(coded, Coded):
        raise InputError("A saved fit holds no respondents. Pass the data.")

    plain = as_rows(coded, nonresponse)
    rows, lacking = fit._usable(plain)
    columns, answered = DesignColumns(design, whole.numbers[len(nonresponse.observed.numbers) :]), rows.is_informative()
    placement, gaps = columns.place(coded, answered, whole.factors)
    for name, count in gaps.items() if not fit.data_options.drop_missing else ():
        raise InputError(f"{count:,.0f} respondents lack {name!r}. Drop them, or fill it in.")
    placement = placement.without(~answered)
    rows = replace(rows, counts=rows.counts * placement.weights).to(CPU)
    levels = [len(factor.labels) for factor in nonresponse.observed.factors]
    strata = whole.factors[len(levels)].labels if design.strata else ["(the whole sample)"]

    def sample() -> Sample:
        return Sample(design, Census.of(rows, placement, levels), strata, len(columns.replicates))

    return Respondents(rows, plain.counts, lacking, coded.index, placement, sample)
