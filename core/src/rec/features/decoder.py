"""`fg_mode: none`: columns that already hold ids and numbers."""

import numpy as np

from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.columns import Column
from rec.features.encoder import default_vector, vectors
from rec.features.kernels import NOT_AN_INTEGER
from rec.features.outputs import FeatureData, feature_data
from rec.features.ragged import Ragged, sum_runs
from rec.features.text import Int64s, Lengths, Text, offsets_of
from rec.features.values import Numbers, Values, as_finite_float32, as_integers, show


class Decoder:
    """Reads one feature's encoded column. Nothing is bucketized, cut short or checked against its table."""

    def __init__(self, feature: BaseFeature, separator: str) -> None:
        self._spec = feature.spec
        self._separator = separator
        self._delimiter = feature.config.sequence_delim or ";"
        try:
            self._fill = self._read_fill(feature.config.fg_encoded_default_value)
        except RecError as error:
            raise RecError(error.what, where="fg_encoded_default_value") from None

    def decode(self, column: Column) -> FeatureData:
        if self._spec.is_sequence:
            return feature_data(self._spec, *self._decode_sequences(column))
        cells = column.cells(self._separator, strict=True)
        if self._spec.embedding is None:
            return feature_data(self._spec, self._dense(cells), None)
        is_scalar = not column.levels and not isinstance(column.values, Text)
        ids = Ragged(_ids(cells.values), cells.lengths)
        return feature_data(self._spec, ids.fill(self._fill[:1] if is_scalar else self._fill), None)

    def _decode_sequences(self, column: Column) -> tuple[Ragged[Numbers], Lengths]:
        items, lengths = column.sequences(self._delimiter, self._separator, strict=True)
        width = self._spec.value_dim
        if self._spec.embedding is None and width > 1 and len(column.levels) == 1 and items.is_flat:
            items, lengths = _regrouped(items, lengths, width)
        if self._spec.embedding is None:
            return self._fill_rows(self._dense(items), lengths)
        ids, lengths = self._fill_rows(Ragged(_ids(items.values), items.lengths), lengths)
        if width == 1 and not ids.is_flat:
            count = ids.lengths[np.argmax(ids.lengths != 1)]
            raise RecError(f"an item has {count} ids, but value_dim is 1", remedy="Set value_dim: 0.")
        return ids, lengths

    def _fill_rows(self, items: Ragged[Numbers], lengths: Lengths) -> tuple[Ragged[Numbers], Lengths]:
        """Give each row that has no item one that holds the fill."""
        if not len(self._fill) or lengths.all():
            return items, lengths
        empty = lengths == 0
        places = np.repeat(offsets_of(sum_runs(items.lengths, lengths))[:-1][empty], len(self._fill))
        values = np.insert(items.values, places, np.resize(self._fill, len(places)))
        rows = Ragged(items.lengths, lengths).fill(np.array([len(self._fill)], np.int32))
        return Ragged(values, rows.values), rows.lengths

    def _dense(self, cells: Ragged[Values]) -> Ragged[Numbers]:
        numbers = vectors(cells, self._spec.value_dim)
        floats = Ragged(as_finite_float32(numbers.values), numbers.lengths).fill(self._fill)
        if len(floats.values) < len(floats) * self._spec.value_dim:
            raise RecError("a value is null, NaN or empty", remedy="Set fg_encoded_default_value.")
        return floats

    def _read_fill(self, text: str) -> Numbers:
        if not text:
            return np.empty(0)
        words = text.split(self._separator)
        return _ids(Text.of(words)) if self._spec.embedding else default_vector(words, self._spec.value_dim)


def _ids(values: Values) -> Int64s:
    ids = as_integers(values)
    if ids is not values and ids.min(initial=0) == NOT_AN_INTEGER:
        remedy = "fg_mode: none takes encoded ids. For raw values, use fg_mode: dag."
        raise RecError(f"{show(values, ids.argmin())} is not an integer", remedy=remedy)
    return ids


def _regrouped(items: Ragged[Values], lengths: Lengths, width: int) -> tuple[Ragged[Values], Lengths]:
    """Read a row's flat list of numbers as items of `width`."""
    if (left_over := lengths % width).any():
        raise RecError(f"a row has {lengths[left_over.argmax()]} numbers, but value_dim is {width}")
    return Ragged(items.values, np.full(len(items) // width, width, np.int32)), lengths // width
