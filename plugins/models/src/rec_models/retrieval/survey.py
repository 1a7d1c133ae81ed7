"""One pass over the items and labels of the training rows."""

import math
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec import Catalogue, Job, ReaderConfig, RecError
from rec.task import Floats, in_column, name_of, named_labels, read_batches, read_labels
from rec_models.retrieval.several_items import item_by_item

_ROWS_OF_AN_ENDLESS_SOURCE = 1_000_000


class Survey(NamedTuple):
    """What the pass found."""

    popularity: Floats
    """Each item's number of positive rows."""
    positives: int = 0
    lacking: int = 0
    """How many of the positives have an item that is not in the catalogue."""
    example: Any = None
    has_negatives: bool = False


def survey_rows(job: Any, catalogue: Catalogue) -> Survey:
    source, popularity = job.data.train.up_to_now(), np.zeros(len(catalogue))
    limit = _ROWS_OF_AN_ENDLESS_SOURCE if job.data.train.is_endless else math.inf
    counts, total, positives, lacking, example = np.zeros(len(catalogue)), 0, 0, 0, None
    labels = job.data.label_fields[:1]
    numbers = [] if job.data.fg_encoded_multival_sep == "," else labels - job.data.label_values.keys()
    with closing(read_batches(source, [catalogue.id_field, *labels], numbers)) as batches:
        for listed in batches:
            rows = item_by_item(listed, job.retrieval)
            with in_column(name_of(source), catalogue.id_field):
                item_index = catalogue.index.find(rows[catalogue.id_field])
            is_positive = are_positive(job, source, rows)
            if len(unknown := np.flatnonzero(is_positive & (item_index < 0))) and not lacking:
                example = rows[catalogue.id_field][int(unknown[0])].as_py()
            np.add.at(counts, item_index[item_index >= 0], 1.0)
            np.add.at(popularity, item_index[is_positive & (item_index >= 0)], 1.0)
            total, positives, lacking = (
                total + len(rows),
                positives + is_positive.sum(),
                lacking + len(unknown),
            )
            if total >= limit:
                break
        else:
            catalogue.counts = counts  # This saves the catalogue a pass of its own.
    return Survey(popularity, int(positives), lacking, example, bool(positives < total))


def are_positive(job: Job, source: ReaderConfig, rows: pa.RecordBatch) -> NDArray[np.bool_]:
    """Which rows have a first label above 0. Without labels, all are positive."""
    if not job.data.label_fields:
        return np.ones(len(rows), bool)
    name, conventions = job.data.label_fields[0], job.data.conventions
    with in_column(name_of(source), name):
        values = job.data.label_values.get(name)
        column = named_labels(rows[name], values, conventions) if values else rows[name]
        labels, lengths = read_labels(column, job.data.fg_encoded_multival_sep, conventions)
        if lengths is not None:
            remedy = "Name another column in data.label_fields."
            raise RecError("the labels are lists, and this model takes one per row", remedy=remedy)
    return np.asarray(labels > 0)
