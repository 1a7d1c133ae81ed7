"""A bounded, fair sample of a source's rows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

import rec
from rec_tools.reservoir import Reservoir

SAMPLE_ROWS = 20_000
READ_WHOLE_ROWS = 1_000_000
"""A larger source is read only at `STRETCHES` evenly spaced points."""
STRETCHES = 16


def draw_sample(reader: rec.BaseReader, source_rows: int, random: np.random.Generator) -> pa.Table:
    """At most `SAMPLE_ROWS` rows, in random order."""
    reservoir = Reservoir(reader.selected_schema, random, SAMPLE_ROWS)
    for rows in _whole(reader) if source_rows <= READ_WHOLE_ROWS else _stretches(reader):
        reservoir.add(pa.table(rows))
    return reservoir.sample()


def _whole(reader: rec.BaseReader) -> Iterator[pa.RecordBatch]:
    for split in reader.make_plan(1).splits:
        yield from (chunk.rows for chunk in reader.read_chunks(split, None) if chunk)


def _stretches(reader: rec.BaseReader) -> Iterator[pa.RecordBatch]:
    """The first rows of some splits, each in proportion to the share of the source that it stands for."""
    splits = reader.make_plan(STRETCHES).splits
    ends = np.cumsum([max(split.size, 1) for split in splits])
    marks = (np.arange(STRETCHES) + 0.5) / STRETCHES * ends[-1]
    for index, count in Counter(np.searchsorted(ends, marks).tolist()).items():
        wanted = count * SAMPLE_ROWS // 2
        with closing(reader.read_chunks(splits[index], None)) as chunks:
            for chunk in filter(None, chunks):
                yield chunk.rows[:wanted]
                if (wanted := wanted - len(chunk.rows)) <= 0:
                    break
