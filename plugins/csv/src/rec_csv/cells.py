"""What the text of a column holds: guessed from its first rows, and checked on all of them."""

from collections.abc import Collection
from enum import StrEnum

import pyarrow as pa
import pyarrow.compute as pc

NULLS = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", r"\N", "?"]
"""No value, in a column that is not text."""
TRUE, FALSE = ["true", "True", "TRUE"], ["false", "False", "FALSE"]
EXACT_IN_FLOAT = 2**53

_INTEGER = r"^-?\d+$"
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
    cells = cells.filter(pc.invert(pc.is_in(cells, pa.array(NULLS))))
    if not len(cells):
        return Kind.BLANK
    if pc.all(pc.is_in(cells, pa.array(TRUE + FALSE))).as_py():
        return Kind.BOOLEAN
    distinct = cells.unique()
    if _count(distinct, _CODE) or _count(distinct, _SEVERAL_NUMBERS):
        return Kind.DIGITS
    if _count(distinct, _INTEGER) == len(distinct):
        return Kind.INTEGER
    if _count(distinct, _NUMBER) == len(distinct):
        return Kind.NUMBER
    return Kind.MOSTLY_NUMBERS if 2 * _count(cells, _NUMBER) > len(cells) else Kind.WORDS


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


def _count(cells: pa.Array, pattern: str) -> int:
    return int(pc.sum(pc.match_substring_regex(cells, pattern), min_count=0).as_py())
