"""From ISO 8601 text and epoch numbers to local dates and times."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec.columns.kernels import NOT_AN_INTEGER
from rec.columns.text import Int64s, Text
from rec.columns.values import Values, as_integers, as_numbers, as_text, show
from rec.errors import RecError

Unit = Literal["s", "ms", "us", "ns"]

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1, _YEAR_1000, _YEAR_10000 = -62_135_596_800, -30_610_224_000, 253_402_300_800
_NUMBER = r"(?i)^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
_FRACTION = r"(:\d\d:\d\d)[.,]\d+"
_SPACED_OFFSET = r"(:\d\d) +(?:UTC|GMT)?(Z|[+-][\d:]+)(?: [A-Z]+)?$"
_NAMED_UTC = r"(:\d\d) *(?:UTC|GMT)$"
_OFFSET = r"[T ][\d:]+(Z|[+-][\d:]+)$"
_NAIVE, _UTC = pa.timestamp("us"), pa.timestamp("us", "UTC")


def wall_clock(values: Values, timezone: str, unit: Unit | None) -> Int64s:
    """Each value as the seconds from 1970-01-01 00:00 to its date and time in `timezone`.

    A date, or a time with no offset, is taken to be in that zone already.
    """
    if not isinstance(values, Text):
        return _local(_epoch_seconds(values, unit), timezone)
    if not unit:
        with suppress(pa.ArrowInvalid):  # Most columns have one form throughout, and need no regex.
            text = values.to_arrow().cast(pa.large_string())
            has_offset = len(text) and values.item(0)[10:].strip("T 0123456789:.")
            return _local(_parse(text, _UTC), timezone) if has_offset else _parse(text, _NAIVE)
    elif not np.any((integers := as_integers(values)) == NOT_AN_INTEGER):
        return wall_clock(integers, timezone, unit)
    return _of_mixed_text(values, timezone, unit)


def in_format(values: Values, pattern: str) -> Int64s:
    """As `wall_clock`, for dates and times that are written as the `strptime` pattern says."""
    text = as_text(values)
    cells = pc.ascii_trim_whitespace(text.to_arrow().view(pa.large_string()))
    times = pc.strptime(cells, pattern, "s", error_is_null=True)
    seconds: Int64s = np.asarray(times.cast(pa.int64()).fill_null(_YEAR_1))
    if (unfit := seconds < _YEAR_1000).any():  # %Y takes `24` for the year 24.
        what = f"{show(text, unfit.argmax())} is not a time of the form {pattern}"
        raise RecError(what, remedy="Check format.")
    return seconds


def _of_mixed_text(values: Text, timezone: str, unit: Unit | None) -> Int64s:
    text = pc.ascii_trim_whitespace(values.to_arrow().view(pa.large_string()))
    text = pc.replace_substring_regex(text, _FRACTION, r"\1")
    text = _with_iso_offsets(text)
    is_number = np.asarray(pc.match_substring_regex(text, _NUMBER))
    has_offset = np.asarray(pc.match_substring_regex(text, _OFFSET))
    is_naive = ~(is_number | has_offset)
    seconds = np.empty(len(text), np.int64)
    seconds[is_number] = _local(_epoch_seconds(Text.from_arrow(text.filter(is_number)), unit), timezone)
    seconds[has_offset] = _local(_parse_or_refuse(text.filter(has_offset), _UTC), timezone)
    seconds[is_naive] = _parse_or_refuse(text.filter(is_naive), _NAIVE)
    return seconds


def _with_iso_offsets(text: pa.Array) -> pa.Array:
    """Databases and languages end a time with ` UTC`, ` +0100` or ` +0000 UTC`, and Arrow reads none."""
    text = pc.replace_substring_regex(text, _SPACED_OFFSET, r"\1\2")
    return pc.replace_substring_regex(text, _NAMED_UTC, r"\1Z")


def _epoch_seconds(values: Values, unit: Unit | None) -> Int64s:
    if not len(values):
        return np.empty(0, np.int64)
    if not unit:
        remedy = "Set unit to s, ms, us or ns for a count since 1970, or write the time in ISO 8601."
        raise RecError(f"{show(values, 0)} is a number, and the feature has no unit", remedy=remedy)
    integers = as_integers(values)  # A count of nanoseconds does not survive a float.
    seconds = integers // _PER_SECOND[unit]
    if (fractional := integers == NOT_AN_INTEGER).any():
        floats = np.floor(as_numbers(values).astype(np.float64) / _PER_SECOND[unit])
        seconds = np.where(fractional, floats.clip(_YEAR_1 - 1, _YEAR_10000).astype(np.int64), seconds)
    if (outside := (seconds < _YEAR_1) | (seconds >= _YEAR_10000)).any():
        what = f"{show(values, outside.argmax())} {unit} since 1970 is outside the years 1 to 9999"
        raise RecError(what, remedy="Check unit.")
    return seconds


def _local(seconds: Int64s, timezone: str) -> Int64s:
    if timezone == "UTC":
        return seconds
    return np.asarray(pc.local_timestamp(pa.array(seconds, pa.timestamp("s", timezone))).cast(pa.int64()))


def _parse(text: pa.Array, kind: pa.DataType) -> Int64s:
    microseconds: Int64s = np.asarray(text.cast(kind).cast(pa.int64()))
    return microseconds // _PER_SECOND["us"]


def _parse_or_refuse(text: pa.Array, kind: pa.DataType) -> Int64s:
    """Arrow does not say which value it failed on, so halving finds it."""
    with suppress(pa.ArrowInvalid, UnicodeDecodeError):
        return _parse(text, kind)
    if half := len(text) // 2:
        return np.concatenate([_parse_or_refuse(part, kind) for part in (text[:half], text[half:])])
    raise RecError(
        f"{show(Text.from_arrow(text), 0)} is not a date or a time",
        remedy="Write it as 2024-03-31, 2024-03-31 14:05:00 or 2024-03-31T14:05:00+02:00, or set format.",
    )


_DATES = ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%b %d, %Y"]
_DATES += ["%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%Y.%m.%d", "%Y-%m-%d", "%d %b %Y", "%b %d %Y", "%d-%b-%y"]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_DIGITS = {"%Y%m%d": 8, "%y%m%d%H": 8, "%Y%m%d%H": 10, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
_FORMATS = (*_DIGITS, "%Y%m%dT%H%M%S", *(date + clock for date in _DATES for clock in _CLOCKS))
_LENGTHS = {**_DIGITS, "%d.%m.%y": 8}  # 1.2.10 is a version.
_YEAR_1900, _YEAR_2100 = -2_208_988_800, 4_102_444_800


def times_by_format(text: pa.Array, formats: Sequence[str] | None = None) -> dict[str, NDArray[np.float64]]:
    """Parse text as times with each `strptime` format that fits all of it.

    The result gives the seconds since 1970 for each such format. By default, `formats` is a list of common
    ones. A null fits any format, and gives NaN.
    """
    found = {}
    for pattern in _FORMATS if formats is None else formats:
        # Most formats fail on the first cell, which is far quicker.
        if _seconds(text[:1], pattern) is not None and (seconds := _seconds(text, pattern)) is not None:
            found[pattern] = seconds
    return found


def _seconds(text: pa.Array, pattern: str) -> NDArray[np.float64] | None:
    if pattern in _LENGTHS and pc.not_equal(pc.binary_length(text), _LENGTHS[pattern]).true_count:
        return None
    times = pc.strptime(text, pattern, "s", error_is_null=True)
    seconds = np.asarray(times.cast(pa.int64()).cast(pa.float64()).fill_null(np.nan))
    fitting = np.count_nonzero((seconds >= _YEAR_1900) & (seconds < _YEAR_2100))
    return seconds if fitting == len(text) - text.null_count else None
