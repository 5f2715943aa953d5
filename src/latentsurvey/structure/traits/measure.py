"""An item's part in a trait model."""

from dataclasses import dataclass

from latentsurvey.program.names import Name
from latentsurvey.structure.context import Unit


@dataclass(frozen=True)
class Measure:
    """A unit, the traits that it measures, and its parameters: `slopes` by slope category and then by trait."""

    unit: Unit
    traits: tuple[int, ...]
    slopes: list[Name]
    own: list[Name]

    def slopes_on(self, trait: int) -> list[Name]:
        return self.slopes[self.traits.index(trait) :: len(self.traits)]
