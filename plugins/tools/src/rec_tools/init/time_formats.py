"""The common ways to write a time that is not ISO 8601."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_tools.init.cells import Floats

_DATES = ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%b %d, %Y"]
_DATES += ["%d.%m.%y", "%d/%m/%y", "%m/%d/%y"]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_DIGITS = {"%Y%m%d": 8, "%y%m%d%H": 8, "%Y%m%d%H": 10, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
FORMATS = (*_DIGITS, "%Y%m%dT%H%M%S", *(date + clock for date in _DATES for clock in _CLOCKS))
_LENGTHS = {**_DIGITS, "%d.%m.%y": 8}  # 1.2.10 is a version.
_YEAR_1900, _YEAR_2100 = -2_208_988_800, 4_102_444_800


def seconds_in(text: pa.Array, pattern: str) -> Floats:
    """Since 1970, with NaN for what does not fit."""
    times = pc.strptime(text, pattern, "s", error_is_null=True)
    return np.asarray(times.cast(pa.int64()).cast(pa.float64()).fill_null(np.nan))


def fits(text: pa.Array, pattern: str) -> bool:
    if pattern in _LENGTHS and pc.not_equal(pc.binary_length(text), _LENGTHS[pattern]).true_count:
        return False
    seconds = seconds_in(text, pattern)
    return bool(((seconds >= _YEAR_1900) & (seconds < _YEAR_2100)).all())
