"""Renaming the classes of a chain, in which a transition has two of them."""

import torch
from torch import Tensor

from latentsurvey.program.declarations import Declarations
from latentsurvey.program.layout import Layout
from latentsurvey.structure.chains.transitions import Dynamics
from latentsurvey.structure.classes.labels import Relabelling


class ChainRelabelling(Relabelling):
    """The relabelling `plain` of a class model, with the transitions of its `group` (None for all) moving too."""

    def __init__(
        self, plain: Relabelling, declared: Declarations, layout: Layout, dynamics: Dynamics, group: int | None
    ) -> None:
        self.places, self._plain, self._layout = plain.places, plain, layout
        own = slice(None) if group is None else slice(group, group + 1)
        parts = dynamics.probabilities.movedim(0, 2), dynamics.coefficients
        self._square = torch.cat([part[..., own].flatten(2) for part in parts], 2)
        self._concentrations = torch.zeros_like(layout.unit)
        self._concentrations[layout.positions(declared.informed)] = layout.unit.new_tensor(
            [declared.parameters[name].prior_scale for name in declared.informed]
        )
        self._kinds = self._interchangeable() if declared.constraints else plain._kinds

    def _moved(self, draws: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
        (relabelled, kept), places = self._plain._moved(draws, order), self._square.flatten()
        sources = self._square[order[:, :, None], order[:, None]].flatten(1)
        moved = draws.gather(1, sources)
        relabelled[:, places] = moved
        relabelled = self._layout.consistent(relabelled)
        kept = kept & ((relabelled[:, places] - moved).abs().amax(1) < 1e-9)
        return relabelled, kept & (self._concentrations[sources] == self._concentrations[places]).all(1)
