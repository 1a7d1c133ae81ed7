"""Fast paths for the commonest features, straight from Arrow's buffers to their output.

A shortcut gives None for a column in which anything is unusual or wrong. The feature's step then runs in
full, so that only steps hold the rules for such cases, and only they raise errors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.columns import array_kernels
from rec.columns.kernels import NOT_AN_INTEGER
from rec.columns.limits import MAX_VALUES_PER_CELL, most_values
from rec.columns.ragged import Ragged, ones
from rec.columns.text import Int64s, Lengths, Text
from rec.columns.values import Numbers, as_float32, as_integers, as_numbers
from rec.features.base import BaseFeature
from rec.features.bucketizers import Bucketizer, Identity
from rec.features.engine.base import DenseData, FeatureData, SequenceSparseData, SparseData
from rec.features.engine.decoder import Decoder
from rec.features.engine.encoder import Encoder
from rec.features.engine.wiring import Operand

Shortcut: TypeAlias = Callable[[pa.Array], FeatureData | None]

_DTypes: TypeAlias = dict[int, np.dtype[Any]]
_INTEGERS: _DTypes = {pa.int32().id: np.dtype("i4"), pa.int64().id: np.dtype("i8")}
_NUMBERS: _DTypes = {**_INTEGERS, pa.float32().id: np.dtype("f4"), pa.float64().id: np.dtype("f8")}
_OFFSETS: _DTypes = {pa.string().id: np.dtype("i4"), pa.large_string().id: np.dtype("i8")}
_NO_BYTES = np.frombuffer(b"", np.uint8)


def decoding_shortcut(feature: BaseFeature, decoder: Decoder, separator: str) -> Shortcut | None:
    """The shortcut for a column that is already encoded, as in `fg_mode: none`."""
    if not _is_plain(feature):
        return None
    if not feature.bucketizer:
        return _OneNumber(decoder.fill, feature.spec.marks_missing)
    delimiter = (feature.config.sequence_delim or ";") if feature.spec.is_sequence else None
    return _Ids.of(decoder.fill, separator, delimiter)


def generating_shortcut(feature: BaseFeature, encoder: Encoder, source: Operand) -> Shortcut | None:
    """The shortcut for a raw column, if the feature `passes_input_through`."""
    bucketizer = feature.bucketizer
    if not feature.passes_input_through or not _is_plain(feature) or source.kind != "column":
        return None
    if not bucketizer:
        if feature.normalizer or not feature.gives_numbers:
            return None
        return _OneNumber(as_numbers(encoder.default), feature.spec.marks_missing)
    if feature.gives_numbers or feature.unfitted_parts or encoder.counts_unknown:
        return None
    if not source.separator or source.gaps != "drop":
        return None
    default = as_numbers(encoder.default)
    if source.delimiter and not len(default):
        return None
    if source.delimiter and feature.keeps_missing:  # An empty history stays empty.
        default = default[:0]
    limit = source.limit if source.delimiter else feature.value_dim
    return _Ids.of(default, source.separator, source.delimiter, limit, bucketizer)


def _is_plain(feature: BaseFeature) -> bool:
    """Whether a row is one number, a bag of ids, or a sequence of single ids."""
    spec = feature.spec
    if feature.config.use_mask or spec.is_weighted or feature.items_from_values:
        return False
    if spec.embedding is None:
        return spec.value_dim == 1 and not spec.is_sequence
    return spec.value_dim == 1 or not spec.is_sequence


class _OneNumber:
    def __init__(self, default: Numbers, marks_missing: bool) -> None:
        self._refuses_missing = not len(default) and not marks_missing
        self._default = np.array(default if len(default) else [np.nan], np.float32)

    def __call__(self, array: pa.Array) -> DenseData | None:
        if (dtype := _NUMBERS.get(array.type.id)) is None:
            return None
        bitmap, buffer = array.buffers()
        rows, first = len(array), array.offset
        numbers = np.frombuffer(buffer, dtype, rows, first * dtype.itemsize)
        floats = numbers if dtype == np.float32 else as_float32(numbers)
        filled = np.empty(rows, np.float32)
        is_finite = array_kernels.fill_floats(floats, _bits(array, bitmap), first, self._default, filled)
        if not is_finite or (self._refuses_missing and np.isnan(filled).any()):
            return None
        return DenseData(filled[:, None])


@dataclass(frozen=True, slots=True)
class _Ids:
    default: Numbers
    is_sequence: bool
    cut: int
    """The byte between a row's ids."""
    foreign: int
    """A byte whose presence leaves the column to the full step."""
    limit: int
    """How many of a row's ids are kept."""
    bucketizer: Bucketizer | None
    """Without a bucketizer, the column holds the ids themselves."""

    @classmethod
    def of(
        cls,
        default: Numbers,
        separator: str,
        delimiter: str | None,
        limit: int | None = None,
        bucketizer: Bucketizer | None = None,
    ) -> "_Ids | None":
        cut = (delimiter or separator).encode()
        if len(default) > 1 or len(cut) != 1:
            return None
        foreign = separator.encode()[0] if delimiter else ord(".")
        return cls(default, bool(delimiter), cut[0], foreign, limit or MAX_VALUES_PER_CELL, bucketizer)

    def __call__(self, array: pa.Array) -> FeatureData | None:
        kind, bucketizer, found = array.type.id, self.bucketizer, None
        if kind in _OFFSETS:
            found = self._from_text(array, _OFFSETS[kind])
        elif kind in _INTEGERS and not self.is_sequence and not (bucketizer and bucketizer.takes_text):
            found = _from_integers(array, _INTEGERS[kind])
        if found is None:
            return None
        ids, lengths = found
        if isinstance(bucketizer, Identity) and ids.view(np.uint64).max(initial=0) >= bucketizer.rows:
            return None
        if len(self.default):
            filled: Ragged[Any] = Ragged(ids, lengths).fill(self.default)
            ids, lengths = filled.values, filled.lengths
        return SequenceSparseData(ids, lengths) if self.is_sequence else SparseData(ids, lengths)

    def _from_text(self, array: pa.Array, dtype: np.dtype[Any]) -> tuple[Int64s, Lengths] | None:
        bitmap, offset_buffer, data_buffer = array.buffers()
        rows, first, valid = len(array), array.offset, _bits(array, bitmap)
        stored = np.frombuffer(offset_buffer, dtype, rows + 1, first * dtype.itemsize)
        # A batch is a slice of a far larger chunk, and a search of the text must not cover all of that.
        start, end = stored.item(0), stored.item(rows)
        data = np.frombuffer(data_buffer or b"", np.uint8, end - start, start)
        offsets = (stored - start).astype(np.int64, copy=False)
        cuts = array_kernels.count_cuts(data, self.cut, self.foreign)
        if cuts < 0 or (cuts >= MAX_VALUES_PER_CELL and np.diff(offsets).max() >= MAX_VALUES_PER_CELL):
            return None
        room = rows + cuts
        if room > MAX_VALUES_PER_CELL:
            # The kernel finds up to 64 parts beyond a row's limit before it stops.
            room = min(room, rows * self.limit + 64)
        if room > most_values(rows):
            return None
        starts, ends = np.empty(room, np.int64), np.empty(room, np.int64)
        lengths = np.empty(rows, np.int32)
        if cuts:
            count = array_kernels.cut_spans(
                data, offsets, valid, first, self.cut, self.limit, starts, ends, lengths
            )
        else:
            count = array_kernels.filled_spans(offsets, valid, first, starts, ends, lengths)
        if count < 0:
            return None
        text = Text(data, starts[:count], ends[:count], may_hold_points=False)
        if self.bucketizer:
            return self.bucketizer(text), lengths
        ids = as_integers(text)
        return None if count and ids.min() == NOT_AN_INTEGER else (ids, lengths)


def _from_integers(array: pa.Array, dtype: np.dtype[Any]) -> tuple[Int64s, Lengths]:
    bitmap, buffer = array.buffers()
    rows, first = len(array), array.offset
    numbers = np.frombuffer(buffer, dtype, rows, first * dtype.itemsize)
    if not (nulls := array.null_count):
        return numbers.astype(np.int64), ones(rows)
    ids, lengths = np.empty(rows - nulls, np.int64), np.empty(rows, np.int32)
    array_kernels.drop_nulls(numbers.astype(np.int64, copy=False), _bits(array, bitmap), first, ids, lengths)
    return ids, lengths


def _bits(array: pa.Array, bitmap: pa.Buffer) -> NDArray[np.uint8]:
    return np.frombuffer(bitmap, np.uint8) if array.null_count else _NO_BYTES
