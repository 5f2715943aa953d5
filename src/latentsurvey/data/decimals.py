"""Numbers that a text file writes with a decimal comma or with grouped thousands."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from latentsurvey.data.answers import BLANKS, BLANKS_AMONG_NUMBERS
from latentsurvey.data.labels import NUMBER
from latentsurvey.errors import InputError

_GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_SIGN = "[+\N{MINUS SIGN}-]?"
_EXPONENT = r"([eE][+-]?\d+)?"
_GROUPING = {".": f"[,{_GAPS}]", ",": f"[.{_GAPS}]"}
_MARKED = rf"^{_SIGN}[\d.,{_GAPS}]*[.,{_GAPS}]\d+{_EXPONENT}$"
_BLANK = "|".join(map(re.escape, sorted(BLANKS | BLANKS_AMONG_NUMBERS)))
_PLAIN_OR_BLANK = f"^(\N{MINUS SIGN}?{NUMBER.pattern}|{_BLANK})$"


def _valid(texts: pa.Array, decimal: str) -> pa.Array:
    whole = rf"(\d+|[1-9]\d{{0,2}}({_GROUPING[decimal]}\d{{3}})+)"
    return pc.match_substring_regex(texts, rf"^{_SIGN}({whole}|{whole}?[{decimal}]\d+){_EXPONENT}$")


def looks_like_number(text: str) -> bool:
    """Whether the text is digits with decimal or grouping marks."""
    return re.match(_MARKED, text) is not None


class NumberStyle:
    """How one column writes its numbers, as shown by the texts added so far."""

    def __init__(self, separator: str, decimal: str | None) -> None:
        self._separator, self._stated = separator, decimal
        self._possible = [decimal] if decimal else [".", ","]
        self._marked = self._words = False
        self._doubtful: str | None = None

    def add(self, texts: pa.Array) -> None:
        is_marked = pc.match_substring_regex(texts, _MARKED)
        if not self._words:
            fine = pc.match_substring_regex(texts.filter(pc.invert(is_marked)), _PLAIN_OR_BLANK, ignore_case=True)
            self._words = not pc.all(fine, min_count=0).as_py()
        marked = texts.filter(is_marked)
        if not len(marked):
            return
        self._marked = True
        self._possible = [mark for mark in self._possible if pc.all(_valid(marked, mark)).as_py()]
        if self._doubtful is None and not self.settled:
            # Semicolons are used with either mark. Elsewhere a point is a decimal point.
            doubtful = marked.filter(pc.match_substring_regex(marked, "[.,]" if self._separator == ";" else ","))
            self._doubtful = doubtful[0].as_py() if len(doubtful) else None

    @property
    def settled(self) -> bool:
        return len(self._possible) < 2

    def decimal(self, name: str) -> str | None:
        """The mark under which all the column's numbers are well formed, or None to leave them as text."""
        if self._stated or not self._marked:
            return self._stated
        if self.settled:
            # In a comma-separated file "1,2" is more likely two ticked boxes.
            return None if self._possible in ([], [self._separator]) else self._possible[0]
        if example := self._doubtful:
            raise InputError(
                f"In column {name!r}, {example!r} could be {re.sub('[.,]', '', example)} or "
                f'{example.replace(",", ".")}. Set `decimal` to "." or ",", whichever marks decimals here.'
            )
        return "."

    def only_numbers(self, name: str) -> bool:
        """Whether every text is a number or a marker of an empty cell."""
        return not self._words and (not self._marked or self.decimal(name) in self._possible)


def rewritten(texts: pa.Array, decimal: str) -> pa.Array:
    """The texts, with the numbers among them written as Python writes them."""
    standard = pc.replace_substring(pc.replace_substring_regex(texts, _GROUPING[decimal], ""), decimal, ".")
    return pc.if_else(_valid(texts, decimal), standard, texts)
