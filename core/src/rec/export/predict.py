"""Scoring a whole source into a sink."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Literal

import pyarrow as pa

from rec.data.loader import Loader
from rec.data.overlap import require_apart
from rec.data.reader import ALL_COLUMNS, ReaderConfig
from rec.data.unknown_ids import describe_out_of_range
from rec.data.writer import WriterConfig, open_writer
from rec.errors import RecError
from rec.export.load import ExportedModel
from rec.ranks import joined_world

logger = logging.getLogger(__name__)


def predict_to_sink(
    model: ExportedModel,
    source: ReaderConfig,
    sink: WriterConfig,
    *,
    keep: Sequence[str] | Literal["ALL_COLUMNS"],
    batch_size: int,
) -> int:
    """Write the kept columns and scores of every row, and count the rows."""
    require_apart(source, sink)
    with joined_world() as world:
        loader = Loader(source, model.parser, batch_size=batch_size, keep=keep, world=world)
        kept = loader.schema.names if keep == ALL_COLUMNS else list(keep)
        for name in set(kept) & set(model.schema.names):
            raise RecError(
                f"the kept column {name!r} has the name of a score",
                where="--keep",
                remedy="Leave it out, or rename it.",
            )
        schema = pa.schema([*(loader.schema.field(name) for name in kept), *model.schema])
        rows, out_of_range = 0, Counter[str]()
        with open_writer(sink, schema, world) as writer, closing(loader.batches()) as batches:
            for batch in batches:
                columns = batch.kept_columns.select(kept).columns if batch.kept_columns is not None else []
                writer.write(pa.record_batch([*columns, *model.score(batch).columns], schema))
                out_of_range.update(batch.out_of_range)
                rows += batch.size
        for note in describe_out_of_range(sum(world.gather(out_of_range), Counter[str]())):
            logger.warning("%s", note)
        return sum(world.gather(rows))
