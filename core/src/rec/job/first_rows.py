"""The first rows of a source, or all of them, as a job's features see them."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import pyarrow as pa

from rec.features.engine.number_columns import number_columns
from rec.features.graph import build_features
from rec.io.reader import ReaderConfig
from rec.job.schema import EncodeJob, Job
from rec.loading.long_histories import HistoryShortener

_ROWS_AT_A_TIME = 65536


def first_rows(
    job: Job | EncodeJob, source: ReaderConfig, columns: Sequence[str], limit: int | None
) -> Iterator[pa.RecordBatch]:
    features = build_features(job.features, None, job.data.conventions)
    numbers = number_columns(features, job.data.fg_mode)
    if isinstance(job, Job) and job.retrieval:
        numbers.discard(job.retrieval.item_id_field)
    source = source.up_to_now()
    reader = source.component(
        source,
        columns=list(dict.fromkeys(columns)),
        text_columns=columns,
        number_columns=dict.fromkeys(numbers, pa.float64()),
    )
    reader.shorten = HistoryShortener(features, job.data.fg_mode)
    with closing(reader.to_batches(min(limit or _ROWS_AT_A_TIME, _ROWS_AT_A_TIME))) as batches:
        for rows in batches:
            yield rows.slice(0, limit)
            if limit is not None and (limit := limit - len(rows)) <= 0:
                return


def first_training_rows(
    job: Job | EncodeJob, columns: Sequence[str], limit: int | None
) -> Iterator[pa.RecordBatch]:
    """In a retrieval job, the columns of a row's item come from the catalogue."""
    assert job.data.train is not None
    if not isinstance(job, Job) or not job.retrieval:
        yield from first_rows(job, job.data.train, columns, limit)
        return
    items = job.catalogue
    own = [name for name in columns if name not in items.rows.column_names]
    for rows in first_rows(job, job.data.train, [*own, items.id_field], limit):
        found = items.take(items.index.find(rows[items.id_field]))
        yield pa.record_batch({name: (rows if name in own else found)[name] for name in columns})
