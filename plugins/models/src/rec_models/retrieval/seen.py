"""Columns that list a user's items."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec import Ragged, RecError, as_text
from rec.task import ArrowColumn, Column, Conventions, Int64s, ItemIndex

_USUAL_DELIMITERS = ";,| \t\x1d\x03"
_AROUND_AN_ID = " []{}()'\""
_IDS_TRIED = 256


def find_seen(index: ItemIndex, column: ArrowColumn, delimiter: str) -> Ragged[Int64s]:
    """Where the items of each cell are in the catalogue. Text that is cut otherwise is refused."""
    seen = index.find_lists(column, delimiter)
    # Text that is cut at the wrong character leaves a good part of the ids unknown.
    if 10 * np.count_nonzero(seen.values < 0) > len(seen.values):
        ids = listed_ids(column, delimiter, index.conventions)
        require_single_ids(index, ids.filter(index.find(ids) < 0), delimiter)
    return seen


def seen_in(columns: Any, name: str, index: ItemIndex, delimiter: str) -> Ragged[Int64s]:
    """`find_seen` for one of a batch's columns, which an error then names."""
    try:
        return find_seen(index, columns[name], delimiter)
    except RecError as error:
        raise error.within(f"column {name!r}") from None


def listed_ids(column: ArrowColumn, delimiter: str, conventions: Conventions) -> pa.Array:
    """The distinct ids in all the cells, as bytes."""
    return as_text(Column.read(column, conventions).cells(delimiter).values, conventions).to_arrow().unique()


def require_single_ids(index: ItemIndex, unknown: pa.Array, delimiter: str) -> None:
    """Refuse these `unknown` ids if most turn into known items once they are cut at another character."""
    tried = unknown[:_IDS_TRIED].view(pa.large_string())
    for other in dict.fromkeys(delimiter + _USUAL_DELIMITERS):
        lists = pc.split_pattern(tried, other)
        pieces, lengths = pc.ascii_trim(lists.flatten(), _AROUND_AN_ID), np.asarray(lists.value_lengths())
        known = Ragged(found := index.find(pieces), lengths.astype(np.int32)).keep(found >= 0).lengths
        are_items = 2 * known > lengths
        if 2 * are_items.sum() <= len(tried) or known.sum() < 2:
            continue
        example = tried[int(are_items.argmax())].cast(pa.large_binary()).as_py()[:80].decode(errors="replace")
        remedy = (
            f"Set the sequence_delim or separator of the feature that reads this column to {other!r}, "
            "or retrieval.item_id_delim if none does."
            if other != delimiter
            else "Remove the spaces, brackets and quotes around the ids."
        )
        raise RecError(
            f"it is cut at {delimiter!r}, but then {example!r} is taken for one item", remedy=remedy
        )
