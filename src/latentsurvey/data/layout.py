"""Where the table is in a typed file or a sheet: its separator, its header and the rows that are not data."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from latentsurvey.data.labels import fold, label, listing, plain
from latentsurvey.data.options import DataOptions
from latentsurvey.errors import InputError

# The comma comes last, and so loses a tie: it may be the decimal mark in a file that uses another.
_SEPARATORS = "\t;|,"
_FOOTER = re.compile(r"(grand )?(totals?|sum)\W*|(source|note)s?:.*")
_FOOTER_ROWS = 5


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


def without_padding(
    frame: pd.DataFrame, options: DataOptions, bare_rows: Callable[[], NDArray[np.bool_]]
) -> pd.DataFrame:
    """Drop the rows of empty cells that cannot be respondents.

    Among the data, such a row is a respondent with no answers and keeps its place. After the data it
    is a spreadsheet's padding, and in a table of counts or in long data it stands for nobody.

    Parameters
    ----------
    frame
        The columns that were read.
    options
    bare_rows
        Marks the rows that are empty in all the file's columns. It is called only if there may be some.
    """
    anywhere = options.counts is not None or options.long is not None
    candidates = frame if anywhere else frame.tail(1)
    if not candidates.isna().to_numpy().all(axis=1).any():
        return frame
    keep = ~bare_rows()
    if not anywhere:
        keep = np.logical_or.accumulate(keep[::-1])[::-1]
    return frame[keep].reset_index(drop=True)


def _lone_text(series: "pd.Series[Any]", row: int) -> bool:
    """Whether that row holds text that no other row of the column has."""
    cell = series.iloc[row]
    return isinstance(cell, str) and isinstance(plain(cell), str) and (series == cell).sum() == 1


def check_all_rows_are_data(
    path: Path, frame: pd.DataFrame, first_column: "pd.Series[Any]", options: DataOptions
) -> None:
    """Refuse a second header, a total or a footnote, which an item could take for an answer.

    `first_column` is the file's, whether or not the model uses it, since totals are named there.
    """
    texts = [series for _, series in frame.items() if series.dtype.kind in "OU"]
    # With few rows, a real first row may well be unlike all the others.
    if len(texts) > 1 and len(frame) > 20 and options.skip is None:
        top = frame.iloc[0].dropna()
        if len(top) > 1 and all(_lone_text(frame[name], 0) for name in top.index):
            raise InputError(
                f"The first row under the header of {path} ({listing(top, 3)}) looks like more header. "
                "Set `skip` to the number of such rows, or to 0 if it is data."
            )
    if len(texts) == frame.shape[1] > 1 and len(frame) > 2:
        named = np.array([series.isin([series.name]) for series in texts])
        if named.any() and (named == named[0]).all():
            raise InputError(f"{path} repeats its header in row {named[0].argmax() + 1} of the data. Delete it.")
    for series in [first_column, *texts]:
        end = [cell for cell in series.tail(_FOOTER_ROWS) if isinstance(cell, str) and cell.strip()]
        if end and len(frame) > 2 and _FOOTER.fullmatch(fold(end[-1])) and (series == end[-1]).sum() == 1:
            raise InputError(f"{path} ends in a total or a note ({end[-1][:80]!r}), not in data. Delete that row.")
