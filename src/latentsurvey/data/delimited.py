"""Parsing a CSV or other delimited file into Arrow tables with pyarrow, whole or block by block."""

import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from latentsurvey.data import layout
from latentsurvey.data.files import Utf8Source, open_bytes, wrong_encoding
from latentsurvey.data.labels import fold
from latentsurvey.data.options import DataOptions
from latentsurvey.errors import InputError

_PREVIEW_LINES = 200
_BLOCK_BYTES = 2**20


class DelimitedFile:
    """A file's cells. The header may hold a name twice, or none, so columns go by their place: "0", "1" and so on."""

    def __init__(self, path: Path, options: DataOptions) -> None:
        self.path, self.options = path, options
        with io.TextIOWrapper(open_bytes(path), encoding=options.encoding or "utf-8") as text:
            lines = list(itertools.islice(text, _PREVIEW_LINES + (options.header or 0) + (options.skip or 0)))
        if lines and "\0" in lines[0]:
            raise wrong_encoding(path, options.encoding)
        lines[:1] = [line.removeprefix("\N{BYTE ORDER MARK}") for line in lines[:1]]
        self.layout = layout.text_layout(path, lines, options)
        if not "".join(lines[self.layout.lines_before_data :]).strip() and len(lines) < _PREVIEW_LINES:
            raise InputError(f"{path} has a header but no rows.")
        self.places = [str(place) for place in range(len(self.layout.names))]
        verbatim = set(map(fold, options.text))
        self._verbatim = {str(at): pa.string() for at, name in enumerate(self.layout.names) if fold(name) in verbatim}
        self._source = Utf8Source(path, options.encoding)

    def table(self, places: Sequence[str], threads: bool = True) -> pa.Table:
        """The whole columns, each of the narrowest type that fits all its cells."""
        ragged: list[Any] = []
        try:
            with self._source.open() as stream:
                return csv.read_csv(
                    stream, convert_options=self._convert(places, self._verbatim), **self._settings(ragged, threads)
                )
        except pa.ArrowInvalid:
            if not ragged:
                raise
        if threads:
            # Only a single thread finds the first bad row and knows its number.
            return self.table(places, threads=False)
        raise self._ragged(ragged[0])

    def blocks(self, places: Sequence[str], types: Mapping[str, pa.DataType]) -> Iterator[pa.Table]:
        """The columns in small blocks. A cell that does not fit its column's type raises `pyarrow.ArrowInvalid`."""
        ragged: list[Any] = []
        convert = self._convert(places, types)
        try:
            # The reader's thread reads ahead, so the stream is left to close with it and not under it.
            for batch in csv.open_csv(self._source.open(), convert_options=convert, **self._settings(ragged, False)):
                yield pa.Table.from_batches([batch])
        except pa.ArrowInvalid:
            if not ragged:
                raise
            raise self._ragged(ragged[0]) from None

    def first_types(self, places: Sequence[str]) -> dict[str, pa.DataType]:
        """The types of the first block. If all the later cells fit them, they are those of `table`."""
        first = next(self.blocks(places, self._verbatim), None)
        return {place: pa.null() if first is None else first[place].type for place in places}

    def types(self, places: Sequence[str]) -> dict[str, pa.DataType]:
        """The types of `table`, from a pass that keeps one block's distinct cells for each type that it meets."""
        samples: dict[str, dict[pa.DataType, bytes]] = {place: {} for place in places}
        for block in self.blocks(places, dict.fromkeys(places, pa.binary())):
            for place in places:
                cells = pc.replace_substring(block[place].unique(), '"', '""').to_pylist()
                lines = b'"' + b'"\n"'.join(cells) + b'"\n'
                samples[place].setdefault(self._type_of(lines), lines)
        return {at: self._verbatim.get(at) or self._type_of(b"".join(samples[at].values())) for at in places}

    def _type_of(self, lines: bytes) -> pa.DataType:
        """Asking the parser itself keeps to its rules for what is a number or a date."""
        read = csv.ReadOptions(column_names=["0"], use_threads=False, block_size=len(lines) + 1)
        parse = csv.ParseOptions(newlines_in_values=True)
        return csv.read_csv(pa.BufferReader(lines), read, parse, self._convert(["0"], {}))["0"].type

    def bare_rows(self) -> tuple[NDArray[np.intp], int]:
        """The positions of the rows with nothing in any column, and the number of rows."""
        found, rows = [np.empty(0, np.intp)], 0
        for block in self.blocks(self.places, dict.fromkeys(self.places, pa.binary())):
            cells = pc.binary_join_element_wise(*block.columns, b"")
            found.append(rows + np.flatnonzero(pc.match_substring_regex(cells, r"^\s*$").to_numpy()))
            rows += len(block)
        return np.concatenate(found), rows

    def _convert(self, places: Sequence[str], types: Mapping[str, pa.DataType]) -> csv.ConvertOptions:
        return csv.ConvertOptions(
            include_columns=list(places),
            column_types=types,
            # Other markers may be answers ("None", "N/A"), which only the coding can tell.
            null_values=["", "NA"],
            # With 1 and 0 among these, a block of numbers would not show whether the column can be boolean.
            true_values=["True", "TRUE", "true"],
            false_values=["False", "FALSE", "false"],
            # The parser's threads find a text column's distinct values far sooner than we could afterwards.
            auto_dict_encode=True,
            auto_dict_max_cardinality=1000,
            decimal_point=self.options.decimal or ("," if self.layout.separator == ";" else "."),
        )

    def _settings(self, ragged: list[Any], threads: bool) -> dict[str, Any]:
        def on_ragged(row: Any) -> str:
            if not row.text.replace(self.layout.separator, "").strip("\x1a \t\N{NO-BREAK SPACE}"):
                return "skip"
            ragged.append(row)
            return "error"

        return {
            "read_options": csv.ReadOptions(
                column_names=self.places,
                skip_rows=self.layout.lines_before_data,
                use_threads=threads,
                block_size=_BLOCK_BYTES,
            ),
            "parse_options": csv.ParseOptions(
                delimiter=self.layout.separator, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
        }

    def _ragged(self, row: Any) -> InputError:
        return InputError(
            f"Row {row.number} of {self.path} has {row.actual_columns} cells where the header on line "
            f"{self.layout.header_line} has {row.expected_columns}: {row.text[:80]!r}. Delete the row if it "
            f"is a note, write out its empty cells, or put quotes around cells that hold "
            f"{self.layout.separator!r}. If the file was misread, set `separator` or `header`."
        )
