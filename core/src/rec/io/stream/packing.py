"""Packing the flat columns of a batch into one binary column, so that moving a row is one copy.

Arrow reorders, slices, joins and writes one column at a time. With dozens of short columns, that costs
several times as much as reading them. A packed row holds its cells one after another, each behind a
header: a byte with the length and whether the cell is valid, followed by a word if the length is too great.
"""

import numpy as np
import pyarrow as pa
from numpy import uint64

from rec.columns.jit import Bytes, BytesOut, Ints, IntsOut, Kernel, inlined

_LEAST_COLUMNS = 8
"""With fewer flat columns, packing costs more than it saves."""
_LONG = 127
"""The length in the header of a cell whose true length follows it."""
_WORD = 8
"""Cells are copied in whole words, so every row and every unpacked column ends with a spare one."""
_OFFSET_TYPES = {
    pa.string().id: np.int32,
    pa.binary().id: np.int32,
    pa.large_string().id: np.int64,
    pa.large_binary().id: np.int64,
}


class Packer:
    """Packs and unpacks batches of one schema. Other columns, such as lists, stay as they are."""

    def __init__(self, schema: pa.Schema, *, is_enabled: bool = True) -> None:
        self._schema = schema
        flat = [index for index, kind in enumerate(schema.types) if _is_flat(kind)]
        self._flat = flat if is_enabled and len(flat) >= _LEAST_COLUMNS else []
        self._others = [index for index in range(len(schema)) if index not in self._flat]

    def pack(self, rows: pa.RecordBatch, order: Ints) -> pa.RecordBatch:
        """Pack `rows.take(order)`, where `order` names no row twice."""
        if not self._flat or not len(order):
            return rows.take(order)
        if len(order) < rows.num_rows:
            rows, order = rows.take(order), np.arange(len(order))
        columns = [_buffers(rows.column(index)) for index in self._flat]
        sizes = np.full(rows.num_rows, _WORD, np.int64)
        for _, offsets, _ in columns:
            _add_sizes(offsets, sizes)
        starts = np.concatenate([[0], sizes[order].cumsum()])
        packed, cursors = pa.allocate_buffer(int(starts[-1])), np.empty_like(sizes)
        cursors[order] = starts[:-1]
        target = np.frombuffer(packed, np.uint8)
        for data, offsets, is_valid in columns:
            _pack(data, offsets, is_valid, cursors, target)
        column = pa.Array.from_buffers(pa.large_binary(), rows.num_rows, [None, pa.py_buffer(starts), packed])
        others = [rows.column(index).take(order) for index in self._others]
        return pa.record_batch([*others, column], names=[*map(str, self._others), "packed"])

    def unpack(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Reverse `pack`, for any selection of packed rows."""
        if not self._flat:
            return rows
        columns = dict(zip(self._others, rows.columns, strict=False))
        packed, starts, _ = _buffers(rows.column(len(self._others)))
        count, cursors = rows.num_rows, starts[:-1].copy()
        offsets, is_valid = np.zeros(count + 1, np.int64), np.empty(count, np.uint8)
        room = int(starts[-1] - starts[0]) + _WORD * (len(self._flat) + 1)
        free = np.frombuffer(pa.allocate_buffer(room), np.uint8)
        for index in self._flat:
            kind = self._schema.field(index).type
            nulls = _unpack(packed, cursors, free, offsets, is_valid)
            buffers = [pa.py_buffer(np.packbits(is_valid, bitorder="little")) if nulls else None]
            if kind.id in _OFFSET_TYPES:
                buffers.append(pa.py_buffer(offsets.astype(_OFFSET_TYPES[kind.id])))
            size = int(offsets[-1])
            columns[index] = pa.Array.from_buffers(kind, count, [*buffers, pa.py_buffer(free[:size])], nulls)
            free = free[size + -size % _WORD :]
        return pa.RecordBatch.from_arrays([columns[index] for index in sorted(columns)], schema=self._schema)


def _is_flat(kind: pa.DataType) -> bool:
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return bool(is_number or pa.types.is_temporal(kind) or kind.id in _OFFSET_TYPES)


def _buffers(column: pa.Array) -> tuple[Bytes, Ints, Bytes]:
    """A flat column's bytes, where each cell starts and the last one ends, and a 1 for each valid cell."""
    (validity, *_, data), first, count = column.buffers(), column.offset, len(column)
    if column.type.id in _OFFSET_TYPES:
        stored = np.frombuffer(column.buffers()[1], _OFFSET_TYPES[column.type.id], first + count + 1)
        offsets = stored[first:].astype(np.int64, copy=False)
    else:
        width = column.type.byte_width
        offsets = np.arange(first * width, (first + count + 1) * width, width)
    if column.null_count:
        bits = np.frombuffer(validity, np.uint8)[first // 8 :]
        is_valid = np.unpackbits(bits, count=first % 8 + count, bitorder="little")[first % 8 :]
    else:
        is_valid = np.ones(count, np.uint8)
    return np.frombuffer(data or b"", np.uint8), offsets, is_valid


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
    if length <= _WORD and start + _WORD <= len(source):
        _store(_load(source, start), target, at)
    else:
        for k in range(length):
            target[uint64(at + k)] = source[uint64(start + k)]


@Kernel
def _add_sizes(offsets: Ints, sizes: IntsOut) -> None:
    for i in range(len(sizes)):
        length = offsets[i + 1] - offsets[i]
        sizes[i] += 1 + _WORD * (length >= _LONG) + length


@Kernel
def _pack(data: Bytes, offsets: Ints, is_valid: Bytes, cursors: IntsOut, packed: BytesOut) -> None:
    """Append one column's cell to each row, at that row's cursor."""
    for i in range(len(cursors)):
        start, length, at = offsets[i], offsets[i + 1] - offsets[i], cursors[i] + 1
        packed[uint64(at - 1)] = 2 * min(length, _LONG) + is_valid[i]
        if length >= _LONG:
            _store(uint64(length), packed, at)
            at += _WORD
        _copy(data, start, length, packed, at)
        cursors[i] = at + length


@Kernel
def _unpack(packed: Bytes, cursors: IntsOut, data: BytesOut, offsets: IntsOut, is_valid: BytesOut) -> int:
    """Take the next cell from each row. Returns how many are null."""
    end = nulls = 0
    for i in range(len(cursors)):
        header, at = np.int64(packed[uint64(cursors[i])]), cursors[i] + 1
        length = header >> 1
        if length == _LONG:
            length = np.int64(_load(packed, at))
            at += _WORD
        _copy(packed, at, length, data, end)  # type: ignore[arg-type]
        end += length  # type: ignore[assignment]
        cursors[i], offsets[i + 1], is_valid[i] = at + length, end, header & 1
        nulls += 1 - (header & 1)  # type: ignore[assignment]
    return nulls
