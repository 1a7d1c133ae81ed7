"""Labels and sample weights. Unlike a feature, neither has a default."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec.columns.column import ArrowColumn, Column
from rec.columns.text import Lengths, Text
from rec.columns.values import Conventions, Numbers, as_finite_float32, as_numbers, show
from rec.errors import RecError
from rec.features.item_index import id_keys

_WORDS = {"yes": "1", "no": "0"}
_OTHERS = "*"


def named_labels(
    array: ArrowColumn, values: Mapping[str, float], conventions: Conventions = "rec"
) -> pa.Array:
    """Map a column's values to the numbers that the job gives for them. Space around a value is ignored."""
    if _holds_booleans(array.type):
        array = array.cast(pa.string())
    is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
    spelling: Conventions = "pyfg" if is_text else conventions  # A message quotes text as it was written.
    text = pc.ascii_trim_whitespace(id_keys(array, spelling).view(pa.large_string()))
    keys = id_keys(text, conventions) if conventions == "rec" else text.view(pa.large_binary())
    indices = pc.index_in(keys, id_keys(pa.array([name.strip() for name in values]), conventions))
    if _OTHERS in values:
        indices = pc.coalesce(indices, pc.if_else(pc.equal(text, ""), None, list(values).index(_OTHERS)))
    if indices.null_count:
        raise RecError(
            f"{text[pc.index(indices.is_null(), True).as_py()].as_py()[:80]!r} is not in data.label_values",
            remedy=f'Add it there. "{_OTHERS}" stands for every other value but an empty one.',
        )
    are_whole = all(float(value).is_integer() for value in values.values())
    return (
        pa.array(values.values(), pa.float64()).cast(pa.int64() if are_whole else pa.float64()).take(indices)
    )


def read_labels(
    array: ArrowColumn, separator: str, conventions: Conventions = "rec"
) -> tuple[Numbers, Lengths | None]:
    """Read a column of labels as flat values and, if it holds lists, the length of each row's list.

    Integers become int64, and all other values float32.
    """
    column = Column.read(array, conventions)
    if not column.levels and isinstance(column.values, Text):
        _refuse_missing(column)
        column = _lists_in_text(column.values, separator) or column
    if len(column.levels) > 1:
        raise RecError("its lists are nested too deeply", remedy="Give a number or a list of numbers.")
    if column.levels and array.null_count:
        raise RecError("a list is null", remedy="Give an empty list for a row that has no labels.")
    numbers = _numbers(
        column, "Give numbers, true and false, or yes and no, or name the values in data.label_values."
    )
    if numbers.dtype.kind == "f" or _holds_booleans(array.type):
        numbers = as_finite_float32(numbers)
    return numbers, column.levels[0] if column.levels else None


def read_weights(array: ArrowColumn, conventions: Conventions = "rec") -> NDArray[np.float32]:
    column = Column.read(array, conventions)
    if column.levels:
        raise RecError("it holds lists", remedy="Give one number for each row.")
    weights = as_finite_float32(_numbers(column, "Give numbers."))
    if weights.min(initial=0) < 0:
        raise RecError(f"{show(weights, weights.argmin())} is negative", remedy="Give weights of 0 or more.")
    return weights


def _numbers(column: Column, remedy: str) -> Numbers:
    _refuse_missing(column)
    with suppress(RecError):
        return as_numbers(column.values)
    assert isinstance(column.values, Text)
    text = column.values.to_arrow().view(pa.large_string())
    indices = pc.index_in(pc.ascii_lower(pc.ascii_trim_whitespace(text)), pa.array(_WORDS, pa.large_string()))
    digits = pa.array(_WORDS.values(), pa.large_string()).take(indices)
    try:
        return as_numbers(Text.from_arrow(pc.coalesce(digits, text)))
    except RecError as error:
        raise RecError(error.what, remedy=remedy) from None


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


@dataclass(frozen=True)
class LabelRange:
    """The valid labels: from `low` to `high` inclusive, and only whole numbers if `whole` is set."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False

    def check(self, labels: NDArray[np.number]) -> None:
        wrong = (labels < self.low) | (labels > self.high)
        if self.whole and labels.dtype.kind == "f":
            wrong |= labels != np.floor(labels)
        if wrong.any():
            allowed = f"{'whole ' * self.whole}numbers from {self.low:g} to {self.high:g}"
            raise RecError(
                f"the label {labels[wrong][0]:g} is out of range",
                remedy=f"The job's loss takes {allowed}. Correct the labels, or choose another loss.",
            )
