"""Forked processes that read and parse on behalf of a loader's threads.

A worker decides nothing: it answers calls. That is why the order of batches cannot depend on workers.
"""

import gc
import os
import queue
import signal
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
from rec.loading.channel import Channel

Parse = Callable[[pa.RecordBatch], dict[str, torch.Tensor]]

PARSES_PER_WORKER = 2
"""One batch can travel while another is parsed."""


class Workers:
    """`count` processes. `reads` and `parse` stand in for the functions given, and block until answered."""

    def __init__(self, count: int, *, read: Read, reads: int, parse: Parse) -> None:
        self._pids: list[int] = []
        self._lines: list[_Line] = []
        read_lines: dict[int, _Line] = {}
        parse_lines = []
        try:
            for worker in range(count):
                slots = range(worker, reads, count)
                lines = self._fork(len(slots) + PARSES_PER_WORKER, read, parse)
                read_lines.update(zip(slots, lines, strict=False))
                parse_lines.append(lines[len(slots) :])
        except BaseException:
            self.kill()
            self.close()
            raise
        self.reads: list[Read] = [read_lines[slot].read for slot in range(reads)]
        self._idle: queue.SimpleQueue[_Line] = queue.SimpleQueue()
        for turn in zip(*parse_lines, strict=True):
            for line in turn:
                self._idle.put(line)

    def _fork(self, lines: int, read: Read, parse: Parse) -> list["_Line"]:
        pairs = [Channel.pair() for _ in range(lines)]
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            _work(parent, [theirs for _, theirs in pairs], read, parse)
        self._pids.append(pid)
        for ours, theirs in pairs:
            theirs.close()
            self._lines.append(_Line(ours, pid))
        return self._lines[-lines:]

    def parse(self, rows: pa.RecordBatch) -> dict[str, torch.Tensor]:
        line = self._idle.get()
        try:
            tensors: dict[str, torch.Tensor] = line.call("parse", rows)
        finally:
            self._idle.put(line)
        return tensors

    def kill(self) -> None:
        """End the processes, which wakes every thread that waits for one."""
        while self._pids:
            pid = self._pids.pop()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def close(self) -> None:
        for line in self._lines:
            line.channel.close()


class _Line:
    """Calls to one thread of a worker, one at a time."""

    def __init__(self, channel: Channel, pid: int) -> None:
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
    """The far end of a line."""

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

    def serve(self, channel: Channel) -> NoReturn:
        try:
            while True:
                method, arguments = channel.receive()
                try:
                    channel.send((getattr(self, method)(*arguments), None))
                except Exception as error:
                    channel.send((None, portable(error, "In a loader worker")))
        finally:
            os._exit(1)


def _work(parent: int, channels: list[Channel], read: Read, parse: Parse) -> NoReturn:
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
