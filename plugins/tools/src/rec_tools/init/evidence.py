"""How much of a label's variance one column explains, and whether that makes the column a leak."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rec_tools.init.cells import Codes, Floats, as_seconds
from rec_tools.init.profile import Column
from rec_tools.init.spelling import shown

if TYPE_CHECKING:
    from rec_tools.init.labels import Label

_LEAST_ODDS_AGAINST_LUCK = 100_000
_LEAK = {True: 0.95, False: 0.98}
"""The share of a label's variance from which a column is a leak, by whether the label has classes."""
_SUSPECT = 0.8
_MOST_BANDS = 10


@dataclass(frozen=True)
class Target:
    """What is to be explained: the codes of classes, or the ranks of numbers, which outliers cannot sway."""

    values: Codes | Floats
    has_classes: bool

    @classmethod
    def of_numbers(cls, numbers: Floats) -> "Target":
        return cls(np.searchsorted(np.sort(numbers), numbers) / len(numbers), has_classes=False)

    @property
    def is_varied_enough(self) -> bool:
        """Whether enough rows differ from the commonest value that no column singles them out by chance."""
        rows = len(self.values)
        others = rows - int(np.unique(self.values, return_counts=True)[1].max())
        return math.comb(rows, min(others, rows // 2, 20)) >= _LEAST_ODDS_AGAINST_LUCK

    def explained_by_groups(self, codes: Codes, prior_rows: float = 0) -> float:
        """The share explained when each row is predicted by the mean of the other rows in its group.

        Each group is smoothed with `prior_rows` rows of the overall mean. Values that occur once form one
        group, so a row id explains nothing.
        """
        codes = np.where(np.bincount(codes)[codes] > 1, codes + 1, 0)
        others = np.bincount(codes)[codes] - 1 + prior_rows + 1e-9
        error = 0.0
        for part in self._centred():
            error += np.square(part - (np.bincount(codes, part)[codes] - part) / others).sum()
        return self._share(error)

    def explained_by_order(self, numbers: Floats) -> float:
        """The share explained when each row is predicted by the row with the next number."""
        order = np.argsort(numbers, kind="stable")
        # Both rows carry noise, so the squared differences count it twice.
        error = sum(np.square(np.diff(part[order])).sum() for part in self._centred()) / 2
        # Even perfectly separated classes meet at a boundary, which is not an error.
        return self._share(error - (len(self._centred()) - 1))

    def _centred(self) -> list[Floats]:
        parts = [self.values]
        if self.has_classes:
            counts = np.bincount(self.values.astype(np.int64))
            parts = [self.values == code for code in np.argsort(-counts)[:20] if counts[code]]
        return [part - part.mean() for part in parts]

    def _share(self, error: float) -> float:
        total = sum(np.square(part).sum() for part in self._centred())
        return float(1 - error / total) if total else 0.0


def judge_leak(column: Column, labels: Sequence["Label"]) -> tuple[bool, str]:
    """Whether the column is a leak, and what to say of it, if anything."""
    remark = ""
    for label in labels:
        if not label.target.is_varied_enough:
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


def _follows_from(label: "Label", column: Column) -> bool:
    """Whether the label determines the column, as `rating` determines `liked`."""
    bands = Target(column.codes, has_classes=True)
    if column.distinct > _MOST_BANDS or not bands.is_varied_enough:
        return False
    values = label.target.values
    if label.target.has_classes:
        return bands.explained_by_groups(values.astype("int64")) >= 0.99
    return bands.explained_by_order(values.astype("float64")) >= 0.99
