"""What the text of a column holds, and numbers as people write them, such as with decimal commas."""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

NULLS = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", r"\N", "?"]
"""No value, in a column that is not text."""
TRUE, FALSE = ["true", "True", "TRUE"], ["false", "False", "FALSE"]
EXACT_IN_FLOAT = 2**53

_INTEGER = r"^-?\d+$"
_PLAIN_INTEGER = r"^(0|-?[1-9]\d{0,14})$"
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_CODE = r"^(0\d+|\+\d+|-?\d{16,})$"
_SEVERAL_NUMBERS = r"^[-+.\deE]*\d([\x00-\x20,;|:]+[-+.\deE]*)+$"


class Kind(StrEnum):
    BLANK = "blank"
    BOOLEAN = "boolean"
    INTEGER = "integer"
    NUMBER = "number"
    MOSTLY_NUMBERS = "mostly numbers"
    DIGITS = "digits"
    """Text that may stand among numbers, but that a number would not keep: `00123`, or `1;2`."""
    WORDS = "words"


def kind_of(cells: pa.Array) -> Kind:
    cells = pc.ascii_trim(cells, " \t")
    cells = cells.filter(pc.invert(pc.is_in(cells, _array(*NULLS))))
    if not len(cells):
        return Kind.BLANK
    if pc.all(pc.is_in(cells, _array(*TRUE, *FALSE))).as_py():
        return Kind.BOOLEAN
    distinct = cells.unique()
    if _count(distinct, _PLAIN_INTEGER) == len(distinct):  # The usual case takes one search, not three.
        return Kind.INTEGER
    if _count(distinct, _CODE) or _count(distinct, _SEVERAL_NUMBERS):
        return Kind.DIGITS
    if _count(distinct, _INTEGER) == len(distinct):
        return Kind.INTEGER
    if _count(distinct, _NUMBER) == len(distinct):
        return Kind.NUMBER
    return Kind.MOSTLY_NUMBERS if 2 * _count(cells, _NUMBER) > len(cells) else Kind.WORDS


_NULL_BYTES = frozenset(null.encode() for null in NULLS)
_OBVIOUS = {
    Kind.INTEGER: re.compile(rb"(?:(?:0|-?[1-9]\d{0,14})\n)+"),
    Kind.NUMBER: re.compile(rb"(?:(?:-?\d+(?:\.\d+(?:e-\d+)?|e-\d+)|0|-?[1-9]\d{0,14})\n)+"),
    Kind.WORDS: re.compile(rb"(?i)(?:(?!nan\n|inf\n|infinity\n|true\n|false\n|e[-+.\de])[a-z].*(?<!\s)\n)+"),
}


def obvious_kind(cells: Iterable[bytes]) -> Kind | None:
    """What `kind_of` would say, if the cells are all alike. For a few rows, Arrow's calls cost far more."""
    if not (distinct := set(cells) - _NULL_BYTES):
        return Kind.BLANK
    lines = b"\n".join(distinct) + b"\n"
    return next((kind for kind, pattern in _OBVIOUS.items() if pattern.fullmatch(lines)), None)


def type_of(kinds: Collection[Kind], *, saw_every_row: bool, may_be_ids: bool) -> pa.DataType | None:
    """The type of a column, given its kind in each file, or None if the files disagree.

    Later rows may differ from those seen, so whole numbers are read as floats, or as text if they may be ids.
    """
    found = set(kinds) - {Kind.BLANK}
    numbers = {Kind.INTEGER, Kind.NUMBER} if may_be_ids else {Kind.INTEGER, Kind.NUMBER, Kind.MOSTLY_NUMBERS}
    if found == {Kind.BOOLEAN} and (saw_every_row or not may_be_ids):
        return pa.bool_()
    if found == {Kind.INTEGER} and saw_every_row:
        return pa.int64()
    if found and found <= numbers:
        return pa.string() if may_be_ids and Kind.NUMBER not in found else pa.float64()
    if may_be_ids or Kind.DIGITS in found or not found & numbers:
        return pa.string()
    return None


def is_rounded(cells: pa.Array) -> pa.Array:
    """Which cells spell a whole number with more digits than a float keeps."""
    cells = pc.ascii_trim(cells, " \t")
    whole = pc.if_else(pc.match_substring_regex(cells, _INTEGER), cells, "0")
    return pc.greater_equal(pc.abs(whole.cast(pa.float64())), float(EXACT_IN_FLOAT))


@cache
def _array(*words: str) -> pa.Array:
    return pa.array(words)


def _count(cells: pa.Array, pattern: str) -> int:
    return int(_matches(cells, pattern).true_count)


DECIMAL_REMEDY = 'Say which mark is the decimal one: `decimal: ","` or `decimal: "."`.'

_MARKED = r"^[-+]?\d*{}\d+([eE][-+]?\d+)?$"
_MAY_BE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}([{} '\x{{a0}}\x{{202f}}]\d{{3}})+({}\d*)?$"
_FRACTION_ONLY = r"^-?0,\d|^-\d+,|,0\d+$"


class Notation(NamedTuple):
    decimal: str = "."
    has_groups: bool = False
    """Whether the other mark may stand between thousands."""

    def respell(self, cells: pa.Array) -> pa.Array:
        """Text in which numbers have a decimal point and nothing else, and what means no value is null."""
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(cells, _array(*NULLS)), None, cells)
        other = "," if self.decimal == "." else "."
        if self.has_groups:
            is_grouped = pc.match_substring_regex(cells, _GROUPED.format(other, re.escape(self.decimal)))
            joined = pc.replace_substring_regex(cells, rf"[^-+\d{self.decimal}]", "")
            cells = pc.if_else(is_grouped, joined, cells)
        if self.decimal == ",":
            # The marks change places, so that a point where none belongs is still no number.
            has_point = pc.match_substring(cells, ".")
            cells = pc.if_else(
                has_point, pc.replace_substring(cells, ".", ","), pc.replace_substring(cells, ",", ".")
            )
        return cells

    def parse(self, cells: pa.Array, kind: pa.DataType) -> pa.Array:
        """Parse numbers that Arrow's reader refuses. This is slower than that reader."""
        cells = pc.ascii_lower(self.respell(cells))
        for word, digit in (("true", "1"), ("false", "0")):
            cells = pc.if_else(pc.equal(cells, word), digit, cells)
        return cells.cast(kind)


def has_marks(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,' \xa0\u202f]*\d", cell.strip()) and re.search(r"\d\D", cell))


def detect_decimal(columns: Mapping[str, pa.Array], numbers: Collection[str], delimiter: str) -> str:
    """`columns` are all those sampled, and `numbers` those that are known or likely to be numbers.

    Elsewhere `1,5` may be two ids, which is unlikely where semicolons part the cells, or with `0,05`.
    """
    marks = {
        name: _sure_marks(cells) for name, cells in columns.items() if delimiter == ";" or name in numbers
    }
    found = set().union(*(marks[name] for name in numbers)) or set().union(*marks.values())
    return "," if found == {","} else "."


def shows_fractions(cells: pa.Array) -> bool:
    """Whether commas in it cannot well part ids."""
    return bool(_matches(cells, _FRACTION_ONLY).true_count)


def may_be_thousands(cells: pa.Array) -> bool:
    """Whether it holds numbers, and some such as `1,234` or `1.234,5`."""
    cells = Notation().respell(cells).drop_null()
    grouped = pc.or_(_matches(cells, _GROUPED.format(",", r"\.")), _matches(cells, _GROUPED.format(".", ",")))
    return bool(
        grouped.true_count and not pc.or_(grouped, _matches(cells, r"^[-+]?\d*[.,]?\d+$")).false_count
    )


def _sure_marks(cells: pa.Array) -> set[str]:
    cells = Notation().respell(cells).drop_null()
    if _matches(cells, r",.*,").true_count or 2 * _matches(cells, r"^[-+]?[\d.,]").true_count < len(cells):
        return set()
    cells = cells.filter(pc.invert(_matches(cells, _MAY_BE_THOUSANDS)))
    return {mark for mark in ".," if _matches(cells, _MARKED.format(re.escape(mark))).true_count}


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern)
