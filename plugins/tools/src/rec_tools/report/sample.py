"""A bounded, fair sample of a source's rows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

import rec

SAMPLE_ROWS = 20_000
READ_WHOLE_ROWS = 1_000_000
"""A larger source is read only at `PLACES` evenly spaced places."""
PLACES = 16


def draw_sample(reader: rec.BaseReader, source_rows: int, random: np.random.Generator) -> pa.Table:
    """Rows in random order: each row read draws a number, and the smallest draws are kept."""
    kept, draws, bar = reader.selected_schema.empty_table(), np.empty(0), 1.0
    for rows in _whole(reader) if source_rows <= READ_WHOLE_ROWS else _in_places(reader):
        own = random.random(len(rows))
        kept = pa.concat_tables([kept, pa.table(rows.filter(own < bar))])
        draws = np.concatenate([draws, own[own < bar]])
        if len(draws) > 2 * SAMPLE_ROWS:
            best = np.argsort(draws)[:SAMPLE_ROWS]
            kept, draws = kept.take(best), draws[best]
            bar = draws[-1]
    return kept.take(np.argsort(draws)[:SAMPLE_ROWS]).combine_chunks()


def _whole(reader: rec.BaseReader) -> Iterator[pa.RecordBatch]:
    for split in reader.make_plan(1).splits:
        yield from (chunk.rows for chunk in reader.read_chunks(split, None) if chunk)


def _in_places(reader: rec.BaseReader) -> Iterator[pa.RecordBatch]:
    """The first rows of some splits, each in proportion to the share of the source that it stands for."""
    splits = reader.make_plan(PLACES).splits
    ends = np.cumsum([max(split.size, 1) for split in splits])
    marks = (np.arange(PLACES) + 0.5) / PLACES * ends[-1]
    for index, count in Counter(np.searchsorted(ends, marks).tolist()).items():
        wanted = count * SAMPLE_ROWS // 2
        with closing(reader.read_chunks(splits[index], None)) as chunks:
            for chunk in filter(None, chunks):
                yield chunk.rows[:wanted]
                if (wanted := wanted - len(chunk.rows)) <= 0:
                    break
