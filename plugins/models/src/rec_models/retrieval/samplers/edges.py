"""Which items each user has an edge to."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec import Catalogue, ReaderConfig, RecError
from rec.task import (
    Floats,
    Int64s,
    ItemIndex,
    as_weights,
    id_keys,
    in_column,
    name_of,
    read_batches,
    schema_of,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Edges:
    """Distinct edges in flat arrays, sorted by user and then by item."""

    users: ItemIndex
    item_count: int
    keys: Int64s
    """For each edge, its user's index times `item_count`, plus its item's index."""
    offsets: Int64s
    """Where each user's edges start, and where the last one's end."""

    def spans(self, users: Int64s) -> tuple[Int64s, Int64s]:
        """Where these users' edges start and end. An unknown user has none."""
        return np.where(users < 0, 0, self.offsets[users]), self.offsets[users + 1]

    def find(self, users: Int64s, items: Int64s) -> Int64s:
        """The edge between each pair of a user and an item, or -1."""
        if not len(self.keys):
            return np.full(len(users), -1)
        keys = users * self.item_count + items
        edges = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where((self.keys[edges] == keys) & (items >= 0), edges, -1)


@dataclass(frozen=True)
class EdgeTable:
    """A source of edges, and its columns."""

    source: ReaderConfig
    user_field: str
    item_field: str
    weight_field: str | None = None

    @classmethod
    def of(
        cls, source: ReaderConfig, user_field: str | None, item_field: str | None, catalogue: Catalogue
    ) -> "EdgeTable":
        """Columns that are not named have the job's names, unless the header is typed, as in `user:int64`."""
        user, item = user_field or catalogue.user_id_field or "", item_field or catalogue.id_field
        names = schema_of(source, [name for name in (user, item) if name]).names
        if len(names) == 3 and all(":" in name for name in names):
            return cls(source, user_field or names[0], item_field or names[1], names[2])
        return cls(source, user, item)

    def read(self, catalogue: Catalogue, *, without: Edges | None = None) -> tuple[Edges, Floats]:
        """The edges, and their weights. Repeats add up their weights, and an edge of weight 0 is left out."""
        names, users, items, weights = self._read_rows(catalogue)
        keep = weights > 0
        if without:
            keep &= without.find(without.users.find(names)[users], items) < 0
        keys, repeats = np.unique((users * len(catalogue) + items)[keep], return_inverse=True)
        offsets = np.searchsorted(keys, np.arange(len(names) + 1) * len(catalogue))
        edges = Edges(ItemIndex(names, catalogue.index.conventions), len(catalogue), keys, offsets)
        if not self.weight_field:
            return edges, np.ones(len(keys))
        return edges, np.bincount(repeats, weights[keep]).astype(np.float64)

    def _read_rows(self, catalogue: Catalogue) -> tuple[pa.Array, Int64s, Int64s, Floats]:
        """The distinct users, and each usable row's user among them, item and weight."""
        origin, total = name_of(self.source), 0
        users, items, weights = [], [], []
        columns = [self.user_field, self.item_field, self.weight_field or self.item_field]
        for rows in read_batches(self.source, columns):
            total += len(rows)
            with in_column(origin, self.user_field):
                names = id_keys(rows[self.user_field], catalogue.index.conventions)
            with in_column(origin, self.item_field):
                item_index = catalogue.index.find(rows[self.item_field])
            with in_column(origin, columns[2]):
                amounts = as_weights(rows[self.weight_field]) if self.weight_field else np.ones(len(rows))
            usable = (item_index >= 0) & np.asarray(pc.not_equal(names, b""))
            users.append(names.filter(usable).dictionary_encode())
            items.append(item_index[usable])
            weights.append(amounts[usable])
        if not (count := sum(map(len, items))):
            remedy = f"Check that {self.user_field!r} holds users, and {self.item_field!r} items."
            raise RecError("no edge joins a user to an item of the catalogue", where=origin, remedy=remedy)
        if count < total:
            message = "%s: %d of %d edges have no user, or an item outside the catalogue, and are left out."
            logger.warning(message, origin, total - count, total)
        coded = pa.chunked_array(users).combine_chunks()
        return (
            coded.dictionary,
            np.asarray(coded.indices, np.int64),
            np.concatenate(items),
            np.concatenate(weights),
        )
