"""Several fits of the same data side by side."""

import itertools
import math
from collections.abc import Mapping, Sequence

import pandas as pd

from latentsurvey.errors import InputError
from latentsurvey.models.latent_class import LatentClass
from latentsurvey.results.fit import Fit

_COLUMNS = ["converged", "parameters", "effective_parameters", "log_likelihood", "aic", "bic", "l2", "x2", "df"]


def _classes(fit: Fit) -> int:
    classes = fit.model.classes if isinstance(fit.model, LatentClass) else 0
    return classes if isinstance(classes, int) else len(classes)


def _test(smaller: Fit, larger: Fit) -> dict[str, float]:
    """The likelihood-ratio test. Under a design it has Rao and Scott's first-order correction and an F reference."""
    from scipy.special import chdtrc, fdtrc  # slow to import

    def gain(key: str) -> float:
        return larger.metrics[key] - smaller.metrics[key]

    df, statistic = gain("parameters"), max(0.0, 2 * gain("log_likelihood"))
    if df <= 0:
        raise InputError("With nested = True, each model must have more parameters than the one before it.")
    if _classes(smaller) != _classes(larger):
        raise InputError(
            "The likelihood ratio of models with different numbers of classes is not chi-square. Compare them by BIC."
        )
    if larger.design is None:
        return {"likelihood_ratio": statistic, "test_df": df, "p_value": float(chdtrc(df, statistic))}
    # The difference of two traces is noisy, and where it is not positive the larger model's mean stands in.
    correction = (
        gain("effective_parameters") / df if gain("effective_parameters") > 0 else larger.metrics["design_effect"]
    )
    p_value = float(fdtrc(df, df * larger.metrics["design_df"], statistic / correction / df))
    return {
        "likelihood_ratio": statistic / correction,
        "test_df": df,
        "p_value": p_value,
        "rao_scott_correction": correction,
    }


def compare(fits: Mapping[str, Fit] | Sequence[Fit], *, nested: bool = False) -> pd.DataFrame:
    """A row of fit statistics for each fit. Under a design, `aic` and `bic` are the design-adjusted ones.

    Parameters
    ----------
    fits
        Fits of the same items, rows and design, by name or in a list.
    nested
        Says that each model is the next one with some parameters tied or fixed inside their range. It adds the
        likelihood-ratio test of each against the one before.
    """
    named = dict(fits) if isinstance(fits, Mapping) else {str(place): fit for place, fit in enumerate(fits, 1)}
    if not named:
        raise InputError("There are no fits to compare.")
    records = [{key: fit.metrics[key] for key in _COLUMNS if key in fit.metrics} for fit in named.values()]
    for record, (one, other) in zip(records[1:], itertools.pairwise(named.values()), strict=True):
        answers = [(set(fit.model.columns()), set(fit.model.nonresponse_columns()), fit.design) for fit in (one, other)]
        if answers[0] != answers[1] or not math.isclose(one.metrics["n"], other.metrics["n"]):
            raise InputError(
                "Likelihoods can be compared only over the same items, respondents, design and `nonresponse`."
            )
        if nested:
            record |= _test(one, other)
    return pd.DataFrame(records, index=pd.Index(list(named), name="model"))
