"""Each event's earlier items, from a stream that is sorted by user and time."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ITEMS_AT_A_TIME = 2_000_000


def with_histories(events: Iterable[pa.RecordBatch], delimiter: str) -> Iterator[pa.RecordBatch]:
    """The rows that are `kept`, each with `length` items: newest first, as a feature keeps the start.

    Only the items of one user, as far as a history may `reach`, outlive a batch.
    """
    recent = pa.array([], pa.string())
    for batch in events:
        items = pa.concat_arrays([recent, batch["what"]])
        previous = len(recent) - 1 + np.flatnonzero(batch["kept"].to_numpy(zero_copy_only=False))
        rows = batch.filter(batch["kept"])
        lengths = rows["length"].to_numpy()
        rows = rows.drop_columns(["what", "kept", "length", "reach"])
        _, starts = np.unique(lengths.cumsum() // _ITEMS_AT_A_TIME, return_index=True)
        for start, end in pairwise([*starts, len(rows)]):
            sizes = lengths[start:end]
            offsets = np.concatenate([[0], sizes.cumsum()])
            places = np.repeat(previous[start:end] + offsets[:-1], sizes) - np.arange(offsets[-1])
            lists = pa.ListArray.from_arrays(offsets.astype(np.int32), items.take(places))
            yield rows[start:end].append_column("history", pc.binary_join(lists, delimiter))
        recent = items[-batch["reach"][-1].as_py() :]
