"""The result of fitting a trait model."""

import pandas as pd

from latentsurvey.analysis.item_table import item_table
from latentsurvey.results.fit import Fit
from latentsurvey.structure.traits.program import TraitProgram


class TraitFit(Fit):
    """A fitted `ItemResponse`."""

    _program: TraitProgram

    def items(self) -> pd.DataFrame:
        """The estimates, one item to a row, with difficulty = threshold ÷ discrimination."""
        return item_table(self._summary)
