"""What a model must offer to be compared with the saturated table of its answers."""

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.program.covariates import Groups
from latentsurvey.program.program import Program


class TabularProgram(Program):
    """A model of the table of answers within each of its `groups`."""

    groups: Groups

    @property
    def excludes_cells(self) -> bool:
        return False

    def possible(self, rows: Rows) -> Tensor:
        """Whether the model allows each row's answers."""
        return torch.ones_like(rows.counts, dtype=torch.bool)
