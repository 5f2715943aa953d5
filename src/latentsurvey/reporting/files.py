"""Writing files so that a failure loses nothing, and a spreadsheet runs nothing."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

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


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write the columns as Parquet or CSV, by the suffix. In CSV an apostrophe goes before a would-be formula."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"{path} must end in .csv or .parquet.")
    with replacing(path) as temporary:
        if path.suffix.lower() == ".parquet":
            table.to_parquet(temporary, index=False)
            return
        table = table.copy(deep=False)
        for name in table.select_dtypes(exclude=["number", "bool"]):
            table[name] = table[name].astype("category").map(_inert, na_action="ignore")
        table.rename(columns=_inert).to_csv(temporary, index=False)
