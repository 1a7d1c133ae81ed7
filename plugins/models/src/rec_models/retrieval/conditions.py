"""The conditions of a filter's `where`, and the items that meet them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec import RecError
from rec.task import ItemIndex, suggest
from rec_models.retrieval.item_table import ItemValues, Mask

Value = str | bool | int | float

_OPERATORS = ("min", "max", "not", "has")
_BETWEEN_PARTS = r"\s*[;|,]\s*"
_DECIMAL = r"^\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*$"


def checked_condition(condition: Any) -> Any:
    """A value, a list of values, or a mapping of operators, as plain data that JSON can hold."""
    if not isinstance(condition, Mapping):
        return checked_values(condition, may_be_null=True)
    if not condition:
        raise RecError("the condition is empty", remedy="Give min, max, not or has.")
    checked = {}
    for operator, operand in condition.items():
        if operator not in _OPERATORS:
            raise RecError(f"there is no condition {operator!r}", remedy=suggest(str(operator), _OPERATORS))
        is_bound = operator in ("min", "max")
        checked[operator] = _bound(operand) if is_bound else checked_values(operand, operator == "not")
    return checked


def checked_values(given: Any, may_be_null: bool = False) -> list[Any]:
    """One value or several, as a list."""
    if isinstance(given, pa.Array | pa.ChunkedArray):
        given = given.to_pylist()
    given = given.tolist() if hasattr(given, "tolist") else given
    values = list(given) if isinstance(given, list | tuple | set | frozenset | range) else [given]
    if set(map(type, values)) <= {str, int}:
        return values
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    values = [str(value) if isinstance(value, date) else value for value in values]
    for value in values:
        if not (isinstance(value, Value) or (may_be_null and value is None)):
            raise RecError(f"{repr(value)[:80]} is not a value", remedy="Give text, numbers, true or false.")
    return values


def as_ids(values: Sequence[Value]) -> pa.Array:
    """Values of mixed types as text, which an `ItemIndex` compares as it would the values themselves."""
    spelt = [np.format_float_positional(x, trim="-") if isinstance(x, float) else str(x) for x in values]
    return pa.array(spelt, pa.large_string())


def meeting(condition: Any, column: ItemValues, count: int) -> Mask:
    """Which of the `count` items meet a checked condition. One with several values needs one that does."""

    def having(words: Mask) -> Mask:
        items = np.zeros(count, np.bool_)
        items[column.items[words[column.codes]]] = True
        return items

    def equal_to(values: list[Any]) -> Mask:
        found = having(_among(column, [value for value in values if value is not None]))
        return found | ~having(np.ones(len(column.words), np.bool_)) if None in values else found

    if not isinstance(condition, Mapping):
        return equal_to(condition)
    met = np.ones(count, np.bool_)
    if bounds := {key: condition[key] for key in ("min", "max") if key in condition}:
        met &= having(_within(column, bounds))
    if "has" in condition:
        met &= having(_with_part(column, condition["has"]))
    if "not" in condition:
        met &= ~equal_to(condition["not"])
    return met


def _bound(given: Any) -> float | str:
    """A number, or a time as ISO text in UTC."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(given, bool) and not math.isnan(float(given)):
            return float(given)
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(str(given))
        return (time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time).isoformat()
    raise RecError(f"min and max take a number or a date, not {repr(given)[:80]}")


def _among(column: ItemValues, values: list[Value]) -> Mask:
    """Which of the column's words are one of these values."""
    words, found = np.zeros(len(column.words), np.bool_), column.index.find(as_ids(values))
    words[found[found >= 0]] = True
    if column.has_decimal_commas:
        words |= np.isin(column.numbers, [float(x) for x in values if type(x) in (int, float)])
    elif fractions := [x for x in values if isinstance(x, float) and not x.is_integer()]:
        # As ids, 9.5 and 9.50 would differ.
        is_decimal = pc.match_substring_regex(column.words, _DECIMAL)
        numbers = pc.utf8_trim_whitespace(pc.if_else(is_decimal, column.words, None)).cast(pa.float64())
        words |= np.isin(np.asarray(numbers), fractions)
    is_about_truth = any(isinstance(value, bool) for value in values)
    if is_about_truth and len(words) and column.index.find(pa.array([0, 1])).max() < 0:
        example = column.words[0].as_py()[:80]
        raise RecError(
            f"it holds values such as {example!r}, not true or false",
            remedy="Give the values that qualify, in quotes.",
        )
    return words


def _within(column: ItemValues, bounds: Mapping[str, float | str]) -> Mask:
    words = np.ones(len(column.words), np.bool_)
    for key, bound in bounds.items():
        values, limit = (
            (column.times, np.datetime64(bound)) if isinstance(bound, str) else (column.numbers, bound)
        )
        words &= np.greater_equal(values, limit) if key == "min" else np.less_equal(values, limit)
    return words


def _with_part(column: ItemValues, values: list[Value]) -> Mask:
    """Which words, such as `Action|Comedy`, have one of these values as a part."""
    parts, words = pc.split_pattern_regex(column.words, _BETWEEN_PARTS), np.zeros(len(column.words), np.bool_)
    is_wanted = ItemIndex(as_ids(values)).find(parts.flatten()) >= 0
    words[np.asarray(pc.list_parent_indices(parts))[is_wanted]] = True
    return words
