"""Finds keys in maps, cell by cell, in time that is linear in both."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import uint64

from rec.columns import kernels
from rec.columns.jit import Bytes, Ints, IntsOut, Kernel
from rec.columns.ragged import Ragged
from rec.columns.text import Int64s, Mask, Text, offsets_of
from rec.columns.values import Conventions, Values, as_text
from rec.features.bucketizers import Bucketizer, Vocabulary, WordIds

_HASHES = 2**63 - 1


def find_keys(keys: Ragged[Values], among: Ragged[Values], conventions: Conventions = "rec") -> Int64s:
    """For each key, its first index in `among.values` within the same cell, or -1. Keys compare as ids."""
    indices = np.empty(len(keys.values), np.int64)
    buckets = np.empty(4 * int(among.lengths.max(initial=0)), np.int64)
    chains = np.empty(len(among.values), np.int64)
    _find_keys(*_hashed(keys, conventions), *_hashed(among, conventions), buckets, chains, indices)
    return indices


def is_first(keys: Ragged[Values], conventions: Conventions) -> Mask:
    """Which keys are not repeats of an earlier one in their cell."""
    first: Mask = find_keys(keys, keys, conventions) == np.arange(len(keys.values))
    return first


def labelled(*parts: str | Values, conventions: Conventions) -> Text:
    """The text of each part, joined by `_`. A string is the same in every result."""
    joined = pc.binary_join_element_wise(
        *(
            pa.scalar(part.encode(), pa.large_binary())
            if isinstance(part, str)
            else as_text(part, conventions).to_arrow()
            for part in (*parts, "_")
        )
    )
    return Text.from_arrow(joined)


def for_joined_text(bucketizer: Bucketizer | None, conventions: Conventions) -> Bucketizer | None:
    """Booleans are joined as digits, so a vocabulary that lists `true_red` must also know `1_red`."""
    if conventions == "pyfg" or not isinstance(bucketizer, Vocabulary):
        return bucketizer
    words, ids = bucketizer.entries
    parts, counts = words.split("_")
    if (usual := parts.with_usual_timestamps().with_booleans_as_digits()) is parts:
        return bucketizer
    lists = pa.LargeListArray.from_arrays(offsets_of(counts), usual.to_arrow())
    respelt = Text.from_arrow(pc.binary_join(lists, pa.scalar(b"_", pa.large_binary())))
    return Vocabulary(
        WordIds(Text.joined(words, respelt), np.tile(ids, 2)),
        unknown=bucketizer.unknown,
        rows=bucketizer.rows,
        shares_unknown_row=bucketizer.shares_unknown_row,
        conventions=conventions,
    )


def _hashed(cells: Ragged[Values], conventions: Conventions) -> tuple[Bytes, Ints, Ints, Ints, Ints]:
    text = as_text(cells.values, conventions)
    spans = text.decoded()
    return spans.data, spans.starts, spans.ends, text.map(kernels.hash_into_buckets, _HASHES), cells.offsets


@Kernel
def _find_keys(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    hashes: Ints,
    offsets: Ints,
    map_data: Bytes,
    map_starts: Ints,
    map_ends: Ints,
    map_hashes: Ints,
    map_offsets: Ints,
    buckets: IntsOut,
    chains: IntsOut,
    indices: IntsOut,
) -> None:
    """Build a chained hash table for each cell. `buckets` has room for four times the longest map."""
    indices[:] = -1
    for cell in range(len(offsets) - 1):
        first, end = map_offsets[cell], map_offsets[cell + 1]
        if first == end or offsets[cell] == offsets[cell + 1]:
            continue
        size = 2
        while size < 2 * (end - first):
            size *= 2
        buckets[:size] = -1
        for entry in range(end - 1, first - 1, -1):  # Backwards, so that the first of equal keys leads.
            bucket = uint64(map_hashes[entry] & (size - 1))
            chains[entry] = buckets[bucket]
            buckets[bucket] = entry
        for key in range(offsets[cell], offsets[cell + 1]):
            start, width = starts[key], ends[key] - starts[key]
            entry = buckets[uint64(hashes[key] & (size - 1))]
            while entry >= 0:
                map_start, same = map_starts[entry], 0
                if map_hashes[entry] == hashes[key] and map_ends[entry] - map_start == width:
                    while same < width and data[uint64(start + same)] == map_data[uint64(map_start + same)]:
                        same += 1
                    if same == width:
                        indices[key] = entry
                        break
                entry = chains[entry]
