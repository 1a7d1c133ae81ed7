"""From every Arrow form of a column to cells. No other module tells those forms apart."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec.columns.limits import MAX_VALUES_PER_CELL, most_values
from rec.columns.ragged import Ragged, ones, sum_runs
from rec.columns.rows import RowCells
from rec.columns.text import Lengths, Mask, Text, offsets_of, validity
from rec.columns.typed_text import usual_form
from rec.columns.values import Conventions, Values, as_text, compressed
from rec.errors import RecError

ArrowColumn: TypeAlias = pa.Array | pa.ChunkedArray
"""An Arrow array, chunked or not."""
Gaps: TypeAlias = Literal["drop", "keep", "refuse"]
"""What becomes of a missing value among several."""

_TEXT = {kind.id for kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())}
_NUMBERS = {
    kind.id: np.dtype(kind.to_pandas_dtype()) for kind in (pa.int32(), pa.int64(), pa.float32(), pa.float64())
}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


@dataclass(slots=True)
class Column:
    """A column reduced to flat values and the lists around them."""

    values: Values
    present: Mask | None
    """Which values are not null, NaN or empty text. None if all are."""
    levels: tuple[Lengths, ...] = ()
    """The lengths of its lists, outermost first. A null list is an empty one."""
    paired: Values | None = None
    """Where the innermost lists are maps, the value of each key in `values`."""
    empty_maps: Mask | None = None
    """In a column of maps, the rows that have no entry and yet are not null."""

    @classmethod
    def read(cls, array: ArrowColumn, conventions: Conventions = "rec") -> "Column":
        """Under `pyfg`, times, decimals and the like keep the text that Arrow casts them to."""
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else _joined(array)
        kind = array.type
        if kind.id in _NUMBERS:
            return _read_numbers(array)
        if kind.id in _TEXT:
            return cls.of_text(Text.from_arrow(array))
        if isinstance(kind, pa.MapType):
            return _read_map(array, conventions)
        if isinstance(kind, _LISTS):
            inner = cls.read(array.flatten(), conventions)
            lengths = np.array(pc.list_value_length(array).fill_null(0), np.int32)
            return cls(inner.values, inner.present, (lengths, *inner.levels), inner.paired)
        if isinstance(kind, pa.DictionaryType):
            return _read_dictionary(array, conventions)
        usual = usual_form(array) if conventions == "rec" else None
        return cls.read(_simpler(array) if usual is None else usual, conventions)

    @classmethod
    def of_text(cls, text: Text, *levels: Lengths) -> "Column":
        return cls(text, _unless_all(text.is_filled()), levels)

    def cells(self, separator: str | None, *, gaps: Gaps = "drop") -> Ragged[Values]:
        """A cell for each row. Text is cut at `separator`, but the elements of a list never are."""
        # A vector's width is the job's own choice, and is checked later.
        column = self._split(separator, most=None if gaps == "keep" else most_values(len(self.values)))
        if len(column.levels) > 1:
            raise RecError("its lists are nested too deeply", remedy="Only a sequence takes lists of lists.")
        if gaps == "refuse" and column.levels and column.present is not None:
            raise RecError(
                f"{self._first_gap(column)} has an empty value", remedy="Remove it, or fill it in."
            )
        if column.levels:
            cells = Ragged(column.values, column.levels[0], column.paired)
            if column.present is None:
                return cells
            if gaps == "keep" and column.paired is None:
                blanked = Ragged(_blanked(column.values, column.present), cells.lengths)
                return blanked.emptied(sum_runs(column.present, cells.lengths) == 0)
            return cells.keep(column.present)
        if column.present is None:
            return Ragged(column.values, ones(len(column.values)))
        return Ragged(compressed(column.values, column.present), column.present.astype(np.int32))

    def sequences(
        self, delimiter: str, separator: str | None, *, gaps: Gaps = "drop", limit: int | None = None
    ) -> RowCells:
        """A cell for each of a row's first `limit` items.

        An empty item stays as an empty cell, unless gaps are refused.
        """
        return self._items(delimiter, separator, gaps, limit).head(limit)

    def _items(self, delimiter: str, separator: str | None, gaps: Gaps, limit: int | None) -> RowCells:
        if self.paired is not None and len(self.levels) == 1:
            raise RecError("a map is not a sequence", remedy="Give a list of maps, or set sequence_fields.")
        column = self._split(delimiter, limit, most=most_values(len(self.values)))
        if not column.levels:
            rows = column.cells(None)
            return RowCells(Column(rows.values, None).cells(separator, gaps=gaps), rows.lengths)
        if gaps == "refuse" and len(column.levels) == 1 and column.present is not None:
            raise RecError(f"{self._first_gap(column)} has an empty item", remedy="Remove it, or fill it in.")
        items = Column(column.values, column.present, column.levels[1:], column.paired)
        return RowCells(items.cells(separator, gaps=gaps), column.levels[0])

    def _split(self, separator: str | None, limit: int | None = None, *, most: int | None) -> "Column":
        """Long text is shortened first, so that parts beyond `limit` take no memory."""
        text = self.values
        if self.levels or not separator or not isinstance(text, Text):
            return self
        if separator == BRACKETS:
            text = unbracketed(text)
        elif not text.may_hold(separator):
            return self
        if limit and (text.codes is not None or len(text.data) >= MAX_VALUES_PER_CELL):
            text = text.first_parts(separator, limit + 1)  # One more, or a lone empty part would be lost.
        return Column.of_text(*text.split(separator, most=most))

    def _first_gap(self, parts: "Column") -> str:
        if self.levels or not isinstance(self.values, Text) or parts.present is None:
            return "a list"
        row = np.searchsorted(offsets_of(parts.levels[0]), parts.present.argmin(), side="right") - 1
        return repr(self.values.item(int(row)))


def shortened(array: ArrowColumn, limit: int | None) -> ArrowColumn:
    """Lists that are far longer than a sequence's `limit` are cut to it, before anything is copied."""
    if not limit or not (pa.types.is_list(array.type) or pa.types.is_large_list(array.type)):
        return array
    items = pc.sum(pc.list_value_length(array)).as_py() or 0
    return (
        pc.list_slice(array, 0, limit) if items > max(MAX_VALUES_PER_CELL, 4 * limit * len(array)) else array
    )


def _blanked(values: Values, present: Mask) -> Values:
    """With NaN or empty text for what is missing. Integers become text, since a float would round an id."""
    if isinstance(values, Text):
        return values
    if values.dtype.kind == "f":
        return np.where(present, values, np.nan)
    text = as_text(values)
    return Text(text.data, text.starts, np.where(present, text.ends, text.starts))


def _unless_all(mask: Mask) -> Mask | None:
    return None if np.count_nonzero(mask) == len(mask) else mask


def _joined(array: pa.ChunkedArray) -> pa.Array:
    if not array.num_chunks:
        return pa.nulls(0, array.type)
    if isinstance(array.type, pa.DictionaryType):  # Arrow cannot merge dictionaries that hold a null.
        return pa.concat_arrays([_decoded(chunk) for chunk in array.chunks])
    return array.combine_chunks()


def _read_numbers(array: pa.Array) -> Column:
    dtype = _NUMBERS[array.type.id]
    values = np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)
    present = validity(array) if array.null_count else None
    if dtype.kind == "f":
        present = _unless_all(values == values if present is None else (values == values) & present)
    return Column(values.astype(np.int64) if dtype == np.int32 else values, present)


def _read_map(array: pa.MapArray, conventions: Conventions) -> Column:
    """An entry with no key or no value is missing."""
    entry = pa.struct([array.type.key_field, array.type.item_field])
    rows = array.cast(pa.list_(entry))
    keys, values = (Column.read(part, conventions) for part in rows.flatten().flatten())
    if keys.levels or values.levels:
        raise RecError(f"its type is {array.type}", remedy="Give a map whose values are text or numbers.")
    masks = [part.present for part in (keys, values) if part.present is not None]
    lengths = np.array(pc.list_value_length(rows).fill_null(0), np.int32)
    present = np.logical_and.reduce(masks) if masks else None
    empty = (lengths == 0) & validity(array) if array.null_count else lengths == 0
    return Column(keys.values, present, (lengths,), values.values, empty)


def _read_dictionary(array: pa.DictionaryArray, conventions: Conventions) -> Column:
    if array.dictionary.type.id not in _TEXT:
        return Column.read(_decoded(array), conventions)
    words = Text.from_arrow(array.dictionary)
    codes = array.indices.cast(pa.int64())
    if codes.null_count:
        codes = codes.fill_null(len(words))
        words = Text(words.data, np.append(words.starts, 0), np.append(words.ends, 0))
    text = Text(words.data, words.starts, words.ends, np.asarray(codes))
    return Column.of_text(text if len(words) < len(text) else text.decoded())


def _decoded(array: pa.DictionaryArray) -> pa.Array:
    words = array.dictionary
    if pa.types.is_string_view(words.type) or pa.types.is_binary_view(words.type):
        words = _simpler(words)
    return words.take(array.indices)


def _simpler(array: pa.Array) -> pa.Array:
    """The same values in a type that is a step nearer to those that are read directly."""
    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return array.storage
    if types.is_run_end_encoded(kind):
        return pc.run_end_decode(array)
    if types.is_uint64(kind) and (pc.max(array).as_py() or 0) >= 2**63:
        return array.cast(pa.large_string())
    if types.is_integer(kind) or types.is_boolean(kind):
        return array.cast(pa.int64())
    if types.is_float16(kind):
        return array.cast(pa.float32())
    if types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return array.cast(pa.large_binary())
    if types.is_nested(kind) or types.is_interval(kind):
        raise RecError(f"its type is {kind}", remedy="Give text, numbers, or lists or maps of them.")
    return array.cast(pa.large_string())


BRACKETS = "[]"
"""The separator that stands for a list in brackets, such as `[18, 20]`."""

_LIST = r"(?s)^\s*\[\s*(.*?)\s*\]\s*$"
_ONLY_NUMBERS = r"^([-+.\deE\s]|nan|inf)*$"
_NUMPY_SCALAR = r"np\.\w+\(('[^']*'|[^)]*)\)"
_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
_VALUE = rf"(?:{_QUOTED})\s*,?\s*|(?:None|null|nan|NaN|([^,]*?))\s*(?:,\s*|$)"


def unbracketed(text: Text) -> Text:
    """Each list as its values with `BRACKETS` between them, ready to be cut. Other cells stay as they are."""
    cells = text.to_arrow().view(pa.large_string())
    inner = pc.replace_substring_regex(cells, _LIST, r"\1")
    inner = pc.replace_substring_regex(inner, _NUMPY_SCALAR, r"\1")
    has_no_commas = pc.match_substring_regex(inner, _ONLY_NUMBERS)
    inner = pc.if_else(has_no_commas, pc.replace_substring_regex(inner, r"\s+", ","), inner)
    joined = pc.replace_substring_regex(inner, _VALUE, rf"\1\2\3{BRACKETS}")
    joined = pc.binary_slice(joined.view(pa.large_binary()), 0, -len(BRACKETS)).view(pa.large_string())
    return Text.from_arrow(pc.if_else(pc.match_substring_regex(cells, _LIST), joined, cells))
