"""Forked processes that read and parse on behalf of a loader's threads.

A worker decides nothing: it answers calls. That is why the order of batches cannot depend on workers.
Rows and tensors travel over sockets, so there is no shared memory to run out of or to leak.
"""

import gc
import io
import os
import pickle
import queue
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, NoReturn

import pyarrow as pa
import torch

from rec.errors import RecError, portable
from rec.io.split import Chunk, Cursor, Split
from rec.io.stream.pieces import Read

Parse = Callable[[pa.RecordBatch], dict[str, torch.Tensor]]

PARSES_PER_WORKER = 2
"""With two, one batch can be sent while another is parsed."""
_HEADER = struct.Struct("<QQ")
_ALIGNMENT = 64
_PADDING = bytes(_ALIGNMENT)


class Workers:
    """`count` processes. `reads` and `parse` stand in for the functions given, and block until answered."""

    def __init__(self, count: int, *, read: Read, reads: int, parse: Parse) -> None:
        self._pids: list[int] = []
        self._clients: list[_Client] = []
        read_clients: dict[int, _Client] = {}
        parse_clients = []
        try:
            for worker in range(count):
                slots = range(worker, reads, count)
                clients = self._fork(len(slots) + PARSES_PER_WORKER, read, parse)
                read_clients.update(zip(slots, clients, strict=False))
                parse_clients.append(clients[len(slots) :])
        except BaseException:
            self.kill()
            self.close()
            raise
        self.reads: list[Read] = [read_clients[slot].read for slot in range(reads)]
        self._idle: queue.SimpleQueue[_Client] = queue.SimpleQueue()
        for turn in zip(*parse_clients, strict=True):
            for client in turn:
                self._idle.put(client)

    def _fork(self, clients: int, read: Read, parse: Parse) -> list["_Client"]:
        pairs = [_Channel.pair() for _ in range(clients)]
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            _work(parent, [theirs for _, theirs in pairs], read, parse)
        self._pids.append(pid)
        for ours, theirs in pairs:
            theirs.close()
            self._clients.append(_Client(ours, pid))
        return self._clients[-clients:]

    def parse(self, rows: pa.RecordBatch) -> dict[str, torch.Tensor]:
        client = self._idle.get()
        try:
            tensors: dict[str, torch.Tensor] = client.call("parse", rows)
        finally:
            self._idle.put(client)
        return tensors

    def kill(self) -> None:
        """End the processes, which wakes every thread that waits for one."""
        while self._pids:
            pid = self._pids.pop()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def close(self) -> None:
        for client in self._clients:
            client.channel.close()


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


class _Channel:
    """One end of a socket pair between a loader and a worker that it forked."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    @classmethod
    def pair(cls) -> tuple["_Channel", "_Channel"]:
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


class _Client:
    """Makes calls to one thread of a worker, one at a time."""

    def __init__(self, channel: _Channel, pid: int) -> None:
        self.channel = channel
        self._pid = pid

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self.channel.send((method, arguments))
            result, error = self.channel.receive()
        except OSError:
            raise RecError(
                f"a loader worker (process {self._pid}) died, most likely killed for want of memory",
                remedy="Lower data.num_workers or data.batch_size.",
            ) from None
        if error is not None:
            raise error
        return result

    def read(self, split: Split, cursor: Cursor) -> Generator[Chunk | None, None, None]:
        self.call("open", split, cursor)
        while answer := self.call("next"):
            yield answer[0]


class _Server:
    """Answers the calls of one client, in a thread of a worker."""

    def __init__(self, read: Read, parse: Parse) -> None:
        self._read = read
        self.parse = parse

    def open(self, split: Split, cursor: Cursor) -> None:
        self._chunks = self._read(split, cursor)

    def next(self) -> list[Chunk | None]:
        """The next item alone in a list, which is empty at the end."""
        for chunk in self._chunks:
            return [chunk]
        return []

    def serve(self, channel: _Channel) -> NoReturn:
        try:
            while True:
                method, arguments = channel.receive()
                try:
                    channel.send((getattr(self, method)(*arguments), None))
                except Exception as error:
                    channel.send((None, portable(error, "In a loader worker")))
        finally:
            os._exit(1)


def _work(parent: int, channels: list[_Channel], read: Read, parse: Parse) -> NoReturn:
    try:
        # What was inherited belongs to the parent: collecting it here would run its finalizers twice.
        gc.freeze()
        # A signal to the whole group is for the trainer, which may still want batches before it saves.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        torch.set_num_threads(1)
        for channel in channels:
            threading.Thread(target=_Server(read, parse).serve, args=(channel,), daemon=True).start()
        while os.getppid() == parent:
            time.sleep(0.2)
    finally:
        os._exit(1)
