"""From the JSON values of one column to Arrow, such that no value's meaning depends on its neighbours."""

import math
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate, chain
from types import NoneType
from typing import Any

import pyarrow as pa

import rec

_MOST_LEVELS = 2


def to_array(values: list[Any], separators: tuple[str, ...], level: int = 0) -> pa.Array:
    """`separators` say how to cut text that stands among lists."""
    types = set(map(type, values)) - {NoneType}
    if types <= {str}:
        return pa.array(values, pa.string())
    if list in types or dict in types:
        if level == _MOST_LEVELS:
            raise rec.RecError("its values are nested too deeply", remedy="Give at most lists of lists.")
        return _maps(values) if dict in types else _lists(values, separators, level)
    # Arrow refuses an integer that the type would not hold exactly.
    with suppress(pa.ArrowInvalid, OverflowError):
        if types == {int}:
            return pa.array(values, pa.int64())
        if types <= {int, float}:
            return pa.array(values, pa.float64())
    return pa.array(list(map(_as_text, values)), pa.string())


def _as_text(value: str | float | None) -> str | None:
    """Text that features read as they would read the value itself."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int) or (value.is_integer() and abs(value) < 2**63):
        return str(int(value))
    if math.isfinite(value):
        return f"{Decimal(repr(value)):f}"
    return None if math.isnan(value) else repr(value)


def _lists(values: list[Any], separators: tuple[str, ...], level: int) -> pa.Array:
    cells = [value if isinstance(value, list) else _as_list(value, separators) for value in values]
    inner = to_array(list(chain.from_iterable(cells)), separators[1:], level + 1)
    return pa.ListArray.from_arrays(_offsets(cells), inner)


def _as_list(value: str | float | None, separators: tuple[str, ...]) -> list[Any]:
    if _is_missing(value):
        return []
    if not isinstance(value, str):
        return [value]
    if not separators or separators[0] == "[]":
        raise rec.RecError("it mixes text and lists", remedy="Give lists throughout, or text throughout.")
    return value.split(separators[0])


def _maps(values: list[Any]) -> pa.Array:
    if not all(isinstance(value, dict) or _is_missing(value) for value in values):
        raise rec.RecError("it mixes objects and other values", remedy="Give objects throughout.")
    maps = [value if isinstance(value, dict) else {} for value in values]
    keys = pa.array(list(chain.from_iterable(maps)), pa.string())
    entries = to_array(list(chain.from_iterable(map(dict.values, maps))), (), _MOST_LEVELS)
    nulls = pa.array([not isinstance(value, dict) for value in values], pa.bool_())
    return pa.MapArray.from_arrays(_offsets(maps), keys, entries, mask=nulls)


def _is_missing(value: Any) -> bool:
    return value in (None, "", []) or value != value


def _offsets(cells: list[Any]) -> pa.Array:
    return pa.array(list(accumulate(map(len, cells), initial=0)), pa.int32())
