"""What every reader returns, and the readers of data that is already typed: frames, Arrow and Parquet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd
import pyarrow as pa

from latentsurvey.data.codebook import FrameColumns, to_frame
from latentsurvey.data.files import unpacked
from latentsurvey.data.options import DataOptions


@dataclass(frozen=True)
class Table:
    """Data whose column names are known, and whose columns are read on request."""

    header: list[str]
    read: Callable[[Sequence[str]], pd.DataFrame]
    """Takes distinct names, spelled as in `header`, and gives a frame that has those columns."""
    hint: str = ""
    """What to check if a column is not in `header`."""


def from_pandas(frame: pd.DataFrame) -> Table:
    columns = FrameColumns(frame)
    return Table(columns.header.names, lambda names: to_frame({n: columns[n] for n in names}, frame.index))


def arrow_frame(table: pa.Table) -> pd.DataFrame:
    """The table as a frame that shares its memory."""
    return pd.DataFrame({name: _array(table[name]) for name in table.column_names}, copy=False)


def _array(column: pa.ChunkedArray) -> Any:
    # pandas cannot yet compute on string views, which Polars hands over.
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    if pa.types.is_dictionary(column.type):
        values = pa.large_string() if pa.types.is_string_view(column.type.value_type) else column.type.value_type
        return column.cast(pa.dictionary(pa.int32(), values, column.type.ordered)).to_pandas().array
    return pd.arrays.ArrowExtensionArray(column)


def from_arrow(table: pa.Table) -> Table:
    return Table(table.column_names, lambda names: arrow_frame(table.select(names)))


def from_polars(lazy: Any, polars: ModuleType) -> Table:
    header = lazy.collect_schema().names()

    def read(names: Sequence[str]) -> pd.DataFrame:
        # By position, since Polars takes some names for patterns.
        return arrow_frame(lazy.select(polars.nth([header.index(name) for name in names])).collect().to_arrow())

    return Table(header, read)


def read_parquet(path: Path, options: DataOptions) -> Table:
    from pyarrow import parquet

    source = unpacked(path)

    def opened() -> parquet.ParquetFile:
        return parquet.ParquetFile(pa.BufferReader(source) if isinstance(source, bytes) else source)

    def read(names: Sequence[str]) -> pd.DataFrame:
        with opened() as file:
            return arrow_frame(file.read(columns=list(names)))

    with opened() as file:
        return Table(file.schema_arrow.names, read)
