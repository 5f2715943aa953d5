"""CSV and other delimited text as frames: cells tidied, numbers in standard form, stray rows refused.

What a cell means can depend on any other row. So one survey of all the blocks settles such matters before a
frame is handed out, and a file that is read whole is simply a single block.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from latentsurvey.data import layout
from latentsurvey.data.codebook import Column, Notes, to_frame
from latentsurvey.data.decimals import NumberStyle, rewritten
from latentsurvey.data.delimited import DelimitedFile
from latentsurvey.data.files import reading, wrong_encoding
from latentsurvey.data.options import DataOptions
from latentsurvey.data.strays import Block, StrayRows
from latentsurvey.data.tables import Blocks, Table, arrow_frame, joined
from latentsurvey.data.tally import Tally
from latentsurvey.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", "")


def read_text(path: Path, options: DataOptions) -> Table:
    file = DelimitedFile(path, options)
    hint = (
        f"The column names were taken from line {file.layout.header_line} of {path}, split at "
        f"{file.layout.separator!r}; if that is wrong, set `header` or `separator`."
    )
    return Table(
        file.layout.names,
        lambda names: _Columns(file, names).whole(),
        hint,
        lambda names, rows: _Columns(file, names).in_blocks(rows),
    )


def _value_type(column: pa.ChunkedArray) -> pa.DataType:
    return column.type.value_type if pa.types.is_dictionary(column.type) else column.type


def _trimmed(texts: pa.Array) -> pa.Array:
    # The parser sees no quotes in a cell that begins with a space.
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r'^\s+"(.*)"\s*$', r"\1"))


def _categorical(texts: pa.Array, places: NDArray[Any]) -> "pd.Categorical[str]":
    """Each row's entry in `texts`, which may repeat. An empty text, or the place -1, is no value."""
    distinct = pc.if_else(pc.equal(texts, ""), None, texts).dictionary_encode()
    # In NumPy and on narrow codes, this is several times quicker than Arrow's take and its conversion.
    dtype = np.int8 if len(texts) < 128 else np.int32
    codes = Tally(range(len(texts)), places.astype(dtype)).spread(distinct.indices.fill_null(-1).to_pylist(), dtype)
    return pd.Categorical.from_codes(codes, pd.Index(distinct.dictionary.to_pylist()), validate=False)


def _texts(series: "pd.Series[Any]") -> pa.Array:
    return pa.array(series.cat.categories.to_numpy(), pa.string())


class _Columns:
    """One reading of some of a file's columns."""

    def __init__(self, file: DelimitedFile, names: Sequence[str]) -> None:
        self._file, self._options = file, file.options
        self._places = {name: str(file.layout.names.index(name)) for name in names}
        # The outer columns show a row of totals and an unclosed quote.
        self._parsed = list(dict.fromkeys([*self._places.values(), file.places[0], file.places[-1]]))
        self._decimals: dict[str, str | None] = {}
        self._notes: dict[str, Notes] = {}

    def whole(self) -> pd.DataFrame:
        (block,) = self._tidied([self._file.table(self._parsed)])
        self._survey(lambda: [block])
        return self._finished(block.frame, self._places)

    def in_blocks(self, rows: int) -> Blocks:
        try:
            return self._typed_blocks(self._file.first_types(self._parsed), rows)
        except pa.ArrowInvalid:
            # A later cell does not fit, such as text in a column that began with numbers or with nothing.
            pass
        return self._typed_blocks(self._file.types(self._parsed), rows)

    def _typed_blocks(self, types: Mapping[str, pa.DataType], rows: int) -> Blocks:
        def blocks() -> Iterator[Block]:
            return self._tidied(joined(self._file.blocks(self._parsed, types), rows))

        def frames(names: Sequence[str], start: int, stop: int) -> Iterator[pd.DataFrame]:
            at = 0
            with reading(self._file.path, self._options.encoding):
                for frame, _ in blocks():
                    if max(start, at) < min(stop, at + len(frame)):
                        yield self._finished(frame.iloc[max(start - at, 0) : stop - at], names)
                    at += len(frame)
                    if at >= stop:
                        return

        total = self._survey(blocks)
        (empty,) = self._tidied([pa.schema(types).empty_table()])
        return Blocks(total, self._finished(empty.frame, self._places), frames)

    def _tidied(self, tables: Iterable[pa.Table]) -> Iterator[Block]:
        """Frames without spaces around text, with nulls for blanks and without rows of padding."""
        start = 0
        for table in tables:
            self._check_quotes_closed(table[self._file.places[-1]])
            frame = pd.DataFrame({name: self._tidy(table[at]) for name, at in self._places.items()}, copy=False)
            padding = functools.partial(self._is_padding, start, start + len(table))
            first = arrow_frame(table.select(self._file.places[:1])).iloc[:, 0]
            yield Block(layout.without_padding(frame, self._options, padding), first)
            start += len(table)

    def _tidy(self, column: pa.ChunkedArray) -> Any:
        if pa.types.is_binary(_value_type(column)):
            raise wrong_encoding(self._file.path, self._options.encoding)
        if not pa.types.is_string(_value_type(column)):
            return pd.arrays.ArrowExtensionArray(column)
        encoded = column.dictionary_encode().combine_chunks()
        return _categorical(_trimmed(encoded.dictionary), encoded.indices.to_numpy())

    @functools.cached_property
    def _padding(self) -> NDArray[np.intp]:
        return layout.padding(*self._file.bare_rows(), self._options)

    def _is_padding(self, start: int, stop: int) -> NDArray[np.bool_]:
        return np.isin(np.arange(start, stop), self._padding)

    def _survey(self, blocks: Callable[[], Iterable[Block]]) -> int:
        """Check the rows and count them, and settle how each column writes its numbers."""
        separator, decimal = self._file.layout.separator, self._options.decimal
        styles: dict[str, NumberStyle] = defaultdict(lambda: NumberStyle(separator, decimal))
        strays, fractions = StrayRows(self._file.path, self._options), []
        for block in blocks():
            strays.add(block)
            kinds = block.frame.dtypes
            fractions = [str(name) for name, kind in kinds.items() if kind.kind == "f"]
            for name in self._places:
                if isinstance(kinds[name], pd.CategoricalDtype):
                    styles[name].add(_texts(block.frame[name]))
        if separator == ";" and decimal is None and fractions:
            self._check_commas_are_decimal(fractions)
        self._decimals = {name: style.decimal(name) for name, style in styles.items()}
        self._notes = {name: Notes(numeric=style.only_numbers(name)) for name, style in styles.items()}
        strays.check(blocks)
        return strays.rows

    def _check_commas_are_decimal(self, names: Sequence[str]) -> None:
        """The parser took 1,234 for a fraction. Look at the text until a number such as 0,5 bears that out."""
        styles = {name: NumberStyle(";", None) for name in names}
        places = [self._places[name] for name in names]
        for block in self._file.blocks(places, dict.fromkeys(places, pa.string())):
            for name, style in styles.items():
                style.add(_trimmed(block[self._places[name]].unique()))
            styles = {name: style for name, style in styles.items() if not style.settled}
            if not styles:
                return
        for name, style in styles.items():
            style.decimal(name)

    def _finished(self, frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
        columns = {}
        for name in names:
            series = frame[name]
            if decimal := self._decimals.get(name):
                series = pd.Series(_categorical(rewritten(_texts(series), decimal), series.cat.codes.to_numpy()))
            columns[name] = Column(name, series, self._notes.get(name, Notes()))
        return to_frame(columns, frame.index)

    def _check_quotes_closed(self, last: pa.ChunkedArray) -> None:
        """An open quote in the last column swallows the rows below it without upsetting the parser."""
        if not pa.types.is_string(_value_type(last)):
            return
        last = last.cast(pa.string())
        separators = len(self._file.places) - 1
        for cell in last.filter(pc.match_substring(last, "\n")).to_pylist():
            first, *below = cell.splitlines()
            rest = [line for line in below if line]
            whole_rows = rest and all(line.count(self._file.layout.separator) == separators for line in rest)
            if whole_rows and (separators > 3 or len(rest) > 1):
                raise InputError(
                    f"A quote opens at {first[:60]!r} in {self._file.path} and is not closed on that line, so it "
                    f"swallows the {len(rest):,} rows below. Close it or delete it."
                )
