"""Where the table is in a typed file or a sheet: its separator, its header and its rows of padding."""

import csv
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from latentsurvey.data.labels import label
from latentsurvey.data.options import DataOptions
from latentsurvey.errors import InputError

# The comma comes last, and so loses a tie: it may be the decimal mark in a file that uses another.
_SEPARATORS = "\t;|,"


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    header_line: int
    """Counted from 1."""
    lines_before_data: int


def filled(row: Sequence[Any]) -> int:
    return sum(not isinstance(cell, str) or bool(cell.strip()) for cell in row)


def header_row(path: Path, rows: Sequence[Sequence[Any]]) -> int:
    """The first row that is more than half as full as the fullest. Titles and notes above it are not.

    A wrong guess is never silent, since the model's columns are then not found.
    """
    counts = [filled(row) for row in rows]
    if not any(counts):
        raise InputError(f"{path} is empty.")
    return next(at for at, count in enumerate(counts) if count > max(counts) / 2)


def _split(lines: Sequence[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The rows, and the line that each ends on."""
    # The csv module refuses long cells, and its limit is process-wide; this is only a preview.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows, ends = [], []
    try:
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error:
        pass
    return rows, ends


def _usual_width(rows: Sequence[Sequence[str]]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(widths.items(), key=lambda pair: pair[::-1], default=(1, 0))


def text_layout(path: Path, lines: Sequence[str], options: DataOptions) -> Layout:
    """The layout of a text file, from its first lines."""
    above = (options.header or 1) - 1
    if options.header and not "".join(lines[above : above + 1]).strip():
        raise InputError(f"`header` is {options.header}, but {path} has nothing on that line.")
    lines = lines[above:]
    separator = options.separator or max(_SEPARATORS, key=lambda mark: _usual_width(_split(lines, mark)[0])[1])
    rows, ends = _split(lines, separator)
    at = 0 if options.header else header_row(path, rows)
    last = min(at + (options.skip or 0), len(rows) - 1)
    line = above + (ends[at - 1] if at else 0) + 1
    body = [row for row in rows[last + 1 :] if filled(row)]
    return Layout(separator, _names(rows[at], body), line, above + ends[last])


def _names(header: Sequence[str], body: Sequence[Sequence[str]]) -> list[str]:
    """The header's names, fitted to the width of the rows where the difference has one reading."""
    names = [label(cell) for cell in header]
    widths = {len(row) for row in body}
    if len(widths) != 1:
        return names
    (width,) = widths
    if width <= len(names):
        return names if filled(names[width:]) else names[:width]
    if not any(filled(row[len(names) :]) for row in body):
        return names + [""] * (width - len(names))
    # R's write.table numbers the rows and gives that column no name.
    numbered = [row[0] for row in body] == [str(number + 1) for number in range(len(body))]
    return ["", *names] if numbered and width == len(names) + 1 else names


def _padding_anywhere(options: DataOptions) -> bool:
    return options.counts is not None or options.long is not None


def padding(bare: NDArray[np.intp], rows: int, options: DataOptions) -> NDArray[np.intp]:
    """Those of the `bare` rows, which are empty in all the file's columns, that cannot be respondents.

    Among the data, such a row is a respondent with no answers and keeps its place. After the data it
    is a spreadsheet's padding, and in a table of counts or in long data it stands for nobody.
    """
    return bare if _padding_anywhere(options) else bare[bare == np.arange(rows - len(bare), rows)]


def without_padding(
    frame: pd.DataFrame, options: DataOptions, is_padding: Callable[[], NDArray[np.bool_]]
) -> pd.DataFrame:
    """The frame without the rows that `is_padding` marks. That is costly, and is called only if there may be some."""
    candidates = frame if _padding_anywhere(options) else frame.tail(1)
    if not candidates.isna().to_numpy().all(axis=1).any():
        return frame
    return frame[~is_padding()].reset_index(drop=True)
