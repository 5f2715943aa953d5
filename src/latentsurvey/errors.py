"""What the library raises and warns with."""

import importlib
from typing import Any


class InputError(ValueError):
    """The data, a setting or a saved fit cannot be used. The message names the cause and the remedy."""


class NotIdentifiedError(InputError):
    """No amount of such data could determine the model's parameters."""

    def __str__(self) -> str:
        return f"The model is not identified: {super().__str__()}"


class ConvergenceWarning(UserWarning):
    """A fit stopped before its estimates had settled."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """The module, or an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{purpose} needs an extra: pip install 'latentsurvey[{extra}]'") from None
