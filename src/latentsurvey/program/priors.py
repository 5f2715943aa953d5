"""The priors that a user can set."""

from pydantic import PositiveFloat

from latentsurvey.errors import InputError
from latentsurvey.settings import Settings


class Priors(Settings):
    """Prior settings, in the item's own units. Unset ones take the defaults in docs/reference.md."""

    discrimination_sd: PositiveFloat | None = None
    threshold_sd: PositiveFloat | None = None
    intercept_mean: float | None = None
    intercept_sd: PositiveFloat | None = None
    residual_scale: PositiveFloat | None = None
    effect_scale: PositiveFloat | None = None
    prevalence_concentration: PositiveFloat | None = None
    response_concentration: PositiveFloat | None = None

    def over(self, general: "Priors") -> "Priors":
        """These priors, with the unset ones taken from `general`."""
        return general.model_copy(update=self.model_dump(exclude_none=True))

    def require_only(self, usable: set[str], owner: str) -> None:
        """Refuse a setting that would silently do nothing."""
        for key in self.model_dump(exclude_none=True).keys() - usable:
            raise InputError(f"The prior {key!r} has no meaning for {owner}, which takes {', '.join(sorted(usable))}.")
