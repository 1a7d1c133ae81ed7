"""Reading a job's catalogue, from its table of items or from its training rows."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec import Catalogue, ReaderConfig, RecError, id_text
from rec.task import Conventions, Int64s, name_of, read_batches
from rec_models.retrieval.config import RetrievalConfig
from rec_models.retrieval.item_attrs import read_attrs
from rec_models.retrieval.item_table import ItemTable
from rec_models.retrieval.logged_items import logged_items

ITEMS = "items.arrow"
"""The name of a catalogue's file, in a checkpoint and in an export."""


def load_items(content: bytes) -> pa.Table:
    """The rows that `Catalogue.dump` saved."""
    return pa.ipc.open_file(content).read_all()


def most_popular_first(catalogue: Catalogue | ItemTable, counts: NDArray[Any]) -> Int64s:
    """The index of every item, in the same order however the catalogue's rows are arranged.

    Items of equal count are shuffled, because the order of ids or of a table's rows can tell of later events.
    """
    ids = id_text(catalogue.rows[catalogue.id_field], catalogue.index.conventions).to_arrow()
    shuffled = np.random.default_rng(0).permutation(np.asarray(pc.sort_indices(ids), np.int64))
    return shuffled[np.argsort(-counts[shuffled], kind="stable")]


def load_catalogue(
    config: RetrievalConfig,
    columns: Sequence[str],
    train: ReaderConfig,
    numbers: Collection[str] = (),
    earlier: pa.Table | None = None,
    conventions: Conventions = "rec",
    seen_delimiter: str | None = None,
) -> Catalogue:
    """The items of `config.items`, or else the `earlier` ones and those of `train`, with `columns`.

    Features read those in `numbers` only as such.
    """
    id_field, user_id_field = config.item_id_field, config.user_id_field
    names = list(dict.fromkeys([id_field, *columns]))
    numbers = {*numbers, *filter(None, {config.weight_field} - set(names))} - {id_field}
    if config.items is None:
        delimiter = seen_delimiter or config.item_id_delim
        rows, counts = logged_items(config, names, train, numbers, earlier, conventions, delimiter)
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
