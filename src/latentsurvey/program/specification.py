"""What fitting needs from a user's specification of a model."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import torch

from latentsurvey.data.coding import Coding, ItemRequest
from latentsurvey.data.rows import Data
from latentsurvey.program.nonresponse import Nonresponse
from latentsurvey.program.program import Program, Tally
from latentsurvey.settings import Settings


class Specification(Settings):
    """All methods but `resolved` are for a resolved specification."""

    @abstractmethod
    def resolved(self, header: Sequence[str]) -> Self:
        """The same specification with every selection of columns listed as `header` spells them."""

    @abstractmethod
    def requests(self) -> list[ItemRequest]:
        """How to code each item."""

    def columns(self) -> list[str]:
        return [request.name for request in self.requests()]

    @abstractmethod
    def factor_columns(self) -> list[str]:
        """The columns of groups and random-effect levels."""

    @abstractmethod
    def covariate_columns(self) -> list[str]: ...

    @abstractmethod
    def required_columns(self) -> list[str]:
        """The columns that no row may lack: groups and covariates."""

    @abstractmethod
    def nonresponse_columns(self) -> list[str]: ...

    @abstractmethod
    def tally(self, coding: Coding, data: Data) -> Tally:
        """What the program needs to know of the fitted rows."""

    @abstractmethod
    def program(self, nonresponse: Nonresponse, tally: Tally, device: torch.device) -> Program: ...
