"""Each event's earlier items, from a stream that is sorted by user and time."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ITEMS_AT_A_TIME = 2_000_000


def with_histories(
    events: Iterable[pa.RecordBatch], item: str, delimiter: str | None
) -> Iterator[pa.RecordBatch]:
    """The rows that are `kept`, each with `length` values of the column `item`, as a list or joined.

    A history is newest first, since a feature keeps the start. It holds only events whose `enters` is set,
    and skips the latest `tied` of them. Between batches, only the last `reach` items of one user are kept.
    """
    recent = None
    for batch in events:
        enters, kept = (batch[name].to_numpy(zero_copy_only=False) for name in ("enters", "kept"))
        recent = batch[item][:0] if recent is None else recent
        items = pa.concat_arrays([recent, batch[item].filter(enters)])
        newest = (len(recent) - 1 + enters.cumsum() - enters - batch["tied"].to_numpy())[kept]
        lengths = batch["length"].to_numpy()[kept]
        rows = batch.drop_columns(["what", "enters", "kept", "tied", "length", "reach"]).filter(kept)
        _, starts = np.unique(lengths.cumsum() // _ITEMS_AT_A_TIME, return_index=True)
        for start, end in pairwise([*starts, len(rows)]):
            sizes = lengths[start:end]
            offsets = np.concatenate([[0], sizes.cumsum()])
            indices = np.repeat(newest[start:end] + offsets[:-1], sizes) - np.arange(offsets[-1])
            lists = pa.ListArray.from_arrays(offsets.astype(np.int32), items.take(indices))
            yield rows[start:end].append_column(
                "history", pc.binary_join(lists, delimiter) if delimiter else lists
            )
        recent = items[len(items) - batch["reach"][-1].as_py() :]
