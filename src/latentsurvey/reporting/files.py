"""Writing files so that a failure loses nothing, and a spreadsheet runs nothing."""

import itertools
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet

from latentsurvey.errors import InputError

# A spreadsheet takes a cell that begins like this for a formula, unless it is a plain number.
_FORMULA = re.compile(r"(?![+-]?[\d.]+(e[+-]?\d+)?$)[=+\-@\t\r]")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, which takes the place of `path` only once it is written whole."""
    temporary = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _write_csv(tables: Iterable[pd.DataFrame], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        for place, table in enumerate(tables):
            texts = table.select_dtypes(exclude=["number", "bool"])
            inert = {str(name): texts[name].astype("category").map(_inert, na_action="ignore") for name in texts}
            table.assign(**inert).rename(columns=_inert).to_csv(file, index=False, header=not place)


def _write_parquet(tables: Iterable[pd.DataFrame], path: Path) -> None:
    pieces = (pyarrow.Table.from_pandas(table, preserve_index=False) for table in tables)
    first = next(pieces)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        for piece in itertools.chain([first], pieces):
            writer.write_table(piece.cast(first.schema))


def write_table(tables: Iterable[pd.DataFrame], path: Path) -> None:
    """Write the pieces as Parquet or CSV, by the suffix. In CSV an apostrophe goes before a would-be formula."""
    writers = {".csv": _write_csv, ".parquet": _write_parquet}
    if path.suffix.lower() not in writers:
        raise InputError(f"{path} must end in .csv or .parquet.")
    with replacing(path) as temporary:
        writers[path.suffix.lower()](tables, temporary)
