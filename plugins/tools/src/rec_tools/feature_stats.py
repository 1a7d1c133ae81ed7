"""How well each feature suits the data, judged on the first rows of each source."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import rec


@dataclass(frozen=True)
class FeatureStats:
    """A statistic is None where it has no meaning, or there was nothing to count."""

    name: str
    nulls: float | None
    """The share of training rows in which the feature has no value."""
    distinct: int | None
    collisions: float | None
    """The share of its distinct values that share their row of the table with another value."""
    unknown: float | None
    """The share of its values in evaluation that are outside its vocabulary, or else unseen in training."""
    table_rows: int | None


@dataclass(frozen=True)
class Stats:
    features: list[FeatureStats]
    rows: dict[str, int]
    """How many rows of each source were counted."""


@dataclass
class _Counted:
    """What one feature holds in the rows of one source."""

    feature: rec.BaseFeature
    rows: int = 0
    empty_rows: int = 0
    counts: pa.Table | None = None
    """Each `value` with its `count`. The values of dense vectors are not counted."""

    def add(self, cells: pa.LargeListArray) -> None:
        self.rows += len(cells)
        self.empty_rows += len(cells) - int(np.count_nonzero(cells.value_lengths()))
        if self.feature.bucketizer or self.feature.value_dim == 1:
            counts = pa.Table.from_arrays(pc.value_counts(cells.flatten()).flatten(), ["value", "count"])
            if self.counts is not None:
                sums = pa.concat_tables([self.counts, counts]).group_by("value").aggregate([("count", "sum")])
                counts = pa.table({"value": sums["value"], "count": sums["count_sum"]})
            self.counts = counts


def feature_stats(job: "rec.Job | rec.EncodeJob", sources: "Mapping[str, rec.FeatureRows]") -> Stats:
    """Count the rows of each source. Values are unknown or not by what `data.train` holds."""
    counted = {source: _count(job, rows) for source, rows in sources.items()}
    trained, *others = counted.values()
    evaluated = {name: each for source in others for name, each in source.items()}
    is_encoded = job.data.fg_mode == "none"
    # A value that one feature brings to a shared table is known to the others, and may collide with theirs.
    in_table: dict[tuple[str, pa.DataType], list[pa.Array]] = defaultdict(list)
    for each in trained.values():
        if (embedding := each.feature.spec.embedding) and each.counts is not None:
            in_table[embedding.table, each.counts["value"].type].append(each.counts["value"].combine_chunks())

    features = []
    for name, each in trained.items():
        embedding, collisions, unknown = each.feature.spec.embedding, None, None
        if embedding and each.counts is not None:
            values = each.counts["value"].combine_chunks()
            seen = pa.concat_arrays(in_table[embedding.table, values.type]).unique()
            if not is_encoded:
                collisions = _collisions(each.feature, values, seen)
            if name in evaluated and not each.feature.gives_numbers:
                unknown = _unknown(each.feature, evaluated[name].counts, seen, is_encoded)
        nulls = each.empty_rows / each.rows if each.rows else None
        distinct = None if each.counts is None else len(each.counts)
        table_rows = embedding.rows if embedding else None
        features.append(FeatureStats(name, nulls, distinct, collisions, unknown, table_rows))
    rows = {source: max(each.rows for each in found.values()) for source, found in counted.items()}
    return Stats(features, rows)


def _count(job: "rec.Job | rec.EncodeJob", rows: "rec.FeatureRows") -> dict[str, _Counted]:
    counted = {each.config.name: _Counted(each) for each in rows.features if not each.config.stub_type}
    for batch in rows.values(job.data):
        for name, cells in batch.items():
            counted[name].add(cells)
    return counted


def _collisions(feature: rec.BaseFeature, values: pa.Array, seen: pa.Array) -> float | None:
    bucketizer = feature.bucketizer
    if not bucketizer or not bucketizer.may_collide or not len(values):
        return None
    rows, counts = np.unique(bucketizer(rec.Text.from_arrow(seen)), return_counts=True)
    return float(np.isin(bucketizer(rec.Text.from_arrow(values)), rows[counts > 1]).mean())


def _unknown(
    feature: rec.BaseFeature, counts: pa.Table | None, seen: pa.Array, is_encoded: bool
) -> float | None:
    bucketizer = feature.bucketizer
    if not bucketizer or counts is None or not len(counts):
        return None
    values = counts["value"].combine_chunks()
    if bucketizer.unknown is None:
        if not bucketizer.is_bounded:  # An id outside the table has no row, however often it was seen.
            seen = seen.filter(np.asarray(seen).view(np.uint64) < bucketizer.rows)
        is_unknown = ~np.asarray(pc.is_in(values, seen))
    elif is_encoded:
        is_unknown = np.asarray(values) == bucketizer.unknown
    else:
        is_unknown = bucketizer.is_unknown(rec.Text.from_arrow(values))
    return float(np.average(is_unknown, weights=np.asarray(counts["count"])))
