"""Deciding which categories an item has, and in what order."""

import re
from collections.abc import Sequence

import numpy as np

from latentsurvey.data.answers import Answer, keys
from latentsurvey.data.labels import Label, fold, key, label, listing, natural, plain
from latentsurvey.errors import InputError

# Room for a 0–100 thermometer, while a category still fits in one byte.
MAX_CATEGORIES = 120

_REMEDY = "List the codes that mean no answer in `missing`, or give the item's `categories` in order."
# Codebooks often repeat the code before the label: "-9. Refused".
_NO_ANSWER = re.compile(
    r"[\W\d]*(do ?n.?t know|refus|no answer|not (applicable|ascertained|asked)|inap(plicable)?\b|missing$"
    r"|(dk|na|n/a|rf)($|[.,;:/]))"
)


def too_many(name: str, number: int, or_more: bool = False) -> InputError:
    amount = f"over {number:,}" if or_more else f"{number:,}"
    return InputError(
        f"Item {name!r} has {amount} distinct values, and the limit is {MAX_CATEGORIES} categories. "
        "If it is an id, leave it out; if it is a measurement, make it a continuous item."
    )


def described(answers: Sequence[Answer]) -> str:
    """Answers for a message, each with its value label."""
    shown = [listing([one.code]) + (f" ({one.value_label})" if one.value_label else "") for one in answers]
    return ", ".join(shown[:25]) + (f" and {len(shown) - 25:,} more" if len(shown) > 25 else "")


def evenly_spaced(codes: Sequence[Label]) -> bool:
    steps = np.diff(np.array(codes, dtype=np.float64))
    # Thirds typed as 0.33 and 0.67 are even enough.
    return len(steps) < 2 or bool(steps.max() - steps.min() <= 0.05 * steps.min())


def declared(name: str, scale: str, categories: Sequence[Label], labelled: Sequence[Answer]) -> list[Answer]:
    """The categories that the user listed, by code or by value label."""
    if len(categories) > MAX_CATEGORIES:
        raise too_many(name, len(categories))
    by_code = {key(answer.code): answer for answer in labelled}
    by_label = {key(answer.shown): answer for answer in labelled}
    only_labels = keys(categories) <= by_label.keys() and not keys(categories) <= by_code.keys()
    known = by_label if only_labels else by_label | by_code
    chosen = [known.get(key(category), Answer(plain(category), None)) for category in categories]
    if len(keys(answer.code for answer in chosen)) < len(chosen):
        raise InputError(f"The `categories` of item {name!r} ({listing(categories)}) name one answer twice.")
    if len(chosen) < 2 or (scale == "binary" and len(chosen) > 2):
        raise InputError(
            f"Item {name!r} needs {'exactly' if scale == 'binary' else 'at least'} two `categories`, "
            f"not {len(chosen)} ({listing(categories)})."
        )
    return chosen


def inferred(name: str, scale: str, given: Sequence[Answer], labelled: Sequence[Answer], ordered: bool) -> list[Answer]:
    """The categories that the data shows.

    Parameters
    ----------
    given
        The column's answers but for the missing codes.
    labelled
        The codes that have value labels, whether or not they occur.
    ordered
        Whether `given` are the levels of an ordered categorical.
    """
    found = [answer for answer in given if answer.occurs or (ordered and scale != "binary")]
    if len(found) > MAX_CATEGORIES:
        raise too_many(name, len(found))
    if not ordered:
        found.sort(key=lambda answer: natural(answer.code))
    if scale == "binary" and len(found) > 2:
        raise InputError(f"Item {name!r} is binary, but has the values {described(found)}. {_REMEDY}")
    if ordered or scale == "nominal":
        return found
    if any(isinstance(answer.code, str) for answer in found):
        if all(answer.value_label for answer in found):
            return found
        raise InputError(
            f"Item {name!r} has text answers ({described(found)}), whose order is not known. Give its "
            "`categories` from lowest to highest, and list any that mean no answer in `missing`."
        )
    return found if scale == "binary" else _scale_points(name, found, labelled)


def _scale_points(name: str, found: list[Answer], labelled: Sequence[Answer]) -> list[Answer]:
    """Numeric codes in order. A gap usually means that 7 and 9 stand for "refused" and "don't know"."""
    if evenly_spaced([answer.code for answer in found]):
        return found
    low, high = natural(found[0].code), natural(found[-1].code)
    between = {key(answer.code): answer for answer in labelled if low < natural(answer.code) < high}
    filled = sorted((between | {one.code: one for one in found}).values(), key=lambda one: natural(one.code))
    if len(filled) <= MAX_CATEGORIES and evenly_spaced([answer.code for answer in filled]):
        return filled
    raise InputError(f"Item {name!r} is ordered, but its codes {described(found)} are unevenly spaced. {_REMEDY}")


def check_no_undeclared_missing(name: str, observed: Sequence[Answer]) -> None:
    """Refuse to put "Don't know" on a scale. Many files label such codes without declaring them missing."""
    if suspects := [one for one in observed if one.value_label and _NO_ANSWER.match(fold(one.value_label))]:
        raise InputError(
            f"In item {name!r}, the labels say that {described(suspects)} may mean no answer, but the file "
            "does not declare that. List such codes in `missing`. To keep them as answers, give the item "
            "its `categories` or its own `missing = []`."
        )


def check_varies(name: str, counted: Sequence[str]) -> None:
    """Refuse an item that says nothing about differences between respondents."""
    if not counted:
        raise InputError(f"Item {name!r} has no answers. Leave it out of the model, or check `missing`.")
    if len(counted) == 1:
        raise InputError(
            f"Item {name!r} has only one observed value, {label(counted[0])}, so it cannot tell "
            "respondents apart. Leave it out of the model."
        )
