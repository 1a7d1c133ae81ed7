"""Running an export over a whole source, into a sink. Each function counts the rows that it read."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.errors import RecError
from rec.export.columns import to_arrow
from rec.export.load import ExportedModel, copies_for_threads
from rec.export.recommend import Search
from rec.export.side_by_side import side_by_side
from rec.export.towers import Tower, Towers
from rec.io.overlap import require_apart
from rec.io.reader import ALL_COLUMNS, ReaderConfig
from rec.io.writer import WriterConfig, open_writer
from rec.job.encoded import require_encoded_alike
from rec.job.schema import FeatureJob
from rec.loading.loader import Loader
from rec.model.network import Network
from rec.model.unknown import UnknownTotals
from rec.parsing.batch import Batch
from rec.parsing.parser import DataParser
from rec.runtime.ranks import joined_world

logger = logging.getLogger(__name__)

Results = tuple[NDArray[Any] | None, pa.RecordBatch]
"""For each result its row of the batch, unless each row has one, and the results."""

_VECTOR = pa.field("vector", pa.list_(pa.float32()))


@dataclass(frozen=True)
class Route:
    """Where rows come from, and where their results go beside the columns to `keep`."""

    source: ReaderConfig
    sink: WriterConfig
    keep: Sequence[str] | Literal["ALL_COLUMNS"]
    batch_size: int
    job: FeatureJob | None = None
    """That of the export, with which any encoded rows must agree."""


def write_scores(model: ExportedModel, route: Route) -> int:
    def scores(scorer: ExportedModel, batch: Batch) -> Results:
        return None, scorer.score(batch)

    # A stream's scores must not wait for the batches after them.
    scorers = [model] if route.source.is_endless else copies_for_threads(model)
    return _write(
        route, model._network, model.parser, model.schema, [partial(scores, scorer) for scorer in scorers]
    )


def write_recommendations(search: Search, route: Route) -> int:
    route = replace(route, batch_size=min(route.batch_size, search.most_rows))
    return _write(
        route,
        search.towers._network,
        search.parser,
        search.schema,
        [lambda batch: search.best(batch, batch.kept_columns)],
        search.columns,
    )


def write_vectors(towers: Towers, tower: Tower, route: Route) -> int:
    schema = pa.schema([("interest", pa.int64()), _VECTOR] if tower == "user" else [_VECTOR])

    def vectors(batch: Batch) -> Results:
        found = towers.vectors(tower, batch).cpu()
        owners, interests = np.indices(found.shape[:2]).reshape(2, -1)
        columns = {"interest": interests + 1, _VECTOR.name: to_arrow(found.flatten(0, 1).numpy())}
        return owners, pa.record_batch(columns).select(schema.names)

    return _write(route, towers._network, towers.parsers[tower], schema, [vectors])


def write_catalogue(towers: Towers, sink: WriterConfig, batch_size: int) -> int:
    ids, vectors = towers.item_ids, towers.item_vectors
    schema = pa.schema([(towers.config.item_id_field, ids.type), _VECTOR])
    with joined_world() as world, open_writer(sink, schema, world) as writer:
        first, end = (len(ids) * rank // world.size for rank in (world.rank, world.rank + 1))
        for start in range(first, end, batch_size):
            part = slice(start, min(start + batch_size, end))
            writer.write(pa.record_batch([ids[part], to_arrow(vectors[part].cpu().numpy())], schema))
    return len(ids)


def _write(
    route: Route,
    network: Network,
    parser: DataParser,
    added: pa.Schema,
    workers: Sequence[Callable[[Batch], Results]],
    needed: Sequence[str] = (),
) -> int:
    """`needed` are the columns that `workers` want among a batch's kept ones."""
    require_apart(route.source, route.sink)
    keep = route.keep
    with joined_world() as world:
        carried = keep if keep == ALL_COLUMNS else [*keep, *needed]
        loader = Loader(route.source, parser, batch_size=route.batch_size, keep=carried, world=world)
        if job := route.job:
            world.from_leader(lambda: require_encoded_alike(job, loader.reader))
        kept = loader.schema.names if keep == ALL_COLUMNS else list(keep)
        for name in set(kept) & set(added.names):
            raise RecError(
                f"the kept column {name!r} has the name of a score or another result",
                where="--keep",
                remedy="Leave it out, or rename it.",
            )
        schema = pa.schema([*(loader.schema.field(name) for name in kept), *added])
        rows, unserved, unknown = 0, 0, UnknownTotals(network)
        with (
            open_writer(route.sink, schema, world) as writer,
            closing(loader.batches()) as batches,
            closing(side_by_side(workers, batches)) as computed,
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
            logger.warning("%s user(s) have seen every item, and are not in the output.", f"{unserved:,}")
        return sum(world.gather(rows))
