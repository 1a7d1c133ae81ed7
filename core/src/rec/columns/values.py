"""Flat values, and the one way in which each kind of them turns into another."""

from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec.columns import kernels
from rec.columns.text import Int64s, Mask, Text, compress
from rec.columns.typed_text import without_exponents
from rec.errors import RecError

Numbers = NDArray[Any]
"""int64, float32 or float64."""
Values = Text | Numbers
"""The flat values of a column: `Text`, or an array of int64, float32 or float64."""
Conventions = Literal["rec", "pyfg"]
"""How values become ids, and what a missing one becomes. `pyfg` gives exactly what TorchEasyRec does."""

_BOOLEANS = {"true": "1", "false": "0"}
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"


def show(values: Values, index: int | np.integer[Any]) -> str:
    """One value, as an error message quotes it."""
    shown = repr(values.item(int(index))) if isinstance(values, Text) else str(values[index])
    return shown if len(shown) <= 80 else f"{shown[:77]}..."


def compressed(values: Values, mask: Mask) -> Any:
    """The values that `mask` marks, of the same kind."""
    return values.compress(mask) if isinstance(values, Text) else compress(values, mask)


def is_present(values: Values) -> Mask:
    """Which values are neither NaN nor empty text."""
    return values.is_filled() if isinstance(values, Text) else ~np.isnan(values)


def as_text(values: Values, conventions: Conventions | None = None) -> Text:
    """Convert ids to their canonical text, so that `42`, `42.0` and `"42.0"` all become `42`.

    Under the conventions `rec`, three more rules apply. `true` and `false` in any case become `1` and `0`, as
    booleans do. A timestamp has the same text whether it was stored as text or typed. No float is written
    with an exponent.
    """
    if isinstance(values, Text):
        text = values.without_zero_fractions()
        return text.with_usual_timestamps().with_booleans_as_digits() if conventions == "rec" else text
    integers = as_integers(values)
    text = pa.array(integers).cast(pa.string())
    if values.dtype.kind == "f" and (others := integers == kernels.NOT_AN_INTEGER).any():
        floats = pa.array(values, mask=~others).cast(pa.string())
        text = pc.if_else(others, without_exponents(floats) if conventions == "rec" else floats, text)
    return Text.from_arrow(text)


def as_integers(values: Values, conventions: Conventions | None = None) -> Int64s:
    """Each value as an int64, or `NOT_AN_INTEGER`. Neither text nor integers pass through a float."""
    if isinstance(values, Text):
        text = values.with_booleans_as_digits() if conventions == "rec" else values
        return text.map(kernels.parse_integers)
    if values.dtype.kind == "i":
        return values
    whole = (np.floor(values) == values) & (np.abs(values) < 2.0**63)
    return np.where(whole, values, kernels.NOT_AN_INTEGER).astype(np.int64)


def as_numbers(values: Values) -> Numbers:
    """Parse text. Space around a number is ignored, and `true` and `false` are 1 and 0."""
    if not isinstance(values, Text):
        return values
    text = values.to_arrow().view(pa.large_string())
    try:
        numbers = text.cast(pa.float64())
    except (pa.ArrowInvalid, UnicodeDecodeError):
        text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
        for word, digit in _BOOLEANS.items():
            text = pc.if_else(pc.equal(text, word), digit, text)
        if (bad := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
            remedy = "Correct the value, or leave the cell empty."
            raise RecError(f"{show(values, bad)} is not a number", remedy=remedy) from None
        numbers = pc.ascii_ltrim(text, "+").cast(pa.float64())
    return np.asarray(numbers)


def as_numbers_with_gaps(values: Values) -> Numbers:
    """As `as_numbers`, with NaN for empty text."""
    if not isinstance(values, Text) or (filled := values.is_filled()).all():
        return as_numbers(values)
    numbers = np.full(len(values), np.nan)
    numbers[filled] = as_numbers(values.compress(filled))
    return numbers


def as_float32(numbers: Numbers) -> NDArray[np.float32]:
    """A copy in which what is too large has become infinite."""
    if numbers.dtype != np.float64:
        return numbers.astype(np.float32)
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def as_finite_float32(numbers: Numbers) -> NDArray[np.float32]:
    """A copy that is safe to give a model."""
    floats = as_float32(numbers)
    if numbers.dtype.kind == "f" and not (finite := np.isfinite(floats)).all():
        what = f"{show(numbers, finite.argmin())} is not a finite float32 number"
        raise RecError(what, remedy="Correct the value.")
    return floats
