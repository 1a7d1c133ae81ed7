"""Maps and weighted ids, which arrive as map columns or as `key:value` text."""

import numpy as np
from numpy import uint64

from rec.columns.jit import Bytes, Ints, IntsOut, Kernel
from rec.columns.ragged import Ragged
from rec.columns.text import Text
from rec.columns.values import Values, as_finite_float32, as_numbers, show
from rec.errors import RecError


def split_pairs(cells: Ragged[Values], delimiter: str = ":") -> Ragged[Values]:
    """Keys with `paired` values. A map is returned as it is.

    A token is cut at its last `delimiter`, so a key may hold one. A bare key is paired with empty text.
    """
    if cells.paired is not None:
        return cells
    if not isinstance(cells.values, Text):
        nowhere = np.zeros(len(cells.values), np.int64)
        return Ragged(cells.values, cells.lengths, Text(np.empty(0, np.uint8), nowhere, nowhere))
    keys, values = _cut_at_last(cells.values, delimiter)
    return Ragged(keys, cells.lengths, values)


def entries_of(cells: Ragged[Values], delimiter: str = ":") -> Ragged[Values]:
    """As `split_pairs`, but leaving out the keys that have no value, as a map column does."""
    pairs = split_pairs(cells, delimiter)
    return pairs.keep(pairs.paired.is_filled()) if isinstance(pairs.paired, Text) else pairs


def values_of(pairs: Ragged[Values]) -> Values:
    """The value beside each key."""
    assert pairs.paired is not None
    return pairs.paired


def _cut_at_last(text: Text, delimiter: str) -> tuple[Text, Text]:
    """What stands before and after the last `delimiter` of each string. Without one, all is before."""
    pattern = np.frombuffer(delimiter.encode(), np.uint8)
    cuts = np.empty(len(text.starts), np.int64)
    _find_last(text.data, text.starts, text.ends, pattern, cuts)
    after = np.minimum(cuts + len(pattern), text.ends)
    return Text(text.data, text.starts, cuts, text.codes), Text(text.data, after, text.ends, text.codes)


@Kernel
def _find_last(data: Bytes, starts: Ints, ends: Ints, pattern: Bytes, offsets: IntsOut) -> None:
    """Where `pattern` last starts in each span, or the span's end."""
    for i in range(len(starts)):
        offsets[i] = ends[i]
        for at in range(ends[i] - len(pattern), starts[i] - 1, -1):
            same = 0
            while same < len(pattern) and data[uint64(at + same)] == pattern[same]:
                same += 1
            if same == len(pattern):
                offsets[i] = at
                break


def with_weights(cells: Ragged[Values]) -> Ragged[Values]:
    """Ids that are `paired` with float32 weights."""
    pairs = split_pairs(cells)
    assert pairs.paired is not None
    for part, kind in ((pairs.paired, "weight"), (pairs.values, "id")):
        if isinstance(part, Text) and not (filled := part.is_filled()).all():
            what = f"{show(cells.values, filled.argmin())} has no {kind}"
            raise RecError(what, remedy="Write each value as id:weight, or give a map.")
    return Ragged(pairs.values, pairs.lengths, as_finite_float32(as_numbers(pairs.paired)))


def without_weights(cells: Ragged[Values]) -> Ragged[Values]:
    """Refuse a map, whose values would be lost."""
    if cells.paired is not None:
        raise RecError("it is a map", remedy="Use a lookup feature, or an id with weighted: true.")
    return cells
