"""Loading the columns that a model needs, from a file or a frame."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from latentsurvey.data import rfiles, sheets, statfiles, tables, text
from latentsurvey.data.codebook import Column, FrameColumns, to_frame
from latentsurvey.data.columns import Header, UnknownColumnError
from latentsurvey.data.files import format_suffix, reading
from latentsurvey.data.indicators import with_indicators
from latentsurvey.data.long import widen
from latentsurvey.data.options import DataOptions
from latentsurvey.data.tables import Table
from latentsurvey.errors import InputError

_READERS: dict[str, Callable[[Path, DataOptions], Table]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".dat", ""], text.read_text),
    **dict.fromkeys([".parquet", ".pq"], tables.read_parquet),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], sheets.read_sheet),
    **dict.fromkeys(statfiles.READERS, statfiles.read_statfile),
    **dict.fromkeys([".rds", ".rda", ".rdata"], rfiles.read_r),
}


def load(data: Any, options: DataOptions, choose: Callable[[list[str]], list[str]]) -> pd.DataFrame:
    """The columns that a model needs, in the user's own codes.

    Parameters
    ----------
    data
        A path, a pandas or Polars frame, or an Arrow table. It is not changed.
    options
    choose
        Called once with the column names, after long data is widened and with the indicators included.
        It returns the names to load. With long data these may include items that have no row, which
        come back empty, since a few respondents to score need not have been asked every item.

    Returns
    -------
    pandas.DataFrame
        One row per respondent, on a pandas input's index or on the ids of long data. Value labels travel
        in its `attrs`, for `coding.learn` and `coding.apply`.
    """
    table = _open(data, options)
    try:
        if options.long is not None:
            table = widen(table, options.long)
        return _chosen(with_indicators(table, options), choose, absent_is_empty=options.long is not None)
    except UnknownColumnError as error:
        raise InputError(f"{error} {table.hint}".strip()) from None


def _chosen(table: Table, choose: Callable[[list[str]], list[str]], absent_is_empty: bool) -> pd.DataFrame:
    header = Header(table.header)
    names = choose(list(table.header))
    present = [name for name in names if name in header or not absent_is_empty] or names
    spelled = {name: header.names[header.place(name)] for name in present}
    frame = table.read(list(dict.fromkeys(spelled.values())))
    read = FrameColumns(frame)
    columns = {
        name: read[spelled[name]].without_declared_missing()
        if name in spelled
        else Column(name, pd.Series(np.full(len(frame), np.nan)))
        for name in names
    }
    return to_frame(columns, frame.index)


def _open(data: Any, options: DataOptions) -> Table:
    if isinstance(data, str | os.PathLike):
        return _open_file(Path(data).expanduser(), options)
    if isinstance(data, pd.DataFrame):
        return tables.from_pandas(data)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return tables.from_arrow(pa.table(data))
    # Whoever has a Polars frame has imported Polars.
    if (polars := sys.modules.get("polars")) and isinstance(data, polars.DataFrame | polars.LazyFrame):
        return tables.from_polars(data.lazy(), polars)
    raise InputError(
        f"The data must be a path, a pandas or Polars frame or an Arrow table, not {type(data).__name__}. "
        "pandas.DataFrame(data) makes a frame of an array or a dict."
    )


def _open_file(path: Path, options: DataOptions) -> Table:
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a data file." if path.is_dir() else f"There is no file {path}.")
    with reading(path, options.encoding):
        suffix = format_suffix(path)
        if suffix not in _READERS:
            raise InputError(f"{path} has no known format. The formats are {' '.join(filter(None, _READERS))}.")
        table = _READERS[suffix](path, options)

    def read(names: Sequence[str]) -> pd.DataFrame:
        with reading(path, options.encoding):
            return table.read(names)

    return Table(table.header, read, table.hint)
