"""Counting the values that features have before their bucketizers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec.columns.column import Column
from rec.columns.ragged import Ragged
from rec.columns.values import Values, as_float32, as_integers, as_numbers, as_text
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.engine.builtin import BuiltinEngine
from rec.features.engine.id_range import IdRange
from rec.features.weights import with_weights
from rec.loading.config import EncodingConfig

Read = Callable[[list[str]], Iterable[pa.RecordBatch]]


@dataclass
class Tally:
    """What one feature holds in some rows."""

    rows: int = 0
    empty_rows: int = 0
    counts: pa.Table | None = field(default=None, repr=False)
    """Each `value` with its `count`. Vectors are not counted."""

    def add_values(self, values: pa.Array) -> None:
        counts = pa.Table.from_arrays(pc.value_counts(values).flatten(), ["value", "count"])
        if self.counts is not None:
            sums = pa.concat_tables([self.counts, counts]).group_by("value").aggregate([("count", "sum")])
            counts = pa.table({"value": sums["value"], "count": sums["count_sum"]})
        self.counts = counts


def tally(
    features: Sequence[BaseFeature], data: EncodingConfig, read: Read, *, training: bool
) -> dict[str, Tally]:
    """By output. `read` is given the names of the columns. With `training`, a stray id is an error."""
    separator = data.fg_encoded_multival_sep
    engine = BuiltinEngine(
        None, features, fg_mode=data.fg_mode, multival_sep=separator, training=training, threads=1
    )
    by_name = {feature.config.name: feature for feature in features}
    tallies = {spec.name: Tally() for spec in engine.specs}
    is_encoded = data.fg_mode == "none"
    for rows in read(engine.columns):
        operated = {} if is_encoded else engine.operate({name: rows[name] for name in engine.columns})
        for name, counted in tallies.items():
            feature = by_name[name]
            try:
                cells = (
                    _encoded_cells(feature, rows[name], separator)
                    if is_encoded
                    else operated[name].broadcast(len(rows)).merged()
                )
                counted.rows += len(rows)
                counted.empty_rows += len(rows) - int(np.count_nonzero(cells.lengths))
                if feature.bucketizer or feature.value_dim == 1:
                    counted.add_values(_comparable(feature, cells.values, is_encoded, training))
            except RecError as error:
                raise error.within(f"feature {name!r}") from None
    return tallies


def _encoded_cells(feature: BaseFeature, array: pa.Array, separator: str) -> Ragged[Values]:
    column = Column.read(array, feature.conventions)
    if feature.spec.is_sequence:
        return column.sequences(feature.config.sequence_delim or ";", separator).merged()
    return with_weights(column.cells(separator)) if feature.spec.is_weighted else column.cells(separator)


def _comparable(feature: BaseFeature, values: Values, is_encoded: bool, training: bool) -> pa.Array:
    """Values that are equal just where the feature takes them to be, as `42` and `42.0` are."""
    bucketizer = feature.bucketizer
    if bucketizer and (is_encoded or not bucketizer.is_bounded):
        ids = as_integers(values) if is_encoded else bucketizer(values)
        IdRange.of(feature, training=training, is_encoded=is_encoded).confine(ids, values)
        return pa.array(ids)
    if feature.gives_numbers:
        return pa.array(as_float32(as_numbers(values)))
    return as_text(values, feature.conventions).to_arrow()
