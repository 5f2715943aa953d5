"""Numbers that a text file writes with a decimal comma or with grouped thousands."""

import pyarrow as pa
import pyarrow.compute as pc

from latentsurvey.errors import InputError

_GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_SIGN = "[+\N{MINUS SIGN}-]?"
_EXPONENT = r"([eE][+-]?\d+)?"
_GROUPING = {".": f"[,{_GAPS}]", ",": f"[.{_GAPS}]"}


def _valid(texts: pa.Array, decimal: str) -> pa.Array:
    whole = rf"(\d+|[1-9]\d{{0,2}}({_GROUPING[decimal]}\d{{3}})+)"
    return pc.match_substring_regex(texts, rf"^{_SIGN}({whole}|{whole}?[{decimal}]\d+){_EXPONENT}$")


def _decimal_mark(name: str, marked: pa.Array, separator: str) -> str | None:
    """The mark under which all the column's numbers are well formed, or None to leave them as text."""
    possible = [mark for mark in ".," if pc.all(_valid(marked, mark)).as_py()]
    if len(possible) < 2:
        # In a comma-separated file "1,2" is more likely two ticked boxes.
        return None if not possible or possible == [separator] else possible[0]
    usual, other = ",." if separator == ";" else ".,"
    doubtful = marked.filter(pc.match_substring(marked, other))
    if len(doubtful):
        example = doubtful[0].as_py()
        raise InputError(
            f"In column {name!r}, {example!r} could be {example.replace(other, '')} or "
            f'{example.replace(",", ".")}. Set `decimal` to "." or ",", whichever marks decimals here.'
        )
    return usual


def standard_numbers(name: str, texts: pa.Array, separator: str, decimal: str | None) -> pa.Array:
    """The distinct texts of a column, with its numbers rewritten as Python writes them."""
    if decimal is None:
        pattern = rf"^{_SIGN}[\d.,{_GAPS}]*[.,{_GAPS}]\d+{_EXPONENT}$"
        marked = texts.filter(pc.match_substring_regex(texts, pattern))
        decimal = _decimal_mark(name, marked, separator) if len(marked) else None
    if decimal is None:
        return texts
    rewritten = pc.replace_substring(pc.replace_substring_regex(texts, _GROUPING[decimal], ""), decimal, ".")
    return pc.if_else(_valid(texts, decimal), rewritten, texts)
