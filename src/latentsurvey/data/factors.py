"""Coding the columns that sort respondents: groups and interviewers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentsurvey.data.answers import Answer, Answers, keys
from latentsurvey.data.codebook import Column
from latentsurvey.data.labels import Label, listing, natural, plain
from latentsurvey.data.levels import Levels, distinct_labels
from latentsurvey.errors import InputError

MAX_LEVELS = 1_000_000


class FactorCoding(Levels):
    """The levels of a factor: an ordered categorical's in its order, and others sorted by code."""


def _coding(name: str, levels: Sequence[Answer]) -> FactorCoding:
    return FactorCoding(name=name, labels=distinct_labels(levels), codes=[level.code for level in levels])


def learn_factor(column: Column) -> tuple[FactorCoding, NDArray[Any]]:
    """The levels that occur, and each row's level or -1."""
    answers = Answers(column, most=MAX_LEVELS, keep=_kept(column))
    if answers.too_many:
        raise InputError(
            f"Column {column.name!r} has {answers.too_many:,} distinct values, and the limit for groups "
            f"and random effects is {MAX_LEVELS:,} levels. Is it the respondent's id?"
        )
    levels = [answer for answer in answers.all if answer.occurs]
    if not answers.tally.ordered:
        levels.sort(key=lambda level: natural(level.code))
    return _coding(column.name, levels), answers.spread(((one, at) for at, one in enumerate(levels)), np.int32)


def _kept(column: Column) -> set[Label]:
    """Among names, NA is Namibia or North America. Among numbers it is R's empty cell."""
    if column.series.dtype.kind in "iufb":
        return set()
    named = any(isinstance(answer.code, str) for answer in Answers(column, most=MAX_LEVELS).all)
    return {"na"} if named else set()


def apply_factor(coding: FactorCoding, column: Column) -> NDArray[Any]:
    """Each row's level, or -1 if it has none or one that the fit did not see."""
    answers = Answers(column, keep=keys(code for code in coding.labels if code.isalpha()))
    given = [answer for answer in answers.all if answer.occurs]
    found = zip(given, coding.match(given), strict=True)
    return answers.spread(((answer, at) for answer, at in found if at is not None), np.int32)


def declare_factor(name: str, levels: Sequence[Label]) -> FactorCoding:
    """A factor with the given levels, in the given order."""
    if len(keys(levels)) < len(levels):
        raise InputError(f"The levels of {name!r} ({listing(levels)}) hold one twice.")
    if len(levels) > MAX_LEVELS:
        raise InputError(f"{name!r} has {len(levels):,} levels, and the limit is {MAX_LEVELS:,}.")
    return _coding(name, [Answer(plain(level), None) for level in levels])
