"""How much of a target one column explains: the share of its variance, on rows that were not looked at."""

import math
from dataclasses import dataclass

import numpy as np

from rec_tools.init.cells import Codes, Floats

_LEAST_ODDS_AGAINST_LUCK = 100_000


@dataclass(frozen=True)
class Target:
    """Classes as codes, or numbers as ranks so that no outlier decides."""

    values: Codes | Floats
    has_classes: bool

    @classmethod
    def of_numbers(cls, numbers: Floats) -> "Target":
        return cls(np.searchsorted(np.sort(numbers), numbers) / len(numbers), has_classes=False)

    @property
    def is_telling(self) -> bool:
        """Whether so many rows differ from the rest that no column singles them out by luck."""
        rows = len(self.values)
        others = rows - int(np.unique(self.values, return_counts=True)[1].max())
        return math.comb(rows, min(others, rows // 2, 20)) >= _LEAST_ODDS_AGAINST_LUCK

    def explained_by_groups(self, codes: Codes, doubt: float = 0) -> float:
        """Each row is predicted by the mean of the others in its group, and `doubt` rows of the overall mean.

        Values that occur once form one group, so an id explains nothing, unless having one does.
        """
        codes = np.where(np.bincount(codes)[codes] > 1, codes + 1, 0)
        others = np.bincount(codes)[codes] - 1 + doubt + 1e-9
        error = 0.0
        for part in self._centred():
            error += np.square(part - (np.bincount(codes, part)[codes] - part) / others).sum()
        return self._share(error)

    def explained_by_order(self, numbers: Floats) -> float:
        """Each row is predicted by the row with the next number, which doubles the error."""
        order = np.argsort(numbers, kind="stable")
        error = sum(np.square(np.diff(part[order])).sum() for part in self._centred()) / 2
        # Even classes that are wholly apart must meet somewhere.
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
