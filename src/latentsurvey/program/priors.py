"""The priors that a user can set."""

from pydantic import PositiveFloat

from latentsurvey.errors import InputError
from latentsurvey.settings import Settings


class Priors(Settings):
    """Prior settings, in the item's own units. Unset ones take the defaults in docs/reference.md.

    `rates` gives named probabilities a Beta prior: ``{"false_positive[A]": [1, 99]}``.
    """

    discrimination_sd: PositiveFloat | None = None
    threshold_sd: PositiveFloat | None = None
    intercept_mean: float | None = None
    intercept_sd: PositiveFloat | None = None
    residual_scale: PositiveFloat | None = None
    effect_scale: PositiveFloat | None = None
    coefficient_sd: PositiveFloat | None = None
    correlation_concentration: PositiveFloat | None = None
    prevalence_concentration: PositiveFloat | None = None
    transition_concentration: PositiveFloat | None = None
    response_concentration: PositiveFloat | None = None
    rates: dict[str, tuple[PositiveFloat, PositiveFloat]] | None = None

    def over(self, general: "Priors") -> "Priors":
        """These priors, with the unset ones taken from `general`."""
        return general.model_copy(update={key: value for key, value in self if value is not None})

    def require_only(self, usable: set[str], owner: str) -> None:
        """Refuse a setting that would silently do nothing."""
        for key in (key for key, value in self if value is not None and key not in usable):
            raise InputError(f"The prior {key!r} has no meaning for {owner}, which takes {', '.join(sorted(usable))}.")
