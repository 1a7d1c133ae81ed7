"""The labels that a loss can learn from."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rec.errors import RecError


@dataclass(frozen=True)
class LabelRange:
    """From `low` to `high`, both included, and only whole numbers if `whole`."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False

    def check(self, labels: NDArray[np.number]) -> None:
        wrong = (labels < self.low) | (labels > self.high)
        if self.whole:
            wrong |= labels != np.floor(labels)
        if wrong.any():
            allowed = f"{'whole ' * self.whole}numbers from {self.low:g} to {self.high:g}"
            raise RecError(
                f"the label {labels[wrong][0]:g} is out of range",
                remedy=f"The job's loss takes {allowed}. Correct the labels, or choose another loss.",
            )
