"""Coding the columns that sort respondents: groups and interviewers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from latentsurvey.data.answers import BLANKS, Answer, Answers, keys
from latentsurvey.data.codebook import Column
from latentsurvey.data.labels import Label, caseless, key, label, listing, natural, plain
from latentsurvey.data.levels import Levels
from latentsurvey.data.tally import tally
from latentsurvey.errors import InputError

MAX_LEVELS = 1_000_000


class FactorCoding(Levels):
    """The levels of a factor: an ordered categorical's in its order, and others sorted by code."""

    @cached_property
    def places(self) -> dict[Label, int] | None:
        """Each level's index by its code and by its key, or None if the levels have value labels.

        It is kept because a stream asks for it with every frame.
        """
        if any(text != label(code) for text, code in zip(self.labels, self.codes, strict=True)):
            return None
        places: dict[Label, int] = {code: at for at, code in enumerate(self.codes)}
        return places | {key(code): at for code, at in places.items() if isinstance(code, str)}


def too_many_levels(name: str) -> InputError:
    return InputError(
        f"Column {name!r} has over {MAX_LEVELS:,} distinct values, which is the limit for groups "
        "and random effects. Is it the respondent's id?"
    )


def learn_factor(column: Column) -> tuple[FactorCoding, NDArray[Any]]:
    """The levels that occur, and each row's level or -1."""
    if column.series.dtype.kind in "iu" and not column.notes.value_labels:
        return _learn_ids(column)
    answers = Answers(column, most=MAX_LEVELS, keep=_kept(column))
    if answers.too_many:
        raise too_many_levels(column.name)
    levels = [answer for answer in answers.all if answer.occurs]
    if not answers.tally.ordered:
        levels.sort(key=lambda level: natural(level.code))
    places = answers.spread(((one, at) for at, one in enumerate(levels)), np.int32)
    return FactorCoding.of(column.name, levels), places


def _learn_ids(column: Column) -> tuple[FactorCoding, NDArray[Any]]:
    """Whole numbers have no spellings to merge and no blanks, which saves most of the time for each level."""
    slots, distinct = pd.factorize(column.series, sort=True)
    if len(distinct) > MAX_LEVELS:
        raise too_many_levels(column.name)
    codes = distinct.to_numpy().tolist()
    return FactorCoding(name=column.name, labels=list(map(str, codes)), codes=codes), slots.astype(np.int32)


def _kept(column: Column) -> set[Label]:
    """Among names, NA is Namibia or North America. Among numbers it is R's empty cell."""
    if column.series.dtype.kind in "iufb":
        return set()
    named = any(isinstance(answer.code, str) for answer in Answers(column, most=MAX_LEVELS).all)
    return {"na"} if named else set()


def apply_factor(coding: FactorCoding, column: Column) -> NDArray[Any]:
    """Each row's level, or -1 if it has none or one that the fit did not see."""
    if not column.notes.value_labels and (places := coding.places) is not None:
        values = tally(column.name, column.series)
        known = [places[value] if value in places else _respelled(places, value) for value in values.values]
        return values.spread(known, np.int32)
    answers = Answers(column, keep=keys(code for code in coding.labels if code.isalpha()))
    given = [answer for answer in answers.all if answer.occurs]
    found = zip(given, coding.match(given), strict=True)
    return answers.spread(((answer, at) for answer, at in found if at is not None), np.int32)


def _respelled(places: dict[Label, int], value: Any) -> int:
    code = plain(value)
    return -1 if code in BLANKS else places.get(caseless(code), -1)


def declare_factor(name: str, levels: Sequence[Label]) -> FactorCoding:
    """A factor with the given levels, in the given order."""
    if len(keys(levels)) < len(levels):
        raise InputError(f"The levels of {name!r} ({listing(levels)}) hold one twice.")
    if len(levels) > MAX_LEVELS:
        raise InputError(f"{name!r} has {len(levels):,} levels, and the limit is {MAX_LEVELS:,}.")
    return FactorCoding.of(name, [Answer(plain(level), None) for level in levels])
