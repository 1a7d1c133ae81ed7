"""Columns that give a label away."""

from collections.abc import Sequence

from rec_tools.init.cells import as_seconds
from rec_tools.init.evidence import Target
from rec_tools.init.labels import Label
from rec_tools.init.profile import Column
from rec_tools.init.spelling import shown

_LEAK = {True: 0.95, False: 0.98}
"""The share of a label's variance, for classes and for numbers."""
_SUSPECT = 0.8
_MOST_BANDS = 10


def judge(column: Column, labels: Sequence[Label]) -> tuple[bool, str]:
    """Whether the column is a leak, and what to say of it, if anything."""
    remark = ""
    for label in labels:
        if not label.target.is_telling:
            continue
        share, name = _explained(label.target, column), shown(label.column)
        if share >= _LEAK[label.target.has_classes]:
            return True, f"a leak: it alone gives {name} away"
        if _follows_from(label, column):
            return True, f"a leak: it follows from {name}"
        if share >= _SUSPECT:
            remark = f"It alone explains {share:.0%} of {name}. Is it known beforehand?"
    return False, remark


def _explained(target: Target, column: Column) -> float:
    share = target.explained_by_groups(column.codes)
    numbers = as_seconds(column.sample) if column.is_iso_time else column.numbers
    if column.word is not None and column.time_formats:
        numbers = column.seconds_in(column.time_formats[0])
    return share if numbers is None else max(share, target.explained_by_order(numbers))


def _follows_from(label: Label, column: Column) -> bool:
    """As `liked` does from `rating`, of which it tells only a part."""
    bands = Target(column.codes, has_classes=True)
    if column.distinct > _MOST_BANDS or not bands.is_telling:
        return False
    values = label.target.values
    if label.target.has_classes:
        return bands.explained_by_groups(values.astype("int64")) >= 0.99
    return bands.explained_by_order(values.astype("float64")) >= 0.99
