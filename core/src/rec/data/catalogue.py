"""All the items that can be recommended."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from rec.columns.column import ArrowColumn
from rec.columns.text import Int64s
from rec.columns.values import Conventions
from rec.data.item_attrs import read_attrs
from rec.data.logged_items import logged_items
from rec.data.retrieval import RetrievalConfig
from rec.errors import RecError
from rec.features.item_index import ItemIndex
from rec.io.reader import ReaderConfig
from rec.io.whole_tables import Floats, as_weights, in_column, in_one_chunk, name_of, read_batches

ITEMS = "items.arrow"
"""The name of a catalogue's file, in a checkpoint and in an export."""


class Catalogue:
    """A row for each item. Everywhere else, an item is its place here."""

    def __init__(
        self,
        id_field: str,
        rows: pa.Table,
        *,
        counts: Floats | ReaderConfig | None = None,
        weights: ArrowColumn | None = None,
        user_id_field: str | None = None,
        origin: str = "the catalogue",
        conventions: Conventions = "rec",
    ) -> None:
        """`counts` may be the source in which to count. Unset, each item counts once."""
        self.id_field = id_field
        self.user_id_field = user_id_field
        self.rows = in_one_chunk(rows)
        self._counts = counts
        self._weights = weights
        self._origin = origin
        with in_column(origin, id_field):
            self.index = ItemIndex(self.rows[id_field], conventions)
            self._check_ids()

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Int64s) -> pa.RecordBatch:
        """The rows of these items. Those of -1 are null."""
        indices = pa.array(places, pa.int64(), mask=places < 0)
        columns = [column.chunk(0).take(indices) for column in self.rows.columns]
        return pa.record_batch(columns, schema=self.rows.schema)

    def dump(self) -> bytes:
        """The rows as an Arrow file of one batch, whose first column is the id."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, self.rows.schema) as writer:
            writer.write(self.rows)
        return bytes(sink.getvalue())

    @cached_property
    def counts(self) -> Floats:
        """Each item's number of rows in `data.train`."""
        if not isinstance(source := self._counts, ReaderConfig):
            return np.ones(len(self)) if source is None else source
        counts = np.zeros(len(self))
        for rows in read_batches(source, [self.id_field]):
            with in_column(name_of(source), self.id_field):
                places = self.index.find(rows[self.id_field])
            np.add.at(counts, places[places >= 0], 1.0)
        return counts

    @cached_property
    def weights(self) -> Floats:
        """What samplers draw by: the table's weights, or else `counts`. Some are above 0, and none below."""
        if self._weights is None:
            if not self.counts.any():
                remedy = f"Check that {self.id_field!r} holds the same ids in both, or set a weight_field."
                raise RecError("none of these items is in data.train", where=self._origin, remedy=remedy)
            # An item that is never a negative would keep whatever score it starts with.
            return self.counts.clip(min=1)
        try:
            weights = as_weights(self._weights)
        except RecError as error:
            raise error.within(self._origin) from None
        if not weights.any():
            raise RecError(
                "every weight is 0", where=self._origin, remedy="Give some items a weight above 0."
            )
        return weights

    def _check_ids(self) -> None:
        if not len(self):
            raise RecError("there is no item", remedy="Give at least one row with an id.")
        ids = self.rows[self.id_field]
        places = self.index.find(ids)
        if (places < 0).any():
            raise RecError(f"row {places.argmin() + 1} has no id", remedy="Fill it in, or remove the row.")
        if len(repeats := np.flatnonzero(places != np.arange(len(self)))):
            row = int(repeats[0])
            what = f"the id {ids[row].as_py()!r} is in rows {places[row] + 1} and {row + 1}"
            raise RecError(what, remedy="Keep one row for each item.")


def load_items(content: bytes) -> pa.Table:
    """The rows that `Catalogue.dump` saved."""
    return pa.ipc.open_file(content).read_all()


def load_catalogue(
    config: RetrievalConfig,
    columns: Sequence[str],
    train: ReaderConfig,
    numbers: Collection[str] = (),
    earlier: pa.Table | None = None,
    conventions: Conventions = "rec",
) -> Catalogue:
    """The items of `config.items`, or else the `earlier` ones and those of `train`, with `columns`.

    Features read those in `numbers` only as such.
    """
    id_field, user_id_field = config.item_id_field, config.user_id_field
    names = list(dict.fromkeys([id_field, *columns]))
    numbers = {*numbers, *filter(None, {config.weight_field} - set(names))} - {id_field}
    if config.items is None:
        rows, counts = logged_items(config, names, train, numbers, earlier, conventions)
        return Catalogue(
            id_field,
            rows,
            counts=counts,
            user_id_field=user_id_field,
            origin=name_of(train),
            conventions=conventions,
        )
    if config.attr_fields:
        rows, weights = read_attrs(config, names, train)
    else:
        batches = list(read_batches(config.items, [*names, config.weight_field or id_field], numbers))
        if not batches:
            raise RecError(
                "there is no item", where=name_of(config.items), remedy="Give a row for each item."
            )
        table = pa.Table.from_batches(batches)
        rows, weights = table.select(names), table[config.weight_field] if config.weight_field else None
    return Catalogue(
        id_field,
        rows,
        counts=train,
        weights=weights,
        user_id_field=user_id_field,
        origin=name_of(config.items),
        conventions=conventions,
    )
