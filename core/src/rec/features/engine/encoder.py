"""The steps that follow every operator: normalizer, default, bucketizer, and the check of an id's range."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rec.columns.ragged import Ragged, sum_runs
from rec.columns.text import Int64s, Text
from rec.columns.values import Numbers, Values, as_finite_float32, as_numbers, as_text, is_present, show
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.bucketizers import Hash, Vocabulary
from rec.features.spec import ZCH_HASH_SIZE


@dataclass(frozen=True)
class IdRange:
    """The valid ids of a table. The embedding kernels would take row 0 for any other id, and only log it."""

    rows: int
    fallback: int | Hash | None
    """The row for an id outside the table, or the hash that picks one. None makes such an id an error."""

    @classmethod
    def of(cls, feature: BaseFeature, *, training: bool, is_encoded: bool = False) -> "IdRange":
        """Ids that are already encoded may name the spare row, if that is what a missing value takes."""
        assert feature.bucketizer
        policy = feature.config.out_of_range or ("error" if training else "default")
        fallback = None if policy == "error" else _fallback_of(feature)
        if getattr(feature.config, "zch", None):  # Such a table takes hashes, and finds their rows itself.
            return cls(ZCH_HASH_SIZE, fallback)
        has_spare_id = is_encoded and feature.spare_row is not None and bool(feature.config.default)
        return cls(feature.bucketizer.rows + has_spare_id, fallback)

    def confine(self, ids: Int64s, written: Values) -> tuple[Int64s, int]:
        """Move every id into the table, and count those that were out of range. Errors quote `written`."""
        unsigned = ids.view(np.uint64)  # A negative id becomes a huge one.
        if unsigned.max(initial=0) < self.rows:
            return ids, 0
        outside = unsigned >= self.rows
        if self.fallback is None:
            raise RecError(
                f"{show(written, outside.argmax())} is not an id from 0 to {self.rows - 1}",
                remedy="Enlarge the table, use hash_bucket_size, or set out_of_range: default.",
            )
        fallback = self.fallback(ids) if isinstance(self.fallback, Hash) else self.fallback
        return np.where(outside, fallback, ids), int(np.count_nonzero(outside))


def _fallback_of(feature: BaseFeature) -> int | Hash:
    bucketizer, chosen = feature.bucketizer, feature.config.default_bucketize_value
    if chosen is not None or feature.conventions == "pyfg":
        return chosen or 0
    if isinstance(bucketizer, Vocabulary):
        return bucketizer.unknown
    # A hashed table treats an id that is out of range like any other unseen value.
    return bucketizer if isinstance(bucketizer, Hash) else feature.spare_row or 0


class Encoder:
    """Turns one feature's values into ids or float32 numbers. A stub with no bucketizer keeps them.

    Numbers that may yet be scaled keep their precision.
    """

    def __init__(self, feature: BaseFeature, *, normalize: bool, training: bool) -> None:
        bucketizer = feature.bucketizer
        self._bucketizer = bucketizer
        self._gives_numbers = feature.gives_numbers
        self._keeps_values = feature.config.stub_type and not bucketizer
        self._is_scalable = feature.is_scalable
        self._missing = _missing_cell(feature)
        self._width = (
            (feature.config.sequence_length or 0) if feature.items_from_values else feature.value_dim
        )
        self._normalizer = feature.normalizer if normalize and self._gives_numbers else None
        self._range = (
            IdRange.of(feature, training=training) if bucketizer and not bucketizer.is_bounded else None
        )
        is_ambiguous = isinstance(bucketizer, Vocabulary) and bucketizer.shares_unknown_row
        self.counts_unknown = is_ambiguous and not training
        """Whether unknown values must be counted before they are encoded, as their ids do not show them."""
        try:
            self._default_cell = self._at_width(feature.default_cell())
            if not feature.unfitted_parts:
                _ = self.default  # A bad one is refused before any data is read.
        except RecError as error:
            raise RecError(error.what, where="default_value") from None

    @cached_property
    def default(self) -> Values:
        """What an empty cell becomes."""
        if self._missing is not None:
            return self._missing
        cell = self._default_cell
        if self._keeps_values:
            return cell
        if not len(cell):
            return np.empty(0, np.int64)
        ids = self._bucketize(cell)
        return IdRange(self._range.rows, None).confine(ids, cell)[0] if self._range else ids

    def cut(self, cells: Ragged[Values]) -> Ragged[Values]:
        """Cells of the feature's width."""
        return vectors(cells, self._width) if self._gives_numbers else cells.head(self._width)

    def normalize(self, cells: Ragged[Values]) -> Ragged[Values]:
        """A cell of which any part has no result is left empty."""
        if not self._normalizer:
            return cells
        numbers = self._normalizer(as_numbers(cells.values).astype(np.float64))
        normalized, undefined = Ragged(numbers, cells.lengths, cells.paired), np.isnan(numbers)
        if not np.count_nonzero(undefined):
            return normalized
        return normalized.emptied(sum_runs(undefined, cells.lengths) > 0)

    def encode(self, cells: Ragged[Values]) -> tuple[Ragged[Values], int]:
        """The finished cells, and how many ids were outside the table."""
        cells = self.normalize(self.cut(cells))
        if self._keeps_values:
            return _with_default(cells, self.default), 0
        encoded, out_of_range = self._bucketize(cells.values), 0
        if self._range:
            encoded, out_of_range = self._range.confine(encoded, cells.values)
        weights = None if cells.paired is None else as_finite_float32(as_numbers(cells.paired))
        return Ragged(encoded, cells.lengths, weights).fill(as_numbers(self.default)), out_of_range

    def count_unknown(self, cells: Ragged[Values]) -> int:
        assert self._bucketizer
        return int(np.count_nonzero(self._bucketizer.is_unknown(self.cut(cells).values)))

    def _bucketize(self, values: Values) -> Numbers:
        if self._bucketizer:
            return self._bucketizer(values)
        return dense_numbers(as_numbers(values), is_scalable=self._is_scalable)

    def _at_width(self, default: Values) -> Values:
        if self._gives_numbers and (len(default) or not self._bucketizer):
            return default_vector(default if len(default) else np.zeros(1), self._width)
        return default[np.arange(len(default))[: self._width or None]]


def _missing_cell(feature: BaseFeature) -> Numbers | None:
    """What an empty cell becomes, where that is not the encoded default. A dense cell stays empty."""
    if not feature.keeps_missing:
        return None
    if feature.bucketizer is None or feature.items_from_values:
        return np.empty(0, np.int64)
    if feature.spare_row is None or not feature.config.default:
        return None
    return np.full(max(feature.value_dim, 1) if feature.gives_numbers else 1, feature.spare_row)


def dense_numbers(numbers: Numbers, *, is_scalable: bool) -> Numbers:
    """Finite float32 numbers, or float64 ones if they may yet be scaled."""
    floats = as_finite_float32(numbers)
    return numbers.astype(np.float64, copy=False) if is_scalable else floats


def vectors(cells: Ragged[Values], width: int) -> Ragged[Numbers]:
    """Cells as numbers, each of them empty or `width` long. A width of 0 allows any."""
    if not width:
        return cells.to_vectors().to_numbers()
    numbers = cells.to_vectors()
    is_full = len(numbers.values) == width * np.count_nonzero(numbers.lengths)
    if is_full and width == 1:
        return numbers
    if is_full and numbers.lengths.max(initial=0) <= width and is_present(numbers.values).all():
        return numbers
    known = sum_runs(is_present(numbers.values), numbers.lengths)
    cell = np.argmax((numbers.lengths != 0) & ((numbers.lengths != width) | (known != width)))
    first, missing = show(numbers.values, numbers.offsets[cell]), numbers.lengths[cell] - known[cell]
    content = f"{known[cell]} numbers and {missing} missing" if missing else f"{known[cell]} numbers"
    raise RecError(
        f"the cell that starts with {first} has {content}, but value_dim is {width}",
        remedy="Check value_dim and separator. A null or NaN is not a number.",
    )


def default_vector(cell: Values, width: int) -> Numbers:
    """A default of `width` finite numbers, given in full or as one to repeat."""
    words = [cell.item(index) for index in range(len(cell))]
    try:
        numbers = np.array([float(word) for word in words])
    except ValueError:
        raise RecError(f"{', '.join(map(repr, words))} is not made of numbers") from None
    if width and len(numbers) not in (1, width):
        raise RecError(f"it has {len(numbers)} numbers, but value_dim is {width}")
    as_finite_float32(numbers)
    return np.resize(numbers, width or len(numbers))


def _with_default(cells: Ragged[Values], default: Values) -> Ragged[Values]:
    """`fill`, for values of any kind. If either side is text, the result is."""
    values = cells.values
    if not len(default):
        return cells
    if not isinstance(values, Text) and not isinstance(default, Text):
        dtype = values.dtype if values.dtype.kind == "f" else np.result_type(values, default)
        return Ragged(values, cells.lengths, cells.paired).fill(default.astype(dtype))
    words = Text.joined(*(part if isinstance(part, Text) else as_text(part) for part in (values, default)))
    indices = Ragged(np.arange(len(values)), cells.lengths, cells.paired)
    indices = indices.fill(np.arange(len(values), len(words)))
    return Ragged(words[indices.values], indices.lengths, indices.paired)
