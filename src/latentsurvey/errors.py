"""What the library raises and warns with."""


class InputError(ValueError):
    """The data, a setting or a saved fit cannot be used. The message names the cause and the remedy."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before its estimates had settled."""
