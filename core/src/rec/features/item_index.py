"""From raw ids to their indices in a table."""

import numpy as np
import pyarrow as pa

from rec.columns.column import ArrowColumn, Column
from rec.columns.ragged import Ragged
from rec.columns.text import Int64s, Text
from rec.columns.values import Conventions, as_text
from rec.errors import RecError
from rec.features.bucketizers import Vocabulary, WordIds


class ItemIndex:
    """Maps item ids to their indices. Forked workers share the memory of its hash table.

    Ids are compared as features compare them, so `42`, `42.0` and `"42"` are the same id. If an id is
    repeated, its first index counts.
    """

    def __init__(self, ids: ArrowColumn, conventions: Conventions = "rec") -> None:
        self.conventions = conventions
        words = id_text(ids, conventions).decoded()
        filled = words.is_filled()
        self._size = len(words)
        entries = WordIds(words.compress(filled), np.flatnonzero(filled))
        self._vocabulary = Vocabulary(entries, unknown=-1, rows=self._size)
        self._vocabulary(Text.of([]))  # Builds the table now, rather than in each worker.

    def find(self, column: ArrowColumn) -> Int64s:
        """The item index of each id, or -1 for one that is unknown or null."""
        return self._vocabulary(id_text(column, self.conventions))

    def find_lists(self, column: ArrowColumn, delimiter: str) -> Ragged[Int64s]:
        """The item indices of each cell's distinct ids, in the order written. Each unknown id is a -1.

        A cell is one id, a list, or delimited text.
        """
        cells = Column.read(column, self.conventions).cells(delimiter)
        ids = as_text(cells.values, self.conventions)
        item_indices = self._vocabulary(ids)
        codes = item_indices.copy()
        if len(unknown := np.flatnonzero(item_indices < 0)):
            codes[unknown] = self._size + np.asarray(ids[unknown].to_arrow().dictionary_encode().indices, int)
        rows = np.repeat(np.arange(len(cells)), cells.lengths)
        is_first = np.zeros(len(item_indices), np.bool_)
        is_first[np.unique(rows * (self._size + len(unknown)) + codes, return_index=True)[1]] = True
        return Ragged(item_indices, cells.lengths).keep(is_first)


def id_text(column: ArrowColumn, conventions: Conventions = "rec") -> Text:
    """The text that names each row's id, which is empty where there is none."""
    read = Column.read(column, conventions)
    if read.levels:
        raise RecError(
            f"a cell must hold one id, but the type is {column.type}", remedy="Give each id a row."
        )
    text = as_text(read.values, conventions)
    if read.present is None:
        return text
    text = text.decoded()
    return Text(text.data, text.starts, np.where(read.present, text.ends, text.starts))


def id_keys(column: ArrowColumn, conventions: Conventions = "rec") -> pa.Array:
    """`id_text` as an Arrow array, for Arrow's joins and comparisons."""
    return id_text(column, conventions).to_arrow()
