"""The distinct items of a log, in memory that grows with the items and not with the log."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec import ReaderConfig, RecError
from rec.task import Conventions, Floats, ItemIndex, id_keys, in_column, in_one_chunk, name_of, read_batches
from rec_models.retrieval.config import RetrievalColumns
from rec_models.retrieval.seen import listed_ids, require_single_ids
from rec_models.retrieval.several_items import item_by_item

logger = logging.getLogger(__name__)

_LISTS = {kind.id for kind in (pa.list_(pa.null()), pa.large_list(pa.null()), pa.list_(pa.null(), 1))}


def logged_items(
    config: RetrievalColumns,
    names: Sequence[str],
    log: ReaderConfig,
    numbers: Collection[str],
    earlier: pa.Table | None,
    conventions: Conventions,
    seen_delimiter: str,
) -> tuple[pa.Table, Floats]:
    """Each item's last values of `names`, and its number of rows, in order of first appearance.

    The `earlier` items come first, and keep their values unless the log has them.
    """
    id_field, origin = config.item_id_field, name_of(log)
    # A history gives nothing of an item but its id.
    seen_field = config.seen_field if len(names) == 1 else None
    items = _Distinct(conventions)
    for listed in read_batches(
        log, [*names, seen_field or id_field], () if config.several_items else numbers
    ):
        rows = item_by_item(listed, config, names)
        with in_column(origin, id_field):
            items.add(rows.select(names), count=1)
        if seen_field:
            with in_column(origin, seen_field):
                ids = _listed_ids(rows[seen_field], seen_delimiter, rows[id_field].type, conventions)
            items.add(pa.record_batch([ids], names=[id_field]), count=0)
    if not items.parts:
        raise RecError("there is no item", where=origin, remedy=f"Give rows with an id in {id_field!r}.")
    items.merge()
    logged, counts = items.parts[0], items.counts[0]
    if seen_field and not counts.all():
        with in_column(origin, seen_field):
            keys = id_keys(logged[id_field], conventions)
            in_rows = ItemIndex(keys.filter(counts > 0), conventions)
            require_single_ids(in_rows, keys.filter(counts == 0), seen_delimiter)
    if items.varying:
        logger.warning(
            "In %s, one item has several values of %s. The catalogue takes the last. "
            "To choose them yourself, set retrieval.items.",
            origin,
            ", ".join(sorted(items.varying)),
        )
    return (logged, counts) if earlier is None else _after(earlier, logged, counts, conventions)


def _after(
    earlier: pa.Table, logged: pa.Table, counts: Floats, conventions: Conventions
) -> tuple[pa.Table, Floats]:
    """The earlier items in their order, then the new ones."""
    names = logged.column_names
    in_log = ItemIndex(logged.column(0), conventions).find(earlier.column(0))
    new = np.setdiff1d(np.arange(len(logged)), in_log)
    if not len(absent := np.flatnonzero(in_log < 0)):
        order = np.concatenate([in_log, new])
        return logged.take(order), counts[order]
    if lacking := [name for name in names[1:] if name not in earlier.column_names]:
        logger.warning(
            "The earlier run saved no %s for its items. The %s that are not in data.train are kept with "
            "those values missing, until they occur again. To give the values now, set retrieval.items.",
            ", ".join(lacking),
            f"{len(absent):,}",
        )
    others = [earlier[name] if name in earlier.column_names else pa.nulls(len(earlier)) for name in names[1:]]
    kept = pa.table([earlier.column(0), *others], names=names).take(absent)
    rows = pa.table({name: _joined(logged[name], kept[name], name, conventions) for name in names})
    in_log[absent] = len(logged) + np.arange(len(absent))
    order = np.concatenate([in_log, new])
    return rows.take(order), np.append(counts, np.zeros(len(absent)))[order]


def _joined(
    logged: pa.ChunkedArray, earlier: pa.ChunkedArray, name: str, conventions: Conventions
) -> pa.ChunkedArray:
    """Join the columns in the log's type if that keeps the earlier values exact, and otherwise as text."""
    if pa.types.is_null(logged.type):
        logged = logged.cast(earlier.type)
    is_nested = pa.types.is_nested(logged.type) or pa.types.is_nested(earlier.type)
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        cast = earlier.cast(logged.type)
        is_exact = is_nested or earlier.type == logged.type
        if is_exact or id_keys(cast, conventions).equals(id_keys(earlier, conventions)):
            return pa.chunked_array([*logged.chunks, *cast.chunks])
    if is_nested:
        raise RecError(
            f"the column {name!r} is {logged.type}, and in the earlier catalogue it is {earlier.type}",
            where="data.train",
            remedy="Give it its earlier type, or list the items in retrieval.items.",
        )
    return pa.chunked_array(
        [id_keys(each, conventions).view(pa.large_string()) for each in (logged, earlier)]
    )


class _Distinct:
    """Collects rows whose first column is an id, and merges repeats whenever the rows have doubled."""

    def __init__(self, conventions: Conventions) -> None:
        self._conventions = conventions
        self.parts: list[pa.Table] = []
        self.counts: list[Floats] = []
        self.varying: set[str] = set()
        self._keys: list[pa.Array] = []

    def add(self, rows: pa.RecordBatch, *, count: float) -> None:
        keys = id_keys(rows.column(0), self._conventions)
        has_id = pc.not_equal(keys, b"")
        if not has_id.true_count:
            return
        self.parts.append(pa.table(rows.filter(has_id)))
        self.counts.append(np.full(has_id.true_count, count, np.float64))
        self._keys.append(keys.filter(has_id))
        if sum(map(len, self.parts)) > 2 * len(self.parts[0]):
            self.merge()

    def merge(self) -> None:
        rows = in_one_chunk(pa.concat_tables(self.parts, promote_options="permissive"))
        keys = pa.concat_arrays(self._keys).dictionary_encode()
        codes = np.asarray(keys.indices)
        last = np.zeros(len(keys.dictionary), np.int64)
        np.maximum.at(last, codes, np.arange(len(codes)))
        for name in set(rows.column_names[1:]) - self.varying:
            column = rows[name].chunk(0)
            if not _same(column, column.take(last[codes])):
                self.varying.add(name)
        self.parts, self._keys = [rows.take(last)], [keys.dictionary]
        self.counts = [np.bincount(codes, np.concatenate(self.counts)).astype(np.float64)]


def _same(left: pa.Array, right: pa.Array) -> bool:
    """As `equals`, but NaN is the same as NaN."""
    if left.type.id in _LISTS:
        return left.value_lengths().equals(right.value_lengths()) and _same(left.flatten(), right.flatten())
    if pa.types.is_floating(left.type):
        return np.array_equal(np.asarray(left), np.asarray(right), equal_nan=True)
    return bool(left.equals(right))


def _listed_ids(column: pa.Array, delimiter: str, kind: pa.DataType, conventions: Conventions) -> pa.Array:
    """The distinct ids in a column of histories, in the type of the items' own column."""
    keys = listed_ids(column, delimiter, conventions)
    remedy = (
        f"The column is cut at {delimiter!r}. Check the feature's sequence_delim, or item_id_delim if no "
        "feature reads it, or declare the item id as a string in `input_fields`."
    )
    try:
        ids = keys.view(pa.large_string()).cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise RecError(f"item ids are {kind}, but one here is not: {error}", remedy=remedy) from None
    if (bad := pc.index(pc.equal(id_keys(ids, conventions), keys), False).as_py()) >= 0:
        what = f"item ids are {kind}, which cannot hold {keys[bad].as_py().decode(errors='replace')!r}"
        raise RecError(what, remedy=remedy)
    return ids
