"""Each event's earlier items, from a stream that is sorted by user and time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ITEMS_AT_A_TIME = 2_000_000


def with_histories(
    events: Iterable[pa.RecordBatch], columns: Sequence[str], delimiter: str | None
) -> Iterator[pa.RecordBatch]:
    """The rows that are `kept`. Each of `columns` becomes its `length` earlier values, as a list or joined.

    A history is newest first, since a feature keeps the start. It holds only `positive` events, and skips
    the latest `tied` of them. Between batches, only the last `reach` events of one user are kept.
    """
    recent = None
    for batch in events:
        positive, kept = (batch[name].to_numpy(zero_copy_only=False) for name in ("positive", "kept"))
        arriving = batch.select(columns).filter(positive)
        recent = arriving[:0] if recent is None else recent
        values = pa.concat_batches([recent, arriving])
        newest = (len(recent) - 1 + positive.cumsum() - positive - batch["tied"].to_numpy())[kept]
        lengths = batch["length"].to_numpy()[kept]
        rows = batch.drop_columns([*columns, "item", "kept", "tied", "length", "reach"]).filter(kept)
        _, starts = np.unique(lengths.cumsum() * len(columns) // _ITEMS_AT_A_TIME, return_index=True)
        for start, end in pairwise([*starts, len(rows)]):
            sizes, some = lengths[start:end], rows[start:end]
            offsets = np.concatenate([[0], sizes.cumsum()])
            indices = np.repeat(newest[start:end] + offsets[:-1], sizes) - np.arange(offsets[-1])
            for name in columns:
                lists = pa.ListArray.from_arrays(offsets.astype(np.int32), values[name].take(indices))
                some = some.append_column(name, pc.binary_join(lists, delimiter) if delimiter else lists)
            yield some
        recent = values[len(values) - batch["reach"][-1].as_py() :]
