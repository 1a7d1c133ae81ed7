"""Running an export over a whole source, into a sink. Each function counts the rows that it read."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Literal, TypeVar

import numpy as np
import pyarrow as pa
import torch

from rec.columns.arrays import to_arrow
from rec.errors import RecError
from rec.export.load import Answer, ExportedModel, Query, Results
from rec.io.overlap import require_apart
from rec.io.reader import ALL_COLUMNS, ReaderConfig
from rec.io.writer import WriterConfig, open_writer
from rec.job.encoded import require_encoded_alike
from rec.loading.loader import Loader
from rec.model.unknown import UnknownTotals
from rec.parsing.batch import Batch
from rec.runtime.ranks import joined_world

logger = logging.getLogger(__name__)

_VECTOR = pa.field("vector", pa.list_(pa.float32()))


@dataclass(frozen=True)
class Route:
    """Where rows come from, and where their results go beside the columns to `keep`."""

    source: ReaderConfig
    sink: WriterConfig
    keep: Sequence[str] | Literal["ALL_COLUMNS"]
    batch_size: int


def write_catalogue(model: ExportedModel, sink: WriterConfig, batch_size: int) -> int:
    vectors, ids = model.item_vectors(), model.item_ids
    schema = pa.schema([(model.item_id_field, ids.type), _VECTOR])
    with joined_world() as world, open_writer(sink, schema, world) as writer:
        first, end = (len(ids) * rank // world.size for rank in (world.rank, world.rank + 1))
        for start in range(first, end, batch_size):
            part = slice(start, min(start + batch_size, end))
            writer.write(pa.record_batch([ids[part], to_arrow(vectors[part])], schema))
    return len(ids)


def write_neighbours(
    model: ExportedModel, query: Query, ids: pa.Array, sink: WriterConfig, batch_size: int
) -> int:
    step = min(batch_size, query.most_rows)
    with open_writer(sink, query.schema) as writer:
        for start in range(0, len(ids), step):
            for part in model._batches(query, {model.item_id_field: ids[start : start + step]}, None, ()):
                writer.write(query.answer(*part)[1])
    return len(ids)


def write_results(
    model: ExportedModel, query: Query, route: Route, without_results: str = "row(s) have no results"
) -> int:
    """Write the kept columns beside the query's results. A warning counts the rows `without_results`."""
    # A stream's results must not wait for the batches after them.
    answers = [query.answer, *filter(None, [None if route.source.is_endless else query.second()])]
    workers, added = [partial(_answer, answer) for answer in answers], query.schema
    require_apart(route.source, route.sink)
    keep = route.keep
    with joined_world() as world:
        carried = keep if keep == ALL_COLUMNS else [*keep, *query.columns]
        if not (carried or query.parser.columns):
            raise RecError(
                "no column of the input would be read", where="--keep", remedy="Name the column of ids."
            )
        batch_size = min(route.batch_size, query.most_rows)
        loader = Loader(route.source, query.parser, batch_size=batch_size, keep=carried, world=world)
        world.from_leader(lambda: require_encoded_alike(model.job, model.fitted, loader.reader))
        kept = loader.schema.names if keep == ALL_COLUMNS else list(keep)
        for name in set(kept) & set(added.names):
            raise RecError(
                f"the kept column {name!r} has the name of a score or another result",
                where="--keep",
                remedy="Leave it out, or rename it.",
            )
        schema = pa.schema([*(loader.schema.field(name) for name in kept), *added])
        rows, unserved, unknown = 0, 0, UnknownTotals(model.count_unknown)
        with (
            open_writer(route.sink, schema, world) as writer,
            closing(loader.batches()) as batches,
            closing(_on_threads(workers, batches)) as computed,
        ):
            for batch, (owners, results) in computed:
                columns = batch.kept_columns.select(kept).columns if batch.kept_columns is not None else []
                if owners is not None:
                    columns = [column.take(owners) for column in columns]
                    unserved += batch.size - len(np.unique(owners))
                writer.write(pa.record_batch([*columns, *results.columns], schema))
                unknown.add(batch)
                rows += batch.size
        for note in unknown.warnings(world):
            logger.warning("%s", note)
        if unserved := sum(world.gather(unserved)):
            logger.warning("%s %s, and are not in the output.", f"{unserved:,}", without_results)
        return sum(world.gather(rows))


def _answer(answer: Answer, batch: Batch) -> Results:
    if not batch.size and batch.kept_columns is not None:  # Without features, it has no tensors.
        batch.size = len(batch.kept_columns)
    return answer(batch, batch.kept_columns)


T = TypeVar("T")


def _on_threads(
    workers: Sequence[Callable[[Batch], T]], batches: Iterable[Batch]
) -> Generator[tuple[Batch, T], None, None]:
    """Each batch with its result, in order. Each worker has a thread, and a share of torch's threads.

    Threads that split one operation wait for the slowest at its end. Threads that have a batch each do not.
    """
    if len(workers) == 1:
        yield from ((batch, workers[0](batch)) for batch in batches)
        return
    threads = torch.get_num_threads()
    started: deque[tuple[Batch, Future[T]]] = deque()
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        pools = [
            ThreadPoolExecutor(1, "rec-scorer", torch.set_num_threads, ((threads + turn) // len(workers),))
            for turn in range(len(workers))
        ]
        for pool in pools:
            stack.callback(pool.shutdown, cancel_futures=True)
        for batch, (pool, work) in zip(batches, cycle(zip(pools, workers, strict=True))):
            started.append((batch, pool.submit(work, batch)))
            if len(started) == 2 * len(workers):
                oldest, result = started.popleft()
                yield oldest, result.result()
        yield from ((batch, result.result()) for batch, result in started)
