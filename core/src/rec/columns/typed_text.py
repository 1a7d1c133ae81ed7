"""The usual text of typed values, which does not depend on their unit, scale or time zone."""

from decimal import Decimal
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_FRACTION_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_SECONDS_PER_DAY = 86_400
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_UUID_DASHES = [8, 12, 16, 20]


def usual_form(array: pa.Array) -> pa.Array | None:
    """Plain text or numbers, for the types whose own cast would give one value several spellings."""
    kind, types = array.type, pa.types
    if isinstance(kind, pa.UuidType):
        return _uuid_text(array.storage)
    if isinstance(kind, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if types.is_timestamp(kind):
        return _timestamp_text(array)
    if types.is_time(kind):
        return _clock_text(array)
    if types.is_duration(kind):
        counts = array.cast(pa.int64()).cast(pa.decimal128(38, 0))
        return _decimal_text(counts.view(pa.decimal128(38, _FRACTION_DIGITS[kind.unit])))
    if types.is_decimal(kind):
        return _decimal_text(array)
    if types.is_float16(kind):
        return pa.array(_shortest_halves()).take(array.view(pa.uint16()))
    return None


def without_exponents(numbers: pa.Array) -> pa.Array:
    """The text `1.5e-7` becomes `0.00000015`."""
    has_exponent = pc.or_(pc.match_substring(numbers, "e"), pc.match_substring(numbers, "E")).fill_null(False)
    if not has_exponent.true_count:
        return numbers
    # Arrow writes an exponent only for very small or very large numbers, so these are few.
    distinct = numbers.filter(has_exponent).dictionary_encode()
    written_out = pa.array([f"{Decimal(text):f}" for text in distinct.dictionary.to_pylist()], numbers.type)
    return pc.replace_with_mask(numbers, has_exponent, written_out.take(distinct.indices))


def _decimal_text(array: pa.Array) -> pa.Array:
    text = without_exponents(array.cast(pa.string()))
    return pc.ascii_rtrim(pc.ascii_rtrim(text, "0"), ".") if array.type.scale > 0 else text


def _timestamp_text(array: pa.Array) -> pa.Array:
    """An instant is written in UTC. Midnight with no zone is a date, because pandas stores dates so."""
    unit = array.type.unit
    counts, per_second = np.asarray(array.view(pa.int64()).fill_null(0)), 10 ** _FRACTION_DIGITS[unit]
    clocks = array.view(pa.timestamp(unit))
    text = _clock_text(clocks if (counts % per_second).any() else clocks.cast(pa.timestamp("s")))
    if array.type.tz:
        return pc.binary_join_element_wise(text, "+00:00", "")
    is_date = counts % (_SECONDS_PER_DAY * per_second) == 0
    return pc.if_else(is_date, _without_last(text, len(" 00:00:00")), text) if is_date.any() else text


def _clock_text(array: pa.Array) -> pa.Array:
    """A fraction of a second has 3, 6 or 9 digits, as few as it needs."""
    digits = _FRACTION_DIGITS[array.type.unit]
    text = array.cast(pa.string())
    if not digits:
        return text
    counts = np.asarray(array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()).fill_null(0))
    shortest = text
    for zeros in range(3, digits + 1, 3):
        if (is_round := counts % 10**zeros == 0).any():
            point = zeros == digits
            shortest = pc.if_else(is_round, _without_last(text, zeros + point), shortest)
    return shortest


def _without_last(text: pa.Array, count: int) -> pa.Array:
    return pc.binary_slice(text.view(pa.binary()), 0, -count).view(pa.string())


def _uuid_text(array: pa.FixedSizeBinaryArray) -> pa.Array:
    if not len(array):
        return pa.array([], pa.string())
    octets = np.frombuffer(array.buffers()[1], np.uint8, 16 * len(array), 16 * array.offset)
    digits = _HEX_DIGITS[np.stack([octets >> 4, octets & 15], axis=1)].reshape(-1, 32)
    characters = np.insert(digits, _UUID_DASHES, ord("-"), axis=1)
    text = pa.Array.from_buffers(pa.binary(36), len(array), [None, pa.py_buffer(characters.tobytes())])
    return pc.if_else(array.is_valid(), text, None)


@cache
def _shortest_halves() -> NDArray[np.float32]:
    """By its bits, the float32 that is written as each float16 is: 5.2, and not 5.1992188."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        is_exact = ~np.isfinite(halves) | (np.floor(halves) == halves)
        return np.where(is_exact, halves.astype(np.float32), halves.astype(str).astype(np.float32))
