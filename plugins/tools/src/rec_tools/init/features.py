"""The features that suit a column."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_tools.init import cells
from rec_tools.init.labels import Label
from rec_tools.init.names import is_id_name, words_of
from rec_tools.init.notations import Lists, are_nested, lists_in, why_not_numbers
from rec_tools.init.profile import Column, Profile
from rec_tools.init.spelling import quoted, rounded, shown
from rec_tools.init.times import Times, times_in, why_not_times

EMBEDDING_DIM = 16
NESTED = "a map, a struct or nested lists need a feature written by hand"
_HISTORY_WORDS = {"history", "hist", "seq", "sequence", "recent"}
_LARGEST_VOCABULARY = 1_000_000
_LARGEST_HASHED_TABLE = 10_000_000
_LEAST_ROWS_FOR_BUCKETS = 5000
_QUANTILES = 32


@dataclass(frozen=True)
class Feature:
    column: str
    options: dict[str, Any]
    remark: str = ""
    suffix: str = ""
    """Added to the name, to tell it from the column's other features."""
    table_rows: int = 0


@dataclass(frozen=True)
class Reading:
    """What becomes of a column: features, or a reason for none."""

    features: list[Feature] = field(default_factory=list)
    left_out: str = ""
    is_row_id: bool = False
    is_number: bool = False
    times: Times | None = None


def read_column(column: Column, profile: Profile, labels: Sequence[Label]) -> Reading:
    if not column.filled:
        return Reading(left_out="empty")
    if column.distinct == 1 and column.filled == profile.rows:
        return Reading(left_out="the same in every row")
    if times := times_in(column):
        parts = [_time(column, times, part) for part in times.varying_parts()]
        return Reading(parts, "" if parts else "its hour, weekday and month never vary", times=times)
    if column.word is not None and are_nested(column):
        return Reading(left_out=NESTED)
    doubt = why_not_times(column) or ("" if _is_coded(column) else why_not_numbers(column))
    if not doubt and (column.word is not None or cells.is_list(column.type)) and (lists := lists_in(column)):
        return _read_lists(column, lists, profile)
    if column.word is not None and not _is_coded(column) and np.isfinite(column.numbers).mean() > 0.9:
        doubt = doubt or f"not read as numbers, because of {quoted(column.word[:40])}"
    if doubt and column.distinct > column.filled / 2:
        return Reading(left_out=doubt)
    is_number = column.word is None and not _is_coded(column)
    if _is_unique(column, profile) and (not is_number or _counts_rows(column)):
        return Reading(left_out="a row id: hardly any value occurs twice", is_row_id=True)
    if is_number and column.distinct > 2:
        return Reading(_numbers(column, profile, labels), is_number=True)
    remark = f"{column.distinct:,} value{'s' * (column.distinct > 1)}"
    return Reading([_id(column.name, column.distinct, f"{remark}, {doubt}" if doubt else remark)])


def _id(name: str, distinct: int, remark: str, suffix: str = "", **options: Any) -> Feature:
    """An id feature. Values that occur once share the row for unknown values, so that row is trained too."""
    table: dict[str, Any] = {"vocab": {"min_count": 2}}
    if distinct > _LARGEST_VOCABULARY:
        distinct = min(int(rounded(2 * distinct)), _LARGEST_HASHED_TABLE)
        table = {"hash_bucket_size": distinct}
    return Feature(
        name, {"type": "id", **options, **table, "embedding_dim": EMBEDDING_DIM}, remark, suffix, distinct
    )


def _time(column: Column, times: Times, part: str) -> Feature:
    form = {"unit": times.unit} if times.unit else {"format": times.format} if times.format else {}
    return Feature(
        column.name, {"type": "time", "part": part, **form, "embedding_dim": EMBEDDING_DIM}, "", part, 25
    )


def _is_whole(column: Column) -> bool:
    numbers = column.numbers[np.isfinite(column.numbers)]
    return column.is_finite and len(numbers) > 0 and not (numbers % 1).any()


def _is_coded(column: Column) -> bool:
    """Whether its numbers are ids, judged by leading zeros, their length or the column's name."""
    if not _is_whole(column):
        return False
    return is_id_name(column.name) or bool(cells.matches(column.sample, r"^(0\d+|-?\d{16,})$").any())


def _is_unique(column: Column, profile: Profile) -> bool:
    # The sample must agree, since the count of the whole may be an estimate.
    sample = column.sample.drop_null()
    is_mostly_filled = column.filled > profile.rows / 2
    return (
        is_mostly_filled and min(column.distinct / column.filled, len(sample.unique()) / len(sample)) > 0.95
    )


def _counts_rows(column: Column) -> bool:
    numbers = column.numbers
    return _is_whole(column) and float(np.nanmax(numbers) - np.nanmin(numbers)) < 2 * column.filled


def _read_lists(column: Column, lists: Lists, profile: Profile) -> Reading:
    is_text = not cells.is_list(column.type)
    separator = {"separator": lists.separator} if is_text else {}
    if lists.are_vectors:
        options = {
            "type": "raw",
            **separator,
            "value_dim": int(lists.lengths[0]),
            "normalizer": "method=zscore",
        }
        return Reading([Feature(column.name, options, "a vector")])
    if lists.are_decimals:
        return Reading(left_out="lists of numbers, of several lengths")
    values = lists.values.unique()
    distinct, remark = len(values), f"lists of up to {lists.lengths.max():,}"
    source = max(
        (other for other in profile.columns.values() if other is not column and _draws_on(values, other)),
        key=lambda other: (_is_coded(other), -abs(other.distinct - distinct)),
        default=None,
    )
    if source or words_of(column.name) & _HISTORY_WORDS:
        length = min(math.ceil(np.quantile(lists.lengths, 0.99)), 100)
        delimiter = {"sequence_delim": lists.separator} if is_text else {}
        remark = f"a sequence, with values like those of {shown(source.name)}" if source else "a sequence"
        return Reading([_id(column.name, distinct, remark, sequence_length=length, **delimiter)])
    return Reading([_id(column.name, distinct, remark, **separator, pooling="mean")])


def _draws_on(values: pa.Array, other: Column) -> bool:
    """Whether a list's values are the ids of another column, as a history's are the items'."""
    is_id = other.distinct >= 50 and (other.word is not None or _is_coded(other))
    return bool(is_id and np.asarray(pc.is_in(values, other.sample.unique())).mean() > 0.8)


def _numbers(column: Column, profile: Profile, labels: Sequence[Label]) -> list[Feature]:
    """Buckets suit any distribution, but take many rows to learn, and cannot give a smooth prediction."""
    numbers = column.numbers[np.isfinite(column.numbers)]
    remark = f"{numbers.min():.10g} to {numbers.max():.10g}" if len(numbers) else ""
    is_bucketed = profile.rows >= _LEAST_ROWS_FOR_BUCKETS or not column.is_finite or not len(numbers)
    features = []
    if is_bucketed:
        quantiles = {"boundaries": {"quantiles": _QUANTILES}, "embedding_dim": EMBEDDING_DIM}
        features.append(Feature(column.name, {"type": "raw", **quantiles}, remark, "", _QUANTILES))
    if column.is_finite and len(numbers) and not (is_bucketed and all(label.classes for label in labels)):
        options = {"type": "raw", "normalizer": _normalizer(numbers)}
        features.append(Feature(column.name, options, *(("", "scaled") if features else (remark, ""))))
    if _is_whole(column) and any(_values_tell_more(column, label) for label in labels):
        features.append(
            _id(column.name, column.distinct, "its exact values tell more than their order", "id")
        )
    return features


def _normalizer(numbers: cells.Floats) -> str:
    def skew(values: cells.Floats) -> float:
        return abs(float(np.mean(((values - values.mean()) / (values.std() or 1)) ** 3)))

    logs = np.sign(numbers) * np.log1p(np.abs(numbers))
    if skew(numbers) < 2 or skew(logs) > skew(numbers) / 2:
        return "method=zscore"
    return f"method=expression,expr=(sign(x) * log(1 + abs(x)) - {logs.mean():.4g}) / {logs.std():.4g}"


def _values_tell_more(column: Column, label: Label) -> bool:
    """Whether the exact values explain more of the label than their quantiles do, as those of an id would."""
    edges = np.nanquantile(column.numbers, np.linspace(0, 1, _QUANTILES + 1))
    buckets = np.searchsorted(edges, column.numbers, side="right") + np.isnan(column.numbers)
    exact, bucketed = (
        label.target.explained_by_groups(codes, prior_rows=10) for codes in (column.codes, buckets)
    )
    return exact - max(bucketed, 0) > 0.002 + 20 / len(buckets)
