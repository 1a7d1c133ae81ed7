"""The steps that follow every operator: normalizer, default and bucketizer."""

import numpy as np

from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.id_range import IdRange
from rec.features.ragged import Ragged
from rec.features.text import Text
from rec.features.values import Numbers, Values, as_finite_float32, show


class Encoder:
    """Turns one feature's values into ids or float32 numbers."""

    def __init__(self, feature: BaseFeature, *, normalize: bool, training: bool) -> None:
        bucketizer = feature.bucketizer
        self._bucketizer = bucketizer
        self._gives_numbers = feature.gives_numbers
        self._value_dim = feature.spec.value_dim
        self._normalizer = feature.config.make_normalizer() if normalize else None
        self._range = (
            IdRange.of(feature, training=training) if bucketizer and not bucketizer.is_bounded else None
        )
        try:
            self._default = self._encode_default(feature.config.default, feature.config.separator)
        except RecError as error:
            raise RecError(error.what, where="default_value") from None

    def encode(self, cells: Ragged[Values]) -> tuple[Ragged[Numbers], int]:
        """The finished cells, and how many ids were outside the table."""
        cells = self._measurements(cells) if self._gives_numbers else cells.head(self._value_dim)
        encoded, strays = self._bucketize(cells.values), 0
        if self._range:
            encoded, strays = self._range.confine(encoded, cells.values)
        return Ragged(encoded, cells.lengths).fill(self._default), strays

    def _measurements(self, cells: Ragged[Values]) -> Ragged[Numbers]:
        numbers = vectors(cells, self._value_dim)
        if not self._normalizer:
            return numbers
        return Ragged(self._normalizer(numbers.values.astype(np.float64)), numbers.lengths)

    def _bucketize(self, values: Values) -> Numbers:
        if self._bucketizer:
            return self._bucketizer(values)
        assert not isinstance(values, Text)
        return as_finite_float32(values)

    def _encode_default(self, text: str, separator: str) -> Numbers:
        words = [word for word in text.split(separator) if word]
        if self._gives_numbers and (words or not self._bucketizer):
            return self._bucketize(default_vector(words or ["0"], self._value_dim))
        if not words:
            return np.empty(0, np.int64)
        written = Text.of(words[: self._value_dim or None])
        ids = self._bucketize(written)
        return IdRange(self._range.rows, None).confine(ids, written)[0] if self._range else ids


def vectors(cells: Ragged[Values], width: int) -> Ragged[Numbers]:
    """Cells as numbers, each of them empty or `width` long. A width of 0 allows any."""
    numbers = cells.to_numbers()
    is_full = len(numbers.values) == width * np.count_nonzero(numbers.lengths)
    if not width or (is_full and (width == 1 or numbers.lengths.max(initial=0) <= width)):
        return numbers
    cell = np.argmax((numbers.lengths != 0) & (numbers.lengths != width))
    first = show(numbers.values, numbers.offsets[cell])
    raise RecError(
        f"the cell that starts with {first} has {numbers.lengths[cell]} numbers, but value_dim is {width}",
        remedy="Check value_dim and separator. A null or NaN is not a number.",
    )


def default_vector(words: list[str], width: int) -> Numbers:
    """A default of `width` numbers, given in full or as one to repeat."""
    try:
        numbers = np.array([float(word) for word in words])
    except ValueError:
        raise RecError(f"{', '.join(map(repr, words))} is not made of numbers") from None
    if width and len(numbers) not in (1, width):
        raise RecError(f"it has {len(numbers)} numbers, but value_dim is {width}")
    return as_finite_float32(np.resize(numbers, width or len(numbers)))
