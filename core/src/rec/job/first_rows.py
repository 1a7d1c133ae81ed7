"""The first rows of a source, as a job's features see them."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from rec.data.reader import ReaderConfig
from rec.features.fitting.fit import fit, needs_fitting
from rec.features.graph import build_features
from rec.job.fitting import with_fitted
from rec.job.schema import EncodeJob, Job
from rec.world import World

JobT = TypeVar("JobT", Job, EncodeJob)

_ROWS_AT_A_TIME = 16384


def first_rows(source: ReaderConfig, columns: Sequence[str], limit: int) -> Iterator[pa.RecordBatch]:
    source = source.up_to_now()
    reader = source.component(source, columns=list(columns), text_columns=columns)
    with closing(reader.to_batches(min(limit, _ROWS_AT_A_TIME))) as batches:
        for rows in batches:
            yield rows.slice(0, limit)
            if (limit := limit - len(rows)) <= 0:
                return


def first_training_rows(job: Job | EncodeJob, columns: Sequence[str], limit: int) -> Iterator[pa.RecordBatch]:
    """In a retrieval job, the columns of a row's item come from the catalogue."""
    assert job.data.train is not None
    if not isinstance(job, Job) or not job.retrieval:
        yield from first_rows(job.data.train, columns, limit)
        return
    items = job.catalogue
    own = [name for name in columns if name not in items.rows.column_names]
    for rows in first_rows(job.data.train, [*own, items.id_field], limit):
        found = items.take(items.index.find(rows[items.id_field]))
        yield pa.record_batch({name: (rows if name in own else found)[name] for name in columns})


def fitted_on_first_rows(job: JobT, limit: int) -> JobT:
    """A copy of `job` that can parse. What a run has saved in `model_dir` comes first."""
    may_be_saved = job.model_dir and Path(job.model_dir, "fitted").exists()
    has_raw_rows = job.data.train is not None and job.data.fg_mode != "none"
    if may_be_saved or not has_raw_rows or not needs_fitting(build_features(job.features)):
        return with_fitted(job, World(), sample=True)
    return job.knowing(
        fit(job.features, lambda columns: first_training_rows(job, columns, limit), fg_mode=job.data.fg_mode)
    )
