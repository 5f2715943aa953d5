"""CSV and other delimited text, through pyarrow's reader."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from latentsurvey.data import layout
from latentsurvey.data.decimals import standard_numbers
from latentsurvey.data.files import open_bytes, wrong_encoding
from latentsurvey.data.options import DataOptions
from latentsurvey.data.tables import Table, arrow_frame
from latentsurvey.data.tally import Tally
from latentsurvey.errors import InputError

_PREVIEW_LINES = 200


def read_text(path: Path, options: DataOptions) -> Table:
    file = _TextFile(path, options)
    hint = (
        f"The column names were taken from line {file.layout.header_line} of {path}, split at "
        f"{file.layout.separator!r}; if that is wrong, set `header` or `separator`."
    )
    return Table(file.layout.names, file.read, hint)


def _value_type(column: pa.ChunkedArray) -> pa.DataType:
    return column.type.value_type if pa.types.is_dictionary(column.type) else column.type


class _TextFile:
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
        # The header may hold a name twice, or none, so the parser knows columns by position.
        self._places = [str(place) for place in range(len(self.layout.names))]

    def read(self, names: Sequence[str]) -> pd.DataFrame:
        places = {name: str(self.layout.names.index(name)) for name in names}
        convert = csv.ConvertOptions(
            # The outer columns show a row of totals and an unclosed quote.
            include_columns=list(dict.fromkeys([*places.values(), self._places[0], self._places[-1]])),
            # Other markers may be answers ("None", "N/A"), which only the coding can tell.
            null_values=["", "NA"],
            # The parser's threads find a text column's distinct values far sooner than we could afterwards.
            auto_dict_encode=True,
            auto_dict_max_cardinality=1000,
            decimal_point=self.options.decimal or ("," if self.layout.separator == ";" else "."),
        )
        table = self._parse(convert)
        self._check_quotes_closed(table[self._places[-1]])
        frame = pd.DataFrame({name: self._tidy(name, table[at]) for name, at in places.items()}, copy=False)
        frame = layout.without_padding(frame, self.options, self._bare_rows)
        first = arrow_frame(table.select([self._places[0]])).iloc[:, 0]
        layout.check_all_rows_are_data(self.path, frame, first, self.options)
        return frame

    def _settings(self, ragged: list[Any], threads: bool) -> dict[str, Any]:
        def on_ragged(row: Any) -> str:
            if not row.text.replace(self.layout.separator, "").strip("\x1a \t\N{NO-BREAK SPACE}"):
                return "skip"
            ragged.append(row)
            return "error"

        return {
            "read_options": csv.ReadOptions(
                column_names=self._places,
                skip_rows=self.layout.lines_before_data,
                encoding=self.options.encoding or "utf8",
                use_threads=threads,
            ),
            "parse_options": csv.ParseOptions(
                delimiter=self.layout.separator, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
        }

    def _parse(self, convert: csv.ConvertOptions, threads: bool = True) -> pa.Table:
        ragged: list[Any] = []
        try:
            with open_bytes(self.path) as stream:
                return csv.read_csv(stream, convert_options=convert, **self._settings(ragged, threads))
        except pa.ArrowInvalid:
            if not ragged:
                raise
        if threads:
            # Only a single thread finds the first bad row and knows its number.
            return self._parse(convert, threads=False)
        row = ragged[0]
        raise InputError(
            f"Row {row.number} of {self.path} has {row.actual_columns} cells where the header on line "
            f"{self.layout.header_line} has {row.expected_columns}: {row.text[:80]!r}. Delete the row if it "
            f"is a note, write out its empty cells, or put quotes around cells that hold "
            f"{self.layout.separator!r}. If the file was misread, set `separator` or `header`."
        )

    def _bare_rows(self) -> NDArray[np.bool_]:
        """The rows with nothing in any column, found block by block so that a wide file is never held."""
        convert = csv.ConvertOptions(column_types=dict.fromkeys(self._places, pa.binary()))
        blocks = []
        with open_bytes(self.path) as stream:
            for batch in csv.open_csv(stream, convert_options=convert, **self._settings([], threads=False)):
                joined = pc.binary_join_element_wise(*batch.columns, b"")
                blocks.append(pc.match_substring_regex(joined, r"^\s*$").to_numpy(zero_copy_only=False))
        return np.concatenate(blocks)

    def _check_quotes_closed(self, last: pa.ChunkedArray) -> None:
        """An open quote in the last column swallows the rows below it without upsetting the parser."""
        if not pa.types.is_string(_value_type(last)):
            return
        last = last.cast(pa.string())
        separators = len(self._places) - 1
        for cell in last.filter(pc.match_substring(last, "\n")).to_pylist():
            first, *below = cell.splitlines()
            rest = [line for line in below if line]
            whole_rows = rest and all(line.count(self.layout.separator) == separators for line in rest)
            if whole_rows and (separators > 3 or len(rest) > 1):
                raise InputError(
                    f"A quote opens at {first[:60]!r} in {self.path} and is not closed on that line, so it "
                    f"swallows the {len(rest):,} rows below. Close it or delete it."
                )

    def _tidy(self, name: str, column: pa.ChunkedArray) -> Any:
        """A text column without padding, with nulls for blanks and with its numbers in standard form."""
        if pa.types.is_binary(_value_type(column)):
            raise wrong_encoding(self.path, self.options.encoding)
        if not pa.types.is_string(_value_type(column)):
            return pd.arrays.ArrowExtensionArray(column)
        encoded = column.dictionary_encode().combine_chunks()
        # The parser sees no quotes in a cell that begins with a space.
        texts = pc.replace_substring_regex(encoded.dictionary, r'^\s+"(.*)"\s*$', r"\1")
        texts = pc.utf8_trim_whitespace(texts)
        texts = standard_numbers(name, texts, self.layout.separator, self.options.decimal)
        tidied = pc.if_else(pc.equal(texts, ""), None, texts).dictionary_encode()
        # In NumPy and on narrow codes, this is several times quicker than Arrow's take and its conversion.
        dtype = np.int8 if len(texts) < 128 else np.int32
        spellings = Tally(range(len(texts)), encoded.indices.to_numpy().astype(dtype))
        codes = spellings.spread(tidied.indices.fill_null(-1).to_pylist(), dtype)
        return pd.Categorical.from_codes(codes, pd.Index(tidied.dictionary.to_pylist()), validate=False)
