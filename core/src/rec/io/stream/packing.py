"""Packing the flat columns of a batch into one binary column, so that moving a row is one copy.

Arrow reorders, slices, joins and writes one column at a time. With dozens of short columns, that costs
several times as much as reading them. A packed row starts with a header byte for each cell, which holds its
length and whether it is valid. Then come the lengths that are too great for a header, and then the cells.

The kernels take all the columns of a few rows at a time, so that a row is fetched from memory only once.
They find the columns in one buffer, by a layout that gives `_FIELDS` numbers for each.
"""

from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy import uint64

from rec.columns.jit import Bytes, BytesOut, Ints, IntsOut, Kernel, inlined, prefetch

_LEAST_COLUMNS = 8
"""With fewer flat columns, packing costs more than it saves."""
_LONG = 127
"""The length in the header of a cell whose true length is stored apart."""
_WORD = 8
"""Bytes are copied in whole words, so every row and every buffer ends with a spare one."""
_BLOCK_ROWS = 64
"""This many rows fit in the nearest cache, and their validity fits in a word."""
_LINE_BYTES, _MOST_FETCHED_BYTES = 64, 512
_OFFSET_BYTES = {pa.string().id: 4, pa.binary().id: 4, pa.large_string().id: 8, pa.large_binary().id: 8}

_FIELDS = 5
_VALIDITY, _OFFSETS, _DATA, _WIDTH, _IS_TEXT = range(_FIELDS)
"""Where a column's three buffers start, the bytes of a value (of an offset, for text), and its kind."""


class Packer:
    """Packs and unpacks batches of one schema. Other columns, such as lists, stay as they are."""

    def __init__(self, schema: pa.Schema, *, is_enabled: bool = True) -> None:
        self._schema = schema
        flat = [index for index, kind in enumerate(schema.types) if _is_flat(kind)]
        self._flat = flat if is_enabled and len(flat) >= _LEAST_COLUMNS else []
        self._others = [index for index in range(len(schema)) if index not in self._flat]
        self._types = [schema.field(index).type for index in self._flat]
        self._is_text = np.array([kind.id in _OFFSET_BYTES for kind in self._types], np.int64)
        self._widths = np.array(
            [_OFFSET_BYTES.get(kind.id) or kind.byte_width for kind in self._types], np.int64
        )

    def pack(self, rows: pa.RecordBatch, order: Ints) -> pa.RecordBatch:
        """Pack `rows.take(order)`, where `order` names no row twice."""
        if not self._flat or not len(order):
            return rows.take(order)
        if len(order) < rows.num_rows:
            rows, order = rows.take(order), np.arange(len(order))
        parts = [part for index in self._flat for part in _buffers(rows.column(index))]
        places = np.array(list(accumulate(map(len, parts), initial=0)))
        source = _allocated(places[-1] + _WORD)
        np.concatenate(parts, out=source[:-_WORD])
        layout = self._layout(places[:-1])
        sizes, heads = np.empty(len(order), np.int64), np.empty(len(order), np.int64)
        _measure_rows(source, layout, sizes, heads)
        ends = np.concatenate([[0], sizes[order].cumsum()])
        packed, starts = _allocated(ends[-1]), np.empty_like(sizes)
        starts[order] = ends[:-1]
        _pack(source, layout, starts, starts + len(self._flat), starts + heads, packed)
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(packed)]
        column = pa.Array.from_buffers(pa.large_binary(), len(order), buffers)
        others = [rows.column(index).take(order) for index in self._others]
        return pa.record_batch([*others, column], names=[*map(str, self._others), "packed"])

    def unpack(self, rows: pa.RecordBatch, order: Ints) -> pa.RecordBatch:
        """Unpack `rows.take(order)`, where `order` names each of some packed rows once."""
        if not self._flat:
            return rows.take(order)
        columns = {index: rows.column(at).take(order) for at, index in enumerate(self._others)}
        column, count = rows.column(len(self._others)), len(order)
        starts = np.frombuffer(column.buffers()[1], np.int64, count, column.offset * _WORD)
        packed = np.frombuffer(column.buffers()[2], np.uint8)
        data_bytes, heads = np.zeros(len(self._flat), np.int64), np.empty(count, np.int64)
        _measure_columns(packed, starts, data_bytes, heads)
        bitmap_bytes = np.full_like(data_bytes, (count + 7) // 8)
        sizes = np.column_stack(
            [bitmap_bytes, self._is_text * self._widths * (count + 1), data_bytes]
        ).ravel()
        places = np.concatenate([[0], (sizes + -sizes % _WORD + _WORD).cumsum()])
        target, starts = pa.allocate_buffer(places[-1]), starts[order]
        layout, cursors = self._layout(places[:-1]), (starts + len(self._flat), starts + heads[order])
        _unpack(packed, layout, starts, *cursors, np.zeros_like(data_bytes), np.frombuffer(target, np.uint8))
        buffers = [target.slice(*span) for span in zip(places.tolist(), sizes.tolist(), strict=False)]
        for at, (index, kind) in enumerate(zip(self._flat, self._types, strict=True)):
            validity, offsets, data = buffers[3 * at : 3 * at + 3]
            own = [validity, offsets, data] if self._is_text[at] else [validity, data]
            columns[index] = pa.Array.from_buffers(kind, count, own)
        return pa.RecordBatch.from_arrays([columns[index] for index in sorted(columns)], schema=self._schema)

    def _layout(self, places: Ints) -> Ints:
        return np.column_stack([places.reshape(-1, 3), self._widths, self._is_text]).ravel()


def _is_flat(kind: pa.DataType) -> bool:
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return bool(is_number or pa.types.is_temporal(kind) or kind.id in _OFFSET_BYTES)


def _allocated(size: int) -> BytesOut:
    """Arrow's pool keeps freed memory, where malloc would fault the pages of each run in anew."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def _buffers(column: pa.Array) -> tuple[Bytes, Bytes, Bytes]:
    """The parts of a flat column's validity, offsets and data that its own rows use."""
    buffers, first, count = column.buffers(), column.offset, len(column)
    if not column.null_count:
        validity = np.full((count + 7) // 8, 255, np.uint8)
    else:
        bitmap = column.is_valid().buffers()[1] if first % 8 else buffers[0].slice(first // 8)
        validity = np.frombuffer(bitmap, np.uint8, (count + 7) // 8)
    data = np.frombuffer(buffers[-1] or b"", np.uint8)
    if width := _OFFSET_BYTES.get(column.type.id):
        offsets = np.frombuffer(buffers[1], f"i{width}", count + 1, first * width)
        return validity, offsets.view(np.uint8), data[offsets[0] : offsets[-1]]
    width = column.type.byte_width
    return validity, data[:0], data[first * width : (first + count) * width]


@inlined
def _load(data: Bytes, at: int) -> uint64:
    """The compiler turns this loop into one instruction, and the one in `_store` too."""
    word = uint64(0)
    for k in range(_WORD):
        word |= uint64(data[uint64(at + k)]) << uint64(8 * k)
    return word


@inlined
def _store(word: uint64, data: BytesOut, at: int) -> None:
    for k in range(_WORD):
        data[uint64(at + k)] = np.uint8(word >> uint64(8 * k))


@inlined
def _copy(source: Bytes, start: int, length: int, target: BytesOut, at: int) -> None:
    """This may overwrite up to a word of `target` after the cell."""
    _store(_load(source, start), target, at)
    done = _WORD
    while done < length:
        _store(_load(source, start + done), target, at + done)
        done += _WORD


@inlined
def _fetch_rows(packed: Bytes, starts: Ints, first: int) -> None:
    """Start to load a block's rows, which lie all over the buffer. Each is taken to be of average size."""
    size = min(len(packed) // len(starts), _MOST_FETCHED_BYTES)
    for row in range(first, min(first + _BLOCK_ROWS, len(starts))):
        for at in range(starts[row], starts[row] + size + _LINE_BYTES - 1, _LINE_BYTES):
            prefetch(packed, at)  # type: ignore[arg-type]


@inlined
def _offset(source: Bytes, offsets: int, width: int, row: int) -> int:
    word = _load(source, offsets + row * width) & (~uint64(0) >> uint64(64 - 8 * width))
    return np.int64(word)  # type: ignore[return-value]


@Kernel
def _measure_rows(source: Bytes, layout: Ints, sizes: IntsOut, heads: IntsOut) -> None:
    """The size of each packed row, and that of the part before its cells."""
    heads[:], sizes[:], fixed = len(layout) // _FIELDS, 0, _WORD
    for column in range(0, len(layout), _FIELDS):
        offsets, width = layout[column + _OFFSETS], layout[column + _WIDTH]
        if not layout[column + _IS_TEXT]:
            fixed += width
            continue
        for row in range(len(sizes)):
            length = _offset(source, offsets, width, row + 1) - _offset(source, offsets, width, row)
            sizes[row] += length
            if length >= _LONG:
                heads[row] += _WORD
    for row in range(len(sizes)):
        sizes[row] += heads[row] + fixed


@Kernel
def _pack(
    source: Bytes, layout: Ints, starts: Ints, longs: IntsOut, cells: IntsOut, packed: BytesOut
) -> None:
    """For each row, `starts`, `longs` and `cells` say where its headers, great lengths and cells go."""
    for first in range(0, len(starts), _BLOCK_ROWS):
        last = min(first + _BLOCK_ROWS, len(starts))
        _fetch_rows(packed, starts, last)
        for index in range(len(layout) // _FIELDS):
            column = index * _FIELDS
            offsets, data, width = layout[column + _OFFSETS], layout[column + _DATA], layout[column + _WIDTH]
            valid, is_text = _load(source, layout[column + _VALIDITY] + first // 8), layout[column + _IS_TEXT]
            base = _offset(source, offsets, width, 0) if is_text else 0
            start = _offset(source, offsets, width, first) - base if is_text else first * width
            for each in range(first, last):
                row = uint64(each)
                length = _offset(source, offsets, width, each + 1) - base - start if is_text else width
                at = cells[row]
                packed[uint64(starts[row] + index)] = 2 * min(length, _LONG) + np.int64(valid & uint64(1))
                if length >= _LONG:
                    _store(uint64(length), packed, longs[row])
                    longs[row] += _WORD
                _copy(source, data + start, length, packed, at)
                cells[row], start, valid = at + length, start + length, valid >> uint64(1)


@Kernel
def _measure_columns(packed: Bytes, starts: Ints, sizes: IntsOut, heads: IntsOut) -> None:
    """Add up the bytes of each column's cells, and find the size of the part before each row's cells."""
    for row in range(len(starts)):
        start, head, has_long = starts[row], len(sizes), False
        for index in range(len(sizes)):
            length = packed[uint64(start + index)] >> 1
            sizes[index] += length
            has_long |= length == _LONG
        for index in range(len(sizes) if has_long else 0):
            if packed[uint64(start + index)] >> 1 == _LONG:
                sizes[index] += np.int64(_load(packed, start + head)) - _LONG
                head += _WORD
        heads[row] = head


@Kernel
def _unpack(
    packed: Bytes, layout: Ints, starts: Ints, longs: IntsOut, cells: IntsOut, ends: IntsOut, target: BytesOut
) -> None:
    """Reverse `_pack`. `ends` counts the bytes that each column has so far."""
    for first in range(0, len(starts), _BLOCK_ROWS):
        last = min(first + _BLOCK_ROWS, len(starts))
        _fetch_rows(packed, starts, last)
        for index in range(len(ends)):
            column = index * _FIELDS
            offsets, data, width = layout[column + _OFFSETS], layout[column + _DATA], layout[column + _WIDTH]
            valid, end, is_text = uint64(0), ends[index], layout[column + _IS_TEXT]
            if is_text and not first:
                _store(uint64(0), target, offsets)
            for each in range(first, last):
                row = uint64(each)
                header, at = np.int64(packed[uint64(starts[row] + index)]), cells[row]
                length = header >> 1
                if length == _LONG:
                    length = np.int64(_load(packed, longs[row]))
                    longs[row] += _WORD
                _copy(packed, at, length, target, data + end)  # type: ignore[arg-type]
                cells[row], end = at + length, end + length
                valid |= uint64(header & 1) << uint64(each - first)
                if is_text:
                    _store(uint64(end), target, offsets + (each + 1) * width)
            _store(valid, target, layout[column + _VALIDITY] + first // 8)
            ends[index] = end
