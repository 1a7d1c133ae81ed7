"""Each event's earlier items, from a stream that is sorted by user and time."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import rec

_ITEMS_AT_A_TIME = 2_000_000


def with_histories(events: Iterable[pa.RecordBatch], length: int, delimiter: str) -> Iterator[pa.RecordBatch]:
    """Newest first, since a sequence feature keeps its start. Only `length` items outlive a batch."""
    recent, step = pa.array([], pa.string()), max(1, _ITEMS_AT_A_TIME // length)
    for rows in (batch.slice(start, step) for batch in events for start in range(0, len(batch), step)):
        if (clash := pc.index(pc.match_substring(rows["what"], delimiter), True).as_py()) >= 0:
            raise rec.RecError(
                f"the item {rows['what'][clash].as_py()!r} holds the delimiter {delimiter!r}",
                remedy="Choose another --delimiter, and give it to the feature as sequence_delim.",
            )
        items = pa.concat_arrays([recent, rows["what"]])
        sizes = np.minimum(rows["before"].to_numpy(), length)
        offsets = np.concatenate([[0], sizes.cumsum()])
        previous = len(recent) + np.arange(len(rows)) - 1
        places = np.repeat(previous + offsets[:-1], sizes) - np.arange(offsets[-1])
        histories = pc.binary_join(
            pa.ListArray.from_arrays(offsets.astype(np.int32), items.take(places)), delimiter
        )
        yield rows.drop_columns(["what", "before"]).append_column("history", histories)
        recent = items[-length:]
