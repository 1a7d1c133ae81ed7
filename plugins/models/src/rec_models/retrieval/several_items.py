"""Rows that list several items, as a row for each."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec import RecError
from rec.task import Int64s
from rec_models.retrieval.config import RetrievalColumns


def item_by_item(
    rows: pa.RecordBatch, config: RetrievalColumns, of_items: Sequence[str] = ()
) -> pa.RecordBatch:
    """With `several_items`, the id and the columns `of_items` are cut, and the others are repeated."""
    if not config.several_items:
        return rows
    items, counts = listed_items(rows, [config.item_id_field, *of_items], config.item_id_delim)
    owners = np.arange(len(rows)).repeat(counts)
    return pa.record_batch(
        {name: items[name] if name in items else rows[name].take(owners) for name in rows.column_names}
    )


def listed_items(
    columns: pa.RecordBatch | dict[str, pa.Array], names: Sequence[str], delimiter: str
) -> tuple[dict[str, pa.Array], Int64s]:
    """The entries of these columns end to end, and how many each row has."""
    cut = {name: _entries(columns[name], delimiter) for name in names}
    counts = cut[names[0]][1]
    for name, (_, own) in cut.items():
        if len(unequal := np.flatnonzero(own != counts)):
            raise RecError(
                f"a row lists {own[unequal[0]]} item(s) here, and {counts[unequal[0]]} in {names[0]!r}",
                where=f"column {name!r}",
                remedy=f"Give it an entry for each item, as a list or as text cut by {delimiter!r}.",
            )
    return {name: entries for name, (entries, _) in cut.items()}, counts


def _entries(column: pa.Array | pa.ChunkedArray, delimiter: str) -> tuple[pa.Array, Int64s]:
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        column = pc.split_pattern(pc.if_else(pc.equal(column, ""), None, column), delimiter)
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return column.flatten(), np.asarray(pc.list_value_length(column).fill_null(0), np.int64)
    return column.drop_null(), np.asarray(column.is_valid(), np.int64)
