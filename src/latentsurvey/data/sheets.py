"""Excel and OpenDocument workbooks, through calamine."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from latentsurvey.data import layout
from latentsurvey.data.decimals import standard_numbers
from latentsurvey.data.files import format_suffix, optional_reader, unpacked
from latentsurvey.data.labels import fold, label, listing
from latentsurvey.data.options import DataOptions
from latentsurvey.data.tables import Table
from latentsurvey.errors import InputError

_PREVIEW_ROWS = 200


def read_sheet(path: Path, options: DataOptions) -> Table:
    calamine = optional_reader("python_calamine", "excel", path)
    source = unpacked(path)
    with calamine.load_workbook(io.BytesIO(source) if isinstance(source, bytes) else source) as book:
        sheet = _sheet(path, book, options.sheet)
    rows = sheet.to_python(skip_empty_area=False)
    at = options.header - 1 if options.header else layout.header_row(path, rows[:_PREVIEW_ROWS])
    if at >= len(rows):
        raise InputError(f"`header` is {options.header}, but the sheet in {path} has {len(rows)} rows.")
    header = [label(cell) for cell in rows[at]]
    start = at + 1 + (options.skip or 0)
    _fill_merged(rows, sheet.merged_cell_ranges or [], start)
    body = rows[start:]

    def read(names: Sequence[str]) -> pd.DataFrame:
        frame = pd.DataFrame({name: _typed_numbers(name, _column(body, header.index(name)), options) for name in names})
        frame = layout.without_padding(frame, options, lambda: np.array([not layout.filled(r) for r in body]))
        layout.check_all_rows_are_data(path, frame, _column(body, sheet.start[1]), options)
        return frame

    hint = f"The column names were taken from row {at + 1} of {path}; if that is wrong, set `header`."
    return Table(header, read, hint)


def _sheet(path: Path, book: Any, wanted: str | None) -> Any:
    names = [name for name in book.sheet_names if wanted is None or fold(name) == fold(wanted)]
    if not names:
        raise InputError(f"{path} has no `sheet` {wanted!r}. Its sheets are {listing(book.sheet_names)}.")
    merges = format_suffix(path) != ".ods"  # calamine cannot tell there
    sheets = [book.get_sheet_by_name(name, load_merged_cells=merges) for name in names]
    used = [sheet for sheet in sheets if sheet.height]
    # A cover sheet or a sheet of notes is one column of text.
    tables = [sheet for sheet in used if sheet.width > 1 and sheet.height > 1] or used or sheets[:1]
    if len(tables) > 1:
        raise InputError(f"{path} has the sheets {listing(sheet.name for sheet in tables)}. Set `sheet` to one.")
    return tables[0]


def _fill_merged(rows: list[list[Any]], ranges: Sequence[Any], first_data_row: int) -> None:
    """A table of counts often merges a run of equal answers, of which only the top cell holds the value."""
    for (top, left), (bottom, _) in ranges:
        if top >= first_data_row and left < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]


def _column(rows: Sequence[Sequence[Any]], place: int) -> "pd.Series[Any]":
    cells = (row[place] for row in rows)
    return pd.Series([(cell.strip() or None) if isinstance(cell, str) else cell for cell in cells])


def _typed_numbers(name: str, series: "pd.Series[Any]", options: DataOptions) -> "pd.Series[Any]":
    """Numbers stored as text are read as in a tab-separated file, which is how a sheet is pasted."""
    texts = [cell for cell in series.unique() if isinstance(cell, str)]
    if not texts:
        return series
    standard = standard_numbers(name, pa.array(texts), "\t", options.decimal).to_pylist()
    rewritten = dict(zip(texts, standard, strict=True))
    return series.map(lambda cell: rewritten.get(cell, cell))
