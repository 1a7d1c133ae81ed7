"""Reads a job's training rows as users' events."""

import logging
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec import Catalogue, Ragged, RecError, as_text, id_text
from rec.task import Column, as_weights, in_column
from rec_models.counts.events import EventCollector, Events, Floats, Indices
from rec_models.retrieval.history import TrainingData
from rec_models.retrieval.seen import find_seen

logger = logging.getLogger("rec.models")

_TIME_TYPES = (pa.timestamp("ns"), pa.timestamp("ns", "UTC"))
_NANOSECONDS_A_DAY = 86400e9


def read_events(data: TrainingData, catalogue: Catalogue, time_field: str | None = None) -> Events:
    """One pass over the rows. Where some labels are 0, histories may hold items that were passed over."""
    retrieval, index = data.retrieval, catalogue.index
    weight_field = next(iter(data.job.data.sample_weight_fields), None)
    collector, has_negatives = EventCollector(len(catalogue)), False
    for rows in data.batches():
        users = histories = times = None
        with in_column("data.train", catalogue.id_field):
            items = index.find(rows[catalogue.id_field])
        if name := retrieval.user_id_field:
            with in_column("data.train", name):
                users = id_text(rows[name], index.conventions).to_arrow()
        if name := data.seen_field:
            with in_column("data.train", name):
                histories = _histories(rows[name], catalogue, data.seen_delimiter)
        if time_field:
            with in_column("data.train", time_field):
                times = _times(rows[time_field])
        weights = data.are_positive(rows).astype(np.float64)
        if weight_field:
            with in_column("data.train", weight_field):
                weights *= as_weights(rows[weight_field])
        collector.add(users, items, histories, weights, times)
        has_negatives |= not weights.all()

    if data.seen_field and not retrieval.user_id_field:
        logger.warning(
            "Without retrieval.user_id_field, overlapping histories cannot be matched, so only each row's "
            "own item counts as an event."
        )
    events = collector.events(positive_histories=retrieval.positive_histories or not has_negatives)
    if not events.weights.any():
        remedy = "Check the rows' items, labels and weights."
        raise RecError("no row is a positive one with a known item", where="data.train", remedy=remedy)
    return events


def _histories(column: pa.Array, catalogue: Catalogue, delimiter: str) -> Ragged[Indices]:
    """Unlike `find_seen`, this keeps an item as often as it is listed."""
    index = catalogue.index
    cells = Column.read(column, index.conventions).cells(delimiter)
    items = index.find(as_text(cells.values, index.conventions).to_arrow())
    if (items < 0).any():
        find_seen(index, column, delimiter)  # It refuses text that is cut at the wrong character.
    return Ragged(items, cells.lengths)


def _times(column: pa.Array) -> Floats:
    """Numbers as they are, and dates as days."""
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        column = pc.utf8_trim_whitespace(column)
    is_number = not pa.types.is_temporal(column.type)
    for kind in ((pa.float64(),) if is_number else ()) + _TIME_TYPES:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            times = column.cast(kind, safe=False)
            if kind in _TIME_TYPES:
                times = pc.divide(times.cast(pa.int64()).cast(pa.float64(), safe=False), _NANOSECONDS_A_DAY)
            if np.isfinite(values := times.to_numpy(zero_copy_only=False)).all():
                return np.asarray(values, np.float64)
    raise RecError(
        "a time is missing, or the times are not all of one kind",
        remedy="Give every row a number, or every row an ISO 8601 date or time such as 2024-03-01T18:30:00.",
    )
