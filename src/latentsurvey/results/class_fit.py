"""The results of fitting class models."""

import pandas as pd

from latentsurvey.analysis.error_rates import error_rates
from latentsurvey.results.fit import Fit
from latentsurvey.structure.classes.program import ClassProgram


class ClassFit(Fit):
    """A fitted `LatentClass`."""

    _program: ClassProgram

    def error_rates(self) -> pd.DataFrame:
        """How often each indicator errs, beside the observed and the true prevalence.

        With two classes these are false-positive and false-negative rates with their intervals. With more
        they are a misclassification matrix: a row for each true class and a column for each answer.
        """
        return error_rates(self._program, self._summary)


class ListFit(Fit):
    """A fitted `CaptureRecapture`."""

    def population(self) -> pd.DataFrame:
        """The population's size, the number missed, and each list's coverage, overall and by group."""
        rows = self._summary[self._summary["quantity"].isin(["population_size", "missed", "coverage", "undercount"])]
        return rows[["estimate", "sd", "lower", "upper"]].copy()
