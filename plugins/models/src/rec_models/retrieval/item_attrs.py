"""Item tables with the columns `id`, `weight` and `attrs`, whose header may give types, as in `id:int64`."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rec import ReaderConfig, RecError
from rec.task import id_keys, in_column, name_of, read_batches, schema_of, suggest
from rec_models.retrieval.config import RetrievalConfig

_HEADER = ("id", "weight", "attrs")
_LIST_SEPARATOR = "\x1d"


def read_attrs(
    config: RetrievalConfig, names: Sequence[str], train: ReaderConfig
) -> tuple[pa.Table, pa.ChunkedArray]:
    """The columns `names`, of which the first is the id, and the weights."""
    assert config.items is not None
    assert config.attr_fields is not None
    origin = name_of(config.items)
    for name in names[1:]:
        if name not in config.attr_fields:
            what = f"an item feature reads {name!r}, which is not listed"
            raise RecError(what, where="retrieval.attr_fields", remedy=suggest(name, config.attr_fields))
    header = {name.partition(":")[0].strip().lower(): name for name in schema_of(config.items, _HEADER).names}
    # TorchEasyRec's tables of tree nodes have other names for the last column.
    for name in header.keys() & {"feature", "features"}:
        header.setdefault("attrs", header[name])
    id_name, weight_name, attrs_name = (header.get(name, name) for name in _HEADER)
    batches, weights, unread = [], [], None
    try:
        lists = {field.name for field in schema_of(train, names) if _is_flat_list(field.type)}
    except RecError as error:  # The training rows are needed only if an item has several values.
        lists, unread = set(), error
    for rows in read_batches(config.items, [id_name, weight_name, attrs_name], [weight_name]):
        with in_column(origin, id_name):
            ids = _as_declared(rows[id_name], id_name)
        with in_column(origin, attrs_name):
            attrs = _split(rows[attrs_name], config.attr_fields, config.attr_delimiter)
            _check_same_ids(ids, attrs.get(names[0], ids))
        if unread and any(pc.match_substring(attrs[name], _LIST_SEPARATOR).true_count for name in names[1:]):
            raise unread
        columns = [
            pc.split_pattern(attrs[name], _LIST_SEPARATOR) if name in lists else attrs[name]
            for name in names[1:]
        ]
        batches.append(pa.record_batch([ids, *columns], names=list(names)))
        weights.append(rows[weight_name])
    if not batches:
        raise RecError("there is no item", where=origin, remedy="Give a row for each item.")
    return pa.Table.from_batches(batches), pa.chunked_array(weights)


def _is_flat_list(kind: pa.DataType) -> bool:
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and not pa.types.is_nested(kind.value_type)


def _as_declared(ids: pa.Array, name: str) -> pa.Array:
    try:
        return ids.cast(pa.int64()) if name.lower() == "id:int64" else ids
    except pa.ArrowInvalid as error:
        raise RecError(f"an id is no integer: {error}", remedy="Name the column `id:string`.") from None


def _split(attrs: pa.Array, fields: Sequence[str], delimiter: str) -> dict[str, pa.Array]:
    try:
        text = attrs.cast(pa.string()).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise RecError(f"its type is {attrs.type}", remedy="Give delimited text.") from None
    parts = pc.split_pattern(text, delimiter)
    if (bad := pc.index(pc.equal(pc.list_value_length(parts), len(fields)), False).as_py()) >= 0:
        raise RecError(
            f"{text[bad].as_py()[:80]!r} has {len(parts[bad])} values, but attr_fields names {len(fields)}",
            remedy=f"Name every value, and choose an attr_delimiter that is in none. It is {delimiter!r}.",
        )
    return {name: pc.list_element(parts, index) for index, name in enumerate(fields)}


def _check_same_ids(ids: pa.Array, listed: pa.Array) -> None:
    if (bad := pc.index(pc.equal(id_keys(ids), id_keys(listed)), False).as_py()) >= 0:
        raise RecError(
            f"the item {ids[bad].as_py()!r} has another id here, {listed[bad].as_py()!r}",
            remedy="Give both columns the id that the item has in data.train.",
        )
