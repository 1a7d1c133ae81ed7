"""Numbers as spreadsheets show them, which are easily taken for lists or for ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec_tools.init import cells
from rec_tools.init.profile import Column
from rec_tools.init.spelling import quoted

_GROUPED = r"[-+]?[1-9]\d{{0,2}}([{} '\x{{a0}}\x{{202f}}]\d{{3}})+"
_PLAIN = r"[-+]?\d*[.,]?\d+"
_WITH_GROUPS = _GROUPED.format(".,") + r"([.,]\d+)?"
_UNIT = r"\p{Zs}?(\p{Sc}|%|EUR|USD|GBP|CHF)\p{Zs}?"
_AMOUNT = rf"({_PLAIN}|{_WITH_GROUPS})"
_WITH_UNIT = rf"[-+(]?{_UNIT}{_AMOUNT}\)?|{_AMOUNT}{_UNIT}"


def decimal_mark(text: pa.Array) -> str | None:
    """Of a column of numbers with their thousands apart, if one such as `1.234,5` leaves no doubt."""
    filled = _filled(text)
    if _are(filled, _AMOUNT).all():
        for mark, other in (",.", ".,"):
            if _are(filled, rf"{_GROUPED.format(other)}[{mark}]\d+").any():
                return mark
    return None


def why_not_numbers(column: Column) -> str:
    """For a column of text that holds numbers with units or thousands. For any other, nothing."""
    filled = _filled(column.sample)
    if column.word is None or cells.is_list(column.type) or not len(filled):
        return ""
    if _are(filled, f"{_AMOUNT}|{_WITH_UNIT}").all():
        if (found := _are(filled, _WITH_UNIT)).any():
            return f"not read as numbers, because of the unit in {quoted(filled[found.argmax()].as_py())}"
        # In lists of ids with three digits, the first has three too.
        found = _are(filled, r"[-+]?\d\d?\D\d.*")
        if found.any() and _are(filled, rf"{_WITH_GROUPS}|[-+]?\d{{1,3}}").all():
            example = quoted(filled[found.argmax()].as_py())
            return f"not read as numbers such as {example}, unless the source's `decimal` is set"
    return ""


def _filled(text: pa.Array) -> pa.Array:
    return text.filter(pc.invert(pc.is_in(text, pa.array(cells.NULL_MARKS)))).drop_null()


def _are(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return cells.matches(text, f"^({pattern})$")
