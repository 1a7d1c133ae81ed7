"""Limiting how many items share a semantic id."""

from contextlib import closing
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec import ReaderConfig, RecError
from rec.task import Int64s, Kernel, Loader, in_one_chunk, name_of, to_arrow
from rec_models.semantic.exported import CodeExport
from rec_models.semantic.quality import errors_of, numbered

Ints = Annotated[NDArray[np.int64], "int64", "read"]
IntsOut = Annotated[NDArray[np.int64], "int64", "write"]
Choices = Annotated[NDArray[np.int32], "int32", "read"]

_CHOICES, _BATCH_SIZE = 64, 4096


class CodedItems(NamedTuple):
    """A catalogue with each item's nearest codes."""

    ids: pa.Array
    codes: Int64s
    choices: NDArray[np.int32]
    """[items, n]: the last level's entries in the order in which the item tries them, its own first."""
    distances: NDArray[np.float32]
    """How far each item is from its own entry of the last level."""
    mse: float


def code_items(model: CodeExport, source: ReaderConfig, id_column: str) -> CodedItems:
    """Code every item of a table, which must list each once."""
    if source.is_endless:
        raise RecError("the source has no end", where=name_of(source), remedy="Give a table.")
    size, count = min(_BATCH_SIZE, model.scoring().most_rows), min(_CHOICES, model.sizes[-1])
    ids, codes, choices, distances, error = [], [], [], [], 0.0
    with closing(Loader(source, model.parser, batch_size=size, keep=[id_column]).batches()) as batches:
        for batch in batches:
            assert batch.kept_columns is not None
            coded = model.coder.encode(vectors := model.vectors(batch), count)
            ids.append(batch.kept_columns.select([id_column]))
            codes.append(coded.codes.cpu().numpy())
            choices.append(coded.candidates.int().cpu().numpy())
            distances.append(coded.distances[:, 0].cpu().numpy().copy())
            error += float(errors_of(vectors, model.coder.decode(coded.codes))[0])
    if not ids:
        raise RecError("the input has no rows", where=name_of(source), remedy="Point it at the items.")
    column = in_one_chunk(pa.Table.from_batches(ids)).column(0).chunk(0)
    _require_distinct(column, f"{name_of(source)}, column {id_column!r}")
    return CodedItems(
        column, np.concatenate(codes), np.concatenate(choices), np.concatenate(distances), error / len(column)
    )


def resolve(items: CodedItems, size: int, most: int, seed: int | None = None) -> Int64s:
    """Codes of which each has at most `most` items, as far as the last level's `size` entries have room.

    Only the last level changes. With a `seed`, an item that must move tries random entries, not near ones.
    """
    codes, choices = items.codes.copy(), items.choices
    if seed is not None:
        drawn = np.random.default_rng(seed).integers(size, size=(len(codes), _CHOICES), dtype=np.int32)
        choices = np.hstack([choices[:, :1], drawn])
    prefixes = numbered(codes[:, :-1])
    order, bounds = np.lexsort((items.distances, prefixes)), np.append(0, np.bincount(prefixes).cumsum())
    placed = np.full(len(codes), -1)
    _place(order, bounds, choices.ravel(), choices.shape[1], most, np.zeros(size, np.int64), placed)
    codes[:, -1] = np.where(placed < 0, codes[:, -1], placed)
    return codes


def tables_of(model: CodeExport, ids: pa.Array, id_column: str, codes: Int64s) -> tuple[pa.Table, pa.Table]:
    """The codes of each item, and the items of each code. An item's `position` is its place in that list."""
    numbers = numbered(codes)
    order, bounds = np.argsort(numbers, kind="stable"), np.append(0, np.bincount(numbers).cumsum())
    positions = np.argsort(order) - bounds[numbers]
    columns = model.code_columns(codes) | {"position": to_arrow(positions)}
    by_item = pa.table([ids, *columns.values()], [id_column, *columns])
    members = pa.ListArray.from_arrays(to_arrow(bounds.astype(np.int32)), ids.take(order))
    return by_item, pa.table(model.code_columns(codes[order[bounds[:-1]]]) | {"items": members})


def _require_distinct(ids: pa.Array, where: str) -> None:
    remedy = "Give each item one row, with its id."
    if pa.types.is_nested(ids.type):
        raise RecError(f"an id cannot be of type {ids.type}", where=where, remedy=remedy)
    if ids.null_count:
        raise RecError("an item has no id", where=where, remedy=remedy)
    if len(counted := pc.value_counts(ids)) < len(ids):
        repeated = counted[int(np.argmax(counted.field("counts")))].as_py()
        what = f"the item {repeated['values']!r} has {repeated['counts']:,} rows"
        raise RecError(what, where=where, remedy=remedy)


@Kernel
def _place(
    order: Ints, bounds: Ints, choices: Choices, width: int, most: int, counts: IntsOut, placed: IntsOut
) -> None:
    """Between two bounds, `order` lists the items that agree up to the last level, the nearest first."""
    for group in range(len(bounds) - 1):
        first, end = bounds[group], bounds[group + 1]
        # All get their first choice before any gets its second, so that no moved item displaces another.
        for turn in range(width):
            for at in range(first, end):
                item = order[at]
                if placed[item] < 0 and counts[choices[item * width + turn]] < most:
                    placed[item] = choices[item * width + turn]
                    counts[placed[item]] += 1
        free = 0
        for at in range(first, end):
            if placed[order[at]] < 0:
                while free < len(counts) and counts[free] >= most:
                    free += 1
                if free < len(counts):
                    placed[order[at]] = free
                    counts[free] += 1
        for at in range(first, end):
            if placed[order[at]] >= 0:
                counts[placed[order[at]]] = 0
