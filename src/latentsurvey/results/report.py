"""A fit as HTML: a whole page, or the short form that a notebook shows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.special import chdtrc

from latentsurvey.errors import InputError, import_extra
from latentsurvey.reporting import page
from latentsurvey.reporting.files import replacing
from latentsurvey.reporting.terminal import MAX_ROWS
from latentsurvey.results.fit import Fit
from latentsurvey.results.trait_fit import TraitFit

# A table on the page stops after so many rows, and a trait model's curves after so many traits and groups.
PAGE_ROWS, MAX_VIEWS = 2000, 6
_NEED_ROWS = ("item_map", "residuals")


def _checks(fit: Fit) -> Iterator[str]:
    metrics, statuses = fit.metrics, fit._summary["status"].value_counts()
    if metrics.get("starts", 1) > 1 and "starts_at_best" in metrics:
        yield f"{metrics['starts_at_best']:.0f} of {metrics['starts']:.0f} starts reached the best solution."
    if "l2" in metrics and (df := metrics["df"]) > 0:
        said = f"L² is {metrics['l2']:,.1f} on {df:,} degrees of freedom"
        if fit.design is not None or metrics["n"] < 5 * (df + metrics["parameters"]):
            yield f"{said}. Its usual p-value does not hold under a design or in a sparse table."
        else:
            p_value = chdtrc(df, max(metrics["l2"], 0))
            verdict = (
                "does not fit the table of answers" if p_value < 0.05 else "is consistent with the table of answers"
            )
            yield f"{said} ({'p < 0.001' if p_value < 0.001 else f'p = {p_value:.3f}'}): the model {verdict}."
    elif metrics.get("df") == 0:
        yield "The model has no degrees of freedom left, so these data cannot test it."
    if "boundary" in statuses:
        yield f"Estimates on a boundary, which have no standard error: {statuses['boundary']:,}."
    if "not estimated" in statuses:
        yield f"Parameters that these data do not estimate: {statuses['not estimated']:,}."


def _verdict(fit: Fit) -> str:
    if fit.metrics["converged"]:
        verdict = page.element("p", "The fit converged.", "good")
    else:
        verdict = page.element("p", "The fit has NOT CONVERGED. Do not rely on its estimates or intervals.", "bad")
    return verdict + page.bullets([*fit.notes, *_checks(fit)])


def _size(fit: Fit) -> str:
    return page.element("p", f"{fit.metrics['n']:,.0f} respondents and {fit.metrics['parameters']:,} free parameters.")


def _estimates(fit: Fit) -> pd.DataFrame:
    """The summary without the parts of its names, and with the many random effects last."""
    summary = fit._summary
    return summary.iloc[(summary["quantity"] == "effect").argsort(kind="stable").to_numpy()].loc[:, :"status"]


def _described(setting: Any) -> str:
    if isinstance(setting, dict):
        return "; ".join(f"{key}: {_described(value)}" for key, value in setting.items())
    if isinstance(setting, list):
        nested = (f"({_described(own)})" if isinstance(own, dict | list) else _described(own) for own in setting[:30])
        return ", ".join(nested) + f" and {len(setting) - 30:,} more" * (len(setting) > 30)
    return setting if isinstance(setting, str) else json.dumps(setting)


def _settings(fit: Fit) -> pd.DataFrame:
    settings = fit.model.model_dump(mode="json", exclude_defaults=True)
    # An item's family is the default of its class, and so would be left out.
    for own, whole in zip(settings.get("items", []), fit.model.model_dump().get("items", []), strict=False):
        own |= {"family": whole["family"]} if "family" in whole else {}
    settings |= {"design": fit.design.model_dump(mode="json", exclude_defaults=True) if fit.design else "none"}
    settings |= fit.options.model_dump(mode="json", exclude_defaults=True)
    rows = [(key, text) for key, value in settings.items() if (text := _described(value))]
    return pd.DataFrame(rows, columns=["setting", "value"])


def _views(fit: Fit, name: str) -> list[dict[str, Any]]:
    """The arguments of each figure of one plot."""
    if not isinstance(fit, TraitFit) or name not in ("item_curves", "information", "item_map"):
        return [{}]
    program = fit._program
    traits = [{"trait": trait} for trait in program.traits] if len(program.traits) > 1 else [{}]
    if name == "item_map" or not program.context.common.separate:
        return traits
    return [trait | {"group": group} for trait in traits for group in program.context.groups.labels]


def _plots(fit: Fit, data: Any) -> Iterator[str]:
    names = fit.plot.available()
    for name in (name for name in names if data is not None or name not in _NEED_ROWS):
        views, rows = _views(fit, name), [data] * (name in _NEED_ROWS)
        for view in views[:MAX_VIEWS]:
            yield page.element("h3", _described(view)) * bool(view)
            try:
                yield page.image(getattr(fit.plot, name)(*rows, **view))
            except InputError as error:
                # One trait or group may have nothing to draw, and that must not cost the others their page.
                if not view:
                    raise
                yield page.element("p", str(error))
        if len(views) > MAX_VIEWS:
            yield page.element("p", f"The first {MAX_VIEWS} of {len(views):,}. fit.plot.{name}() draws any other.")
    if (takes_rows := not set(names).isdisjoint(_NEED_ROWS)) and data is None:
        yield page.element("p", "Residuals and other plots that need rows are left out. To add them, pass --data.")
    elif data is not None and not takes_rows:
        yield page.element("p", "This fit has no plot that needs rows, so the data was not read.")


def overview(fit: Fit) -> str:
    pieces = [page.element("h4", fit._title), _size(fit), _verdict(fit), page.table(_estimates(fit), MAX_ROWS)]
    return f"<div>{''.join(pieces)}</div>"


def write_report(fit: Fit, path: Path, data: Any) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} must end in .html.")
    import_extra("matplotlib", "plot", "A report")
    tables = fit.tables()
    if data is not None and isinstance(fit, TraitFit):
        tables = {"reliability": fit.reliability(data), "item_fit": fit.item_fit(data)} | tables
    pieces = [page.element("h2", "What was fitted"), _size(fit), page.table(_settings(fit), PAGE_ROWS)]
    pieces += [page.element("h2", "Verdict"), _verdict(fit), page.element("h2", "Tables")]
    pieces.append(page.element("p", "Lower and upper are the ends of 95% intervals. Long tables scroll."))
    for name, table in (tables | {"summary": _estimates(fit)}).items():
        pieces += [page.element("h3", name.replace("_", " ").capitalize()), page.table(table, PAGE_ROWS)]
    pieces += [page.element("h2", "Plots"), *_plots(fit, data)]
    with replacing(path) as temporary:
        temporary.write_text(page.document(fit._title, pieces), encoding="utf-8")
