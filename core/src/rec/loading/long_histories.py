"""Shortening histories as they are read, so that batches and shuffling never hold what no feature keeps."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rec.columns.column import BRACKETS
from rec.columns.text import Text
from rec.features.base import BaseFeature
from rec.features.engine.wiring import Operand, Wiring

_SLACK = 8
"""A history may stay this many times as long as needed, so that ordinary ones are not copied."""


class _Cut(NamedTuple):
    delimiter: str
    most_items: int


class HistoryShortener:
    """Gives rows of the same schema, from which the features are the same. Columns in `whole` stay so."""

    def __init__(self, features: Sequence[BaseFeature], fg_mode: str, whole: Collection[str] = ()) -> None:
        readers: dict[str, list[Operand]] = defaultdict(list)
        if fg_mode != "none":  # Encoded sequences are taken whole.
            for source in chain.from_iterable(Wiring(features, fg_mode).sources.values()):
                if source.kind == "column" and source.name not in whole:
                    readers[source.name].append(source)
        self._cuts: dict[str, _Cut] = {}
        for name, sources in readers.items():
            delimiter = sources[0].delimiter
            if delimiter and all(source.limit and source.delimiter == delimiter for source in sources):
                self._cuts[name] = _Cut(delimiter, _SLACK * max(source.limit or 0 for source in sources))

    @property
    def columns(self) -> Collection[str]:
        """Those that it shortens."""
        return self._cuts.keys()

    def __call__(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        for name, cut in self._cuts.items():
            index = rows.schema.get_field_index(name)
            if index >= 0 and (short := _shortened(rows.column(index), cut)) is not None:
                rows = rows.set_column(index, rows.field(index), short.cast(rows.field(index).type))
        return rows


def _shortened(column: pa.Array, cut: _Cut) -> pa.Array | None:
    """None if no history is too long."""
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
