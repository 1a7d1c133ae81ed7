"""Sending record batches and tensors between processes, with no shared memory to run out of or leak."""

import io
import pickle
import socket
import struct
from typing import Any

import pyarrow as pa
import torch

_HEADER = struct.Struct("<QQ")
_ALIGNMENT = 64
_PADDING = bytes(_ALIGNMENT)


def _read_rows(buffer: Any) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.py_buffer(buffer)).read_next_batch()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pa.RecordBatch):
            # Pickling a slice would send all of the buffers that it is a view of.
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, value.schema) as writer:
                writer.write_batch(value)
            return _read_rows, (pickle.PickleBuffer(sink.getvalue()),)
        if type(value) is torch.Tensor and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.contiguous().numpy(),)
        return NotImplemented


class Channel:
    """One end of a socket pair between a loader and a worker that it forked."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        ends = socket.socketpair()
        for end in ends:
            end.settimeout(None)
        return cls(ends[0]), cls(ends[1])

    def send(self, value: Any) -> None:
        pickled = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        _Pickler(pickled, protocol=5, buffer_callback=buffers.append).dump(value)
        views = [pickled.getbuffer(), *(buffer.raw() for buffer in buffers)]
        sizes = struct.pack(f"<{len(views)}Q", *(view.nbytes for view in views))
        body = sum(_padded(view.nbytes) for view in views)
        with self._socket.makefile("wb", buffering=1 << 18) as stream:
            stream.write(_HEADER.pack(len(views), body) + sizes)
            for view in views:
                stream.write(view)
                stream.write(_PADDING[: -view.nbytes % _ALIGNMENT])

    def receive(self) -> Any:
        """Arrays and tensors come back as views of one aligned buffer."""
        count, length = _HEADER.unpack(self._read(_HEADER.size))
        sizes = struct.unpack(f"<{count}Q", self._read(8 * count))
        body, views, at = self._read(length), [], 0
        for size in sizes:
            views.append(body[at : at + size])
            at += _padded(size)
        return pickle.loads(views[0], buffers=views[1:])

    def _read(self, size: int) -> memoryview:
        whole = rest = memoryview(pa.allocate_buffer(size)).cast("B")
        while rest:
            if not (received := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            rest = rest[received:]
        return whole

    def close(self) -> None:
        self._socket.close()


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
