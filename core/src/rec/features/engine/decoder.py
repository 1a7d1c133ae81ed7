"""`fg_mode: none`: columns that already hold ids and numbers."""

import numpy as np

from rec.columns.column import Column, Gaps
from rec.columns.kernels import NOT_AN_INTEGER
from rec.columns.ragged import Ragged, ones, sum_runs
from rec.columns.rows import RowCells
from rec.columns.text import Int64s, Lengths, Mask, Text, offsets_of
from rec.columns.values import Numbers, Values, as_integers, as_numbers, show
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.engine.encoder import Encoder, default_vector, dense_numbers, vectors
from rec.features.operators.pairs import with_weights, without_weights


class Decoder:
    """Reads one feature's encoded column. Nothing is bucketized, cut short or checked against its table."""

    def __init__(self, feature: BaseFeature, separator: str) -> None:
        config = feature.config
        self._spec = feature.spec
        self._separator = separator
        self._delimiter = config.sequence_delim or ";"
        self._is_scalable = feature.is_scalable
        self._items_from_values = feature.items_from_values
        try:
            self._written_fill = self._read_fill(config.fg_encoded_default_value)
        except RecError as error:
            raise RecError(error.what, where="fg_encoded_default_value") from None
        stays_empty = self._spec.is_sequence and feature.keeps_missing
        takes_default = config.use_mask and not config.fg_encoded_default_value and not stays_empty
        self._encoder = Encoder(feature, normalize=False, training=True) if takes_default else None

    @property
    def fill(self) -> Numbers:
        """A masked row needs one, so a feature with `use_mask` falls back on its generated default."""
        return as_numbers(self._encoder.default) if self._encoder else self._written_fill

    def decode(self, column: Column, mask: Mask | None) -> RowCells:
        """The rows that `mask` marks are taken as null."""
        gaps: Gaps = "keep" if self._spec.marks_missing else "refuse"
        if self._spec.is_sequence:
            rows = column.sequences(self._delimiter, self._separator, gaps=gaps)
        else:
            rows = RowCells(column.cells(self._separator, gaps=gaps))
        cells, items = rows if mask is None else rows.nulled(mask)
        if self._spec.is_weighted:
            return RowCells(self._weighted(cells, column.empty_maps, mask))
        cells = without_weights(cells)
        if items is not None:
            return RowCells(*self._sequences(cells, items, is_flat_list=len(column.levels) == 1))
        if self._spec.embedding is None:
            return RowCells(self._dense(cells))
        is_scalar = not column.levels and not isinstance(column.values, Text)
        fill = self.fill[:1] if is_scalar and not self._encoder else self.fill
        return RowCells(Ragged(_ids(cells.values), cells.lengths).fill(fill))

    def _weighted(self, cells: Ragged[Values], empty_maps: Mask | None, mask: Mask | None) -> Ragged[Numbers]:
        """A map that is empty but not null takes no fill."""
        pairs = with_weights(cells)
        ids = Ragged(_ids(pairs.values), pairs.lengths, pairs.paired).fill(self.fill)
        if empty_maps is None or not len(self.fill):
            return ids
        return ids.emptied(empty_maps if mask is None else empty_maps & ~mask)

    def _sequences(
        self, items: Ragged[Values], lengths: Lengths, *, is_flat_list: bool
    ) -> tuple[Ragged[Numbers], Lengths]:
        width = self._spec.value_dim
        if self._spec.embedding is None and width > 1 and is_flat_list and items.is_flat:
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
        if not len(self.fill) or lengths.all():
            return items, lengths
        empty = lengths == 0
        indices = np.repeat(offsets_of(sum_runs(items.lengths, lengths))[:-1][empty], len(self.fill))
        values = np.insert(items.values, indices, np.resize(self.fill, len(indices)))
        sizes = ones(len(self.fill)) if self._items_from_values else np.array([len(self.fill)], np.int32)
        rows = Ragged(items.lengths, lengths).fill(sizes)
        return Ragged(values, rows.values), rows.lengths

    def _dense(self, cells: Ragged[Values]) -> Ragged[Numbers]:
        numbers = vectors(cells, self._spec.value_dim)
        values = dense_numbers(numbers.values, is_scalable=self._is_scalable)
        floats = Ragged(values, numbers.lengths).fill(self.fill.astype(values.dtype))
        if len(floats.values) < len(floats) * self._spec.value_dim and not self._spec.marks_missing:
            raise RecError("a value is null, NaN or empty", remedy="Set fg_encoded_default_value.")
        return floats

    def _read_fill(self, text: str) -> Numbers:
        if not text:
            return np.empty(0)
        words = Text.of(text.split(self._separator))
        if self._spec.embedding:
            return _ids(words)
        return default_vector(words, self._spec.value_dim).astype(np.float32)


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
