"""How well each feature suits the data, judged on the first rows."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec.columns.text import Text
from rec.features.base import BaseFeature
from rec.features.bucketizers import Hash, Identity, Vocabulary
from rec.job.first_rows import first_rows, first_training_rows
from rec.job.parsing import feature_parser, tower_parser
from rec.job.schema import EncodeJob, Job
from rec.job.tallies import Tally, tally
from rec.job.towers import sides_of


@dataclass(frozen=True)
class FeatureFigures:
    """A figure is None where it has no meaning."""

    name: str
    nulls: float | None
    """The share of training rows in which it has no value."""
    distinct: int | None
    collisions: float | None
    """The share of its distinct values that share their row of the table with another value."""
    unknown: float | None
    """The share of its values in evaluation that are outside its vocabulary, or else unseen in training."""
    table_rows: int | None


@dataclass(frozen=True)
class Figures:
    features: list[FeatureFigures]
    rows: dict[str, int]
    """How many were counted, by the source's key in the job."""


def feature_figures(job: Job | EncodeJob, limit: int) -> Figures:
    """Count at most `limit` rows of each source. The job must be fitted, and hold its catalogue."""
    features = feature_parser(job).features
    trained, evaluated = _tally_sources(job, features, limit)
    in_evaluation = {name: each for tallies in evaluated.values() for name, each in tallies.items()}
    by_name = {feature.config.name: feature for feature in features}
    # A value that one feature brings to a shared table is known to the others, and may collide with theirs.
    in_table: dict[tuple[str, pa.DataType], list[pa.Array]] = defaultdict(list)
    for name, each in trained.items():
        if (embedding := by_name[name].spec.embedding) and each.counts is not None:
            in_table[embedding.table, each.counts["value"].type].append(each.counts["value"].combine_chunks())

    figures = []
    for name, each in trained.items():
        feature, collisions, unknown = by_name[name], None, None
        embedding = feature.spec.embedding
        if embedding and each.counts is not None:
            values = each.counts["value"]
            seen = pa.concat_arrays(in_table[embedding.table, values.type]).unique()
            if job.data.fg_mode != "none":
                collisions = _collisions(feature, values, seen)
            if name in in_evaluation and not feature.gives_numbers:
                unknown = _unknown(feature, in_evaluation[name], seen, job.data.fg_mode == "none")
        nulls = each.empty_rows / each.rows if each.rows else None
        distinct = None if each.counts is None else len(each.counts)
        table_rows = embedding.rows if embedding else None
        figures.append(FeatureFigures(name, nulls, distinct, collisions, unknown, table_rows))
    sources = {"data.train": trained, **evaluated}
    return Figures(
        figures, {key: max(each.rows for each in found.values()) for key, found in sources.items()}
    )


def _tally_sources(
    job: Job | EncodeJob, features: list[BaseFeature], limit: int
) -> tuple[dict[str, Tally], dict[str, dict[str, Tally]]]:
    """Of training, and of each source of evaluation. A retrieval job evaluates users against all items."""
    evaluated: dict[str, dict[str, Tally]] = {}
    of_rows = features
    if isinstance(job, Job) and job.retrieval:
        towers = tower_parser(job)
        features, of_rows = towers.sides.needed_by(list(sides_of(job))), towers.users.features
        items = job.catalogue.rows.slice(0, limit)
        evaluated["the catalogue"] = tally(
            towers.items.features, job.data, lambda _: items.to_batches(), training=False
        )
    if job.data.eval:
        read = partial(first_rows, job, job.data.eval, limit=limit)
        evaluated = {"data.eval": tally(of_rows, job.data, read, training=False)} | evaluated
    return tally(features, job.data, partial(first_training_rows, job, limit=limit), training=True), evaluated


def _collisions(feature: BaseFeature, values: pa.ChunkedArray, seen: pa.Array) -> float | None:
    hashing = feature.bucketizer
    if not isinstance(hashing, Hash) or not len(values):
        return None
    rows, counts = np.unique(hashing(Text.from_arrow(seen)), return_counts=True)
    return float(np.isin(hashing(Text.from_arrow(values.combine_chunks())), rows[counts > 1]).mean())


def _unknown(feature: BaseFeature, evaluated: Tally, seen: pa.Array, is_encoded: bool) -> float | None:
    counts, bucketizer = evaluated.counts, feature.bucketizer
    if counts is None or not len(counts):
        return None
    if isinstance(bucketizer, Vocabulary) and is_encoded:
        is_unknown = pc.equal(counts["value"], bucketizer.unknown)
    else:
        known = bucketizer.entries.words.to_arrow() if isinstance(bucketizer, Vocabulary) else seen
        if isinstance(bucketizer, Identity):  # An id outside the table has no row, however often it was seen.
            known = known.filter(np.asarray(known).view(np.uint64) < bucketizer.rows)
        is_unknown = pc.invert(pc.is_in(counts["value"], known))
    return float(np.average(np.asarray(is_unknown), weights=np.asarray(counts["count"])))
