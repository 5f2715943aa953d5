"""The names under which parameters are reported."""

from dataclasses import dataclass
from typing import Self

# The columns that spell out a name in a summary, in their order there.
PARTS = ("item", "category", "class", "trait", "term", "level", "group", "wave")


@dataclass(frozen=True)
class Name:
    """A quantity and its indices, written `threshold[Q1]`."""

    quantity: str
    parts: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, quantity: str, **parts: str | None) -> Self:
        """Parts that are None are left out. `class` is a keyword, so it is passed as `class_`."""
        return cls(quantity, tuple((key.rstrip("_"), text) for key, text in parts.items() if text is not None))

    @property
    def index(self) -> str:
        return ",".join(text for _, text in self.parts)

    def __str__(self) -> str:
        return f"{self.quantity}[{self.index}]"
