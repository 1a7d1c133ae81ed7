"""A reader of numbered rows, and ranks that live in one process."""

import json
import os
import signal

import numpy as np
import pyarrow as pa

from rec import BaseReader, Chunk, ReaderConfig, Split
from rec.config.base import configure
from rec.io.stream.position import Position
from rec.plugins.registry import Plugins
from rec.runtime.world import World


class MemoryReader(BaseReader):
    """Row `i` of the source has `row == i`."""

    class Config(ReaderConfig):
        files: list[int]
        chunk_rows: int = 3
        awkward: bool = False
        bad_row: int = -1
        fatal_row: int = -1

    def read_schema(self):
        return pa.schema({"row": pa.int64(), "x": pa.string(), "label": pa.int64(), "pid": pa.int64()})

    def plan_splits(self, parts):
        step = max(1, -(-sum(self.config.files) // parts))
        splits, first = [], 0
        for number, rows in enumerate(self.config.files):
            for start in range(first, first + rows, step):
                stop = min(start + step, first + rows)
                splits.append(Split(f"file{number}", {"rows": rows, "range": (start, stop)}, stop - start))
            first += rows
        return splits

    def read_split(self, split, cursor):
        first, stop = split.extent["range"]
        for start in range(first if cursor is None else cursor["row"], stop, self.config.chunk_rows):
            rows = np.arange(start, min(start + self.config.chunk_rows, stop))
            if self.config.fatal_row in rows:
                os.kill(os.getpid(), signal.SIGKILL)
            batch = pa.record_batch(
                {
                    "row": rows,
                    "x": np.where(rows == self.config.bad_row, "oops", rows.astype(str)).tolist(),
                    "label": rows % 2,
                    "pid": np.full(len(rows), os.getpid()),
                }
            ).select(self.columns)
            if self.config.awkward:
                yield None
                yield Chunk(batch.slice(0, 0), {"row": start})
                batch = pa.Table.from_batches([batch, batch.slice(0, 1), batch.slice(1)]).slice(len(rows))
            yield Chunk(batch, {"row": start + len(rows)})


def source(*files, reader=MemoryReader, **options):
    return configure(reader, {"uri": ["numbers://"], "files": list(files), **options}, Plugins())


class Rank(World):
    def from_leader(self, work):
        return work()

    def gather(self, value):
        return [value] * self.size


def saved(positions):
    """The ranks' positions after a trip through a checkpoint."""
    return Position.from_json(json.loads(json.dumps(Position.merge(positions).to_json())))
