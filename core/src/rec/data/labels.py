"""Labels and sample weights. Unlike a feature, neither has a default."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec.errors import RecError
from rec.features.columns import ArrowColumn, Column
from rec.features.text import Lengths, Text
from rec.features.values import Numbers, as_finite_float32, as_numbers, show


def read_labels(array: ArrowColumn, separator: str) -> tuple[Numbers, Lengths | None]:
    """Flat labels, and for lists how many each row has. Integers are int64, and all else float32."""
    column = Column.read(array)
    if not column.levels and isinstance(column.values, Text):
        _refuse_missing(column)
        column = _lists_in_text(column.values, separator) or column
    if len(column.levels) > 1:
        raise RecError("its lists are nested too deeply", remedy="Give a number or a list of numbers.")
    if column.levels and array.null_count:
        raise RecError("a list is null", remedy="Give an empty list for a row that has no labels.")
    numbers = _numbers(column)
    if numbers.dtype.kind == "f" or _holds_booleans(array.type):
        numbers = as_finite_float32(numbers)
    return numbers, column.levels[0] if column.levels else None


def read_weights(array: ArrowColumn) -> NDArray[np.float32]:
    column = Column.read(array)
    if column.levels:
        raise RecError("it holds lists", remedy="Give one number for each row.")
    weights = as_finite_float32(_numbers(column))
    if weights.min(initial=0) < 0:
        raise RecError(f"{show(weights, weights.argmin())} is negative", remedy="Give weights of 0 or more.")
    return weights


def _numbers(column: Column) -> Numbers:
    _refuse_missing(column)
    try:
        return as_numbers(column.values)
    except RecError as error:
        raise RecError(error.what, remedy="Give numbers, or true and false.") from None


def _refuse_missing(column: Column) -> None:
    if column.present is None:
        return
    if isinstance(column.values, Text):
        what = "null or empty"
    else:
        what = "null or NaN" if column.values.dtype.kind == "f" else "null"
    raise RecError(f"a value is {what}", remedy="Fill in or remove the rows that lack one.")


def _lists_in_text(text: Text, separator: str) -> Column | None:
    """Read `[1, 0]`, or numbers joined by `separator`."""
    if text.may_hold("["):
        rows = text.to_arrow().view(pa.large_string())
        if pc.all(pc.match_substring_regex(rows, r"^\[.*\]$")).as_py():
            return Column.of_text(*Text.from_arrow(pc.ascii_trim(rows, "[] ")).split(","))
    if text.may_hold(separator):
        parts, lengths = text.split(separator)
        if len(parts) > len(text):
            return Column.of_text(parts, lengths)
    return None


def _holds_booleans(kind: pa.DataType) -> bool:
    return _holds_booleans(kind.value_type) if hasattr(kind, "value_type") else pa.types.is_boolean(kind)
