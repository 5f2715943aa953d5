"""Loading the columns that a model needs, from a file or a frame."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from latentsurvey.data import tables
from latentsurvey.data.codebook import FrameColumns, to_frame
from latentsurvey.data.columns import Header
from latentsurvey.data.options import DataOptions


def load(data: Any, options: DataOptions, choose: Callable[[list[str]], list[str]]) -> pd.DataFrame:
    """The chosen columns of a path, a pandas or Polars frame, or an Arrow table."""
    if isinstance(data, pd.DataFrame):
        table = tables.from_pandas(data)
    elif not isinstance(data, str | Path):
        table = tables.from_arrow(pa.table(data))
    elif str(data).endswith(".parquet"):
        table = tables.read_parquet(Path(data), options)
    else:
        from pyarrow import csv

        table = tables.from_arrow(csv.read_csv(data))
    header = Header(table.header)
    names = choose(list(table.header))
    frame = table.read(list(dict.fromkeys(header.names[header.place(name)] for name in names)))
    columns = FrameColumns(frame)
    return to_frame({name: columns[name] for name in names}, frame.index)
