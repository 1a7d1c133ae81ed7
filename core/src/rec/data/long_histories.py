"""Shortening histories as they are read, so that batches and shuffling never hold what no feature keeps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rec.features.base import BaseFeature
from rec.features.brackets import BRACKETS
from rec.features.text import Text
from rec.features.wiring import Source, Wiring

_SLACK = 8
"""A history may stay this many times as long as needed, so that ordinary ones are not copied."""


class HistoryCut(NamedTuple):
    delimiter: str
    most_items: int


def history_cuts(features: Sequence[BaseFeature], fg_mode: str) -> dict[str, HistoryCut]:
    """By column, for those that every reader takes as a sequence of limited length."""
    if fg_mode == "none":  # Encoded sequences are taken whole.
        return {}
    readers: dict[str, list[Source]] = defaultdict(list)
    for sources in Wiring(features, fg_mode).sources.values():
        for source in sources:
            if source.kind == "column":
                readers[source.name].append(source)
    cuts = {}
    for name, sources in readers.items():
        delimiter = sources[0].delimiter
        if delimiter and all(source.limit and source.delimiter == delimiter for source in sources):
            cuts[name] = HistoryCut(delimiter, _SLACK * max(source.limit or 0 for source in sources))
    return cuts


def cut_histories(rows: pa.RecordBatch, cuts: Mapping[str, HistoryCut]) -> pa.RecordBatch:
    """The same schema, and the same features."""
    for index, field in enumerate(rows.schema):
        if field.name in cuts and (cut := _cut(rows.column(index), cuts[field.name])) is not None:
            rows = rows.set_column(index, field, cut.cast(field.type))
    return rows


def _cut(column: pa.Array, cut: HistoryCut) -> pa.Array | None:
    kind, types = column.type, pa.types
    if types.is_list(kind) or types.is_large_list(kind):
        is_long = (pc.max(column.value_lengths()).as_py() or 0) > cut.most_items
        return pc.list_slice(column, 0, cut.most_items) if is_long else None
    if not (types.is_string(kind) or types.is_large_string(kind)) or cut.delimiter == BRACKETS:
        return None
    if (pc.max(pc.binary_length(column)).as_py() or 0) <= cut.most_items:
        return None
    text = Text.from_arrow(column)
    short = text.first_parts(*cut)
    if (short.ends == text.ends).all():
        return None
    return pc.if_else(column.is_valid(), short.to_arrow().view(pa.large_string()), None)
