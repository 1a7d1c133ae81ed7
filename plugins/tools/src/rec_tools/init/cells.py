"""Columns of any type as text, and the numbers and times that text may hold."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.int64]

LIST_SEPARATOR = "\x1d"
NULL_MARKS = ["NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", r"\N", "?"]
"""What a reader of text takes for null in a column of numbers."""
NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def is_usable(kind: pa.DataType) -> bool:
    """Whether its cells are single values, or lists of them."""
    return not pa.types.is_nested(kind.value_type if is_list(kind) else kind)


def as_text(cells: pa.Array) -> pa.Array:
    """The cells as trimmed text, with null for an empty cell or a NaN. The values of a list are joined."""
    if is_list(cells.type):
        lengths = np.asarray(pc.list_value_length(cells).fill_null(0))
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        lists = pa.LargeListArray.from_arrays(offsets, as_text(cells.flatten()).fill_null(""))
        cells = pc.binary_join(lists, pa.scalar(LIST_SEPARATOR, pa.large_string()))
    try:
        text = cells.cast(pa.large_string())
    except pa.ArrowInvalid:  # Bytes that are not UTF-8 can still be ids.
        text = cells.cast(pa.large_binary())
        text = pa.array([cell and cell.hex() + "h" for cell in text.to_pylist()], pa.large_string())
    text = pc.ascii_trim(text, " \t\r\n")
    return pc.if_else(pc.is_in(text, pa.array(["", "nan", "NaN", "NAN"])), None, text)


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def as_numbers(text: pa.Array) -> Floats:
    """The text as numbers, with NaN where a cell holds none."""
    numbers = pc.if_else(matches(text, NUMBER), pc.ascii_ltrim(text, "+"), None).cast(pa.float64())
    return np.asarray(numbers.fill_null(np.nan))


def as_seconds(text: pa.Array) -> Floats | None:
    """The text as seconds since 1970, with NaN for null. None unless every cell is ISO 8601."""
    if not matches(text.drop_null()[:1], r"^\d{4}-\d\d-\d\d").all():  # Failing on every cell is slow.
        return None
    text = pc.replace_substring_regex(text, r"(:\d\d:\d\d)[.,]\d+", r"\1")
    text = pc.replace_substring_regex(text, r"(:\d\d) +(?:UTC|GMT)?(Z|[+-][\d:]+)(?: [A-Z]+)?$", r"\1\2")
    text = pc.replace_substring_regex(text, r"(:\d\d) *(?:UTC|GMT)$", r"\1Z")
    has_offset = matches(text, r"[T ][\d:]+(Z|[+-][\d:]+)$")
    seconds = np.empty(len(text))
    for rows, kind in ((has_offset, pa.timestamp("s", "UTC")), (~has_offset, pa.timestamp("s"))):
        try:
            times = text.filter(rows).cast(kind)
        except pa.ArrowInvalid:
            return None
        seconds[rows] = times.cast(pa.int64()).cast(pa.float64()).fill_null(np.nan)
    return seconds


def as_codes(text: pa.Array) -> Codes:
    """Number the distinct cells from 0. Null counts as a value."""
    return np.asarray(text.dictionary_encode(null_encoding="encode").indices, np.int64)
