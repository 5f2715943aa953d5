"""Excel and OpenDocument workbooks, through calamine."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latentsurvey.data import layout
from latentsurvey.data.files import optional_reader, unpacked
from latentsurvey.data.labels import fold, label, listing
from latentsurvey.data.options import DataOptions
from latentsurvey.data.tables import Table
from latentsurvey.errors import InputError

_PREVIEW_ROWS = 200


def read_sheet(path: Path, options: DataOptions) -> Table:
    calamine = optional_reader("python_calamine", "excel", path)
    source = unpacked(path)
    with calamine.load_workbook(io.BytesIO(source) if isinstance(source, bytes) else source) as book:
        rows = _sheet(path, book, options.sheet).to_python(skip_empty_area=False)
    at = options.header - 1 if options.header else layout.header_row(path, rows[:_PREVIEW_ROWS])
    if at >= len(rows):
        raise InputError(f"`header` is {options.header}, but the sheet in {path} has {len(rows)} rows.")
    header = [label(cell) for cell in rows[at]]
    body = rows[at + 1 + (options.skip or 0) :]

    def read(names: Sequence[str]) -> pd.DataFrame:
        frame = pd.DataFrame({name: _column(body, header.index(name)) for name in names})
        frame = layout.without_padding(frame, options, lambda: np.array([not layout.filled(r) for r in body]))
        layout.check_all_rows_are_data(path, frame)
        return frame

    hint = f"The column names were taken from row {at + 1} of {path}; if that is wrong, set `header`."
    return Table(header, read, hint)


def _sheet(path: Path, book: Any, wanted: str | None) -> Any:
    names = book.sheet_names
    if wanted is not None:
        for name in names:
            if fold(name) == fold(wanted):
                return book.get_sheet_by_name(name)
        raise InputError(f"{path} has no `sheet` {wanted!r}. Its sheets are {listing(names)}.")
    used = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
    # A cover sheet or a sheet of notes is one column of text.
    tables = [sheet for sheet in used if sheet.width > 1 and sheet.height > 1] or used
    if len(tables) > 1:
        raise InputError(
            f"{path} has the sheets {listing(sheet.name for sheet in tables)}. Set `sheet` to one."
        )
    return tables[0] if tables else book.get_sheet_by_index(0)


def _column(rows: Sequence[Sequence[Any]], place: int) -> "pd.Series[Any]":
    cells = (row[place] for row in rows)
    return pd.Series([(cell.strip() or None) if isinstance(cell, str) else cell for cell in cells])
