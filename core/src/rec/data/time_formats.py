"""The common ways to write a time that is not ISO 8601."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_DATES = ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%b %d, %Y"]
_DATES += ["%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%Y.%m.%d", "%Y-%m-%d", "%d %b %Y", "%b %d %Y", "%d-%b-%y"]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_DIGITS = {"%Y%m%d": 8, "%y%m%d%H": 8, "%Y%m%d%H": 10, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
_FORMATS = (*_DIGITS, "%Y%m%dT%H%M%S", *(date + clock for date in _DATES for clock in _CLOCKS))
_LENGTHS = {**_DIGITS, "%d.%m.%y": 8}  # 1.2.10 is a version.
_YEAR_1900, _YEAR_2100 = -2_208_988_800, 4_102_444_800


def times_by_format(text: pa.Array, formats: Sequence[str] | None = None) -> dict[str, NDArray[np.float64]]:
    """Each `strptime` format that all of the text fits, with the seconds since 1970 that it gives.

    Unset, `formats` are the common ones. A null fits any, and gives NaN.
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
