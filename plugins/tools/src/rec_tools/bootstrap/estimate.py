"""From a value and its replicates to an interval.

Clusters of rows are dealt into blocks, and a replicate is the metric on half of the blocks. This is the
"double or nothing" bootstrap: a half differs from the whole as much as the whole differs from the truth.
No cluster is drawn twice, so a metric needs no weights, and never takes two copies of a user for one group.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import hadamard
from scipy.special import stdtrit

import rec

BLOCKS = 127

# The columns of a Hadamard matrix are orthogonal, so these 128 halves give the variance of a mean without
# the noise that random halves would add. Flipping some columns keeps any half from holding every block.
_SIGNS = hadamard(BLOCKS + 1)[:, 1:] * np.random.default_rng(0).choice([-1, 1], BLOCKS)
HALVES: NDArray[np.bool_] = _SIGNS > 0
"""[replicates, blocks]: whether a replicate holds a block."""

_FEWEST_BLOCKS = 10
_MOST_UNDEFINED = 0.05


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    note: str = ""
    """Why there is no interval, where the ends are NaN."""


@dataclass(frozen=True, eq=False)
class Estimate:
    """A metric on all rows and on each half of them. Subtracting two gives their paired difference."""

    value: float
    note: str
    """What the metric says of its value."""
    replicates: NDArray[np.float64]
    block_rows: NDArray[np.int64]
    """How many rows each block holds."""
    obstacle: str
    """Why the replicates give no interval, if they do not."""

    @classmethod
    def of(
        cls,
        whole: rec.MetricValue,
        replicates: NDArray[Any],
        block_rows: NDArray[Any],
        grows_with_rows: bool = False,
    ) -> "Estimate":
        """A metric that does not say that it grows with the rows shows it by replicates to one side."""
        value, defined, obstacle = float(whole.value), replicates[np.isfinite(replicates)], ""
        if not math.isfinite(value):
            obstacle = "the metric is undefined"
        elif np.count_nonzero(block_rows) < _FEWEST_BLOCKS:
            obstacle = "there are too few users or rows to resample"
        elif len(defined) < (1 - _MOST_UNDEFINED) * len(replicates):
            obstacle = "the metric rests on too few users or rows"
        elif grows_with_rows or abs(defined.mean() - value) > defined.std() + 1e-6 * abs(value):
            obstacle = "the metric changes with the number of rows"
        return cls(value, whole.note, replicates, block_rows, obstacle)

    def __sub__(self, other: "Estimate") -> "Estimate":
        if not np.array_equal(self.block_rows, other.block_rows):
            raise rec.RecError("the models were measured on different rows, so they cannot be paired")
        return Estimate(
            self.value - other.value,
            self.note or other.note,
            self.replicates - other.replicates,
            self.block_rows,
            self.obstacle or other.obstacle,
        )

    def interval(self, confidence: float = 0.95) -> Interval:
        """Student's interval around the value, with the replicates' standard error."""
        if self.obstacle:
            return Interval(math.nan, math.nan, f"no interval, as {self.obstacle}")
        # A replicate seldom holds exactly half of the blocks, and the fewer it holds, the more it strays.
        filled = self.block_rows > 0
        held, left_out = HALVES[:, filled].sum(1), (~HALVES[:, filled]).sum(1)
        usable = np.isfinite(self.replicates) & (left_out > 0)
        squares = (self.replicates[usable] - self.value) ** 2
        error = math.sqrt(np.mean(squares * held[usable] / left_out[usable]))
        # Where a few blocks hold most of the rows, the error is itself uncertain. This is Kish's count.
        effective_blocks = 1 / float(np.sum((self.block_rows / self.block_rows.sum()) ** 2))
        freedom = min(effective_blocks, filled.sum() - 1)
        margin = error * float(stdtrit(freedom, (1 + confidence) / 2))
        return Interval(self.value - margin, self.value + margin)
