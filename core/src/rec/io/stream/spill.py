"""Sorting more rows than fit in memory: sorted runs go to a temporary file, and are merged from there."""

import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BufferedRandom
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.errors import RecError
from rec.io.stream.pieces import joined

RUN_BYTES = 8 << 20
"""How much is sorted in memory at a time, and the most that is merged at a time."""
_BLOCK_BYTES = 1 << 18
_LEAST_BLOCK_BYTES = 1 << 14
_RUNS_OF_FULL_BLOCKS = 128
"""Merging holds a block of every run, so the runs after these get ever smaller blocks."""

Keys = NDArray[np.uint64]


class _Stored(NamedTuple):
    offset: int
    size: int


class Spill:
    """Takes runs from any thread, and gives their rows back by ranges of their last column, the key."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._row_bytes = 1.0
        self._file: BufferedRandom | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def add(self, run: pa.RecordBatch, *, in_memory: bool) -> None:
        """Take rows that are sorted by key."""
        if not run.num_rows:
            return
        row_bytes = run.nbytes / run.num_rows
        shrunk = _BLOCK_BYTES * _RUNS_OF_FULL_BLOCKS // max(len(self._runs), _RUNS_OF_FULL_BLOCKS)
        step = max(1, int(max(shrunk, _LEAST_BLOCK_BYTES) / row_bytes))
        stored = (self._write(run.slice(start, step)) for start in range(0, run.num_rows, step))
        blocks = _Run([run] if in_memory else list(stored), self)
        with self._lock:
            self._runs.append(blocks)
            self._row_bytes = max(self._row_bytes, row_bytes)

    def windows(self, key_count: int, most_rows: int) -> Iterator[pa.RecordBatch]:
        """The rows of one range of keys after another, about `most_rows` each, unsorted within a range.

        The width of a range follows from `key_count`, the number of keys that were drawn evenly.
        """
        rows = max(1, min(most_rows, int(RUN_BYTES / self._row_bytes)))
        step = 2**64 * rows // max(key_count, 1)
        runs, self._runs = self._runs, []
        while runs := [run for run in runs if run.load()]:
            last_key = min(min(int(run.keys[0]) for run in runs) + step, 2**64 - 1)
            yield joined([part for run in runs for part in run.take(np.uint64(last_key))])

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._file:
                with suppress(OSError):  # Closing tries again to write what a full disk has refused.
                    self._file.close()

    def _write(self, rows: pa.RecordBatch) -> _Stored:
        with self._lock:
            if self._is_closed:
                raise ValueError("the spill is closed")
            try:
                # The file has no name, so even a killed process leaves nothing behind.
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                offset = self._file.tell()
                with pa.ipc.new_stream(self._file, rows.schema) as writer:
                    writer.write_batch(rows)
                self._file.flush()
            except OSError as error:
                raise RecError(
                    f"shuffling cannot write its temporary file: {error.strerror}",
                    where=tempfile.tempdir or "",
                    remedy="Set TMPDIR to a folder with more room, or set `data.shuffle: false`.",
                ) from None
            return _Stored(offset, self._file.tell() - offset)

    def read(self, block: _Stored) -> pa.RecordBatch:
        assert self._file is not None
        self._file.seek(block.offset)
        stored = pa.allocate_buffer(block.size)
        self._file.readinto(stored)
        return pa.ipc.open_stream(stored).read_next_batch()


class _Run:
    """Sorted rows, of which one block is in memory."""

    def __init__(self, blocks: Sequence[pa.RecordBatch | _Stored], spill: Spill) -> None:
        self._blocks, self._spill = deque(blocks), spill
        self._rows: pa.RecordBatch = None
        self.keys: Keys = np.empty(0, np.uint64)
        """The keys of the block's rows that are not yet taken."""

    def load(self) -> bool:
        """Load the next block if this one is used up, and return whether any row is left."""
        if not len(self.keys) and self._blocks:
            block = self._blocks.popleft()
            self._rows = self._spill.read(block) if isinstance(block, _Stored) else block
            self.keys = keys_of(self._rows)
        return bool(len(self.keys))

    def take(self, last_key: np.uint64) -> Iterator[pa.RecordBatch]:
        while self.load() and (count := int(self.keys.searchsorted(last_key, "right"))):
            yield self._rows.slice(self._rows.num_rows - len(self.keys), count)
            self.keys = self.keys[count:]


def keys_of(rows: pa.RecordBatch) -> Keys:
    keys: Keys = rows.column(rows.num_columns - 1).to_numpy()
    return keys
