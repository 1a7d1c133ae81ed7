"""Metrics whose state is a few sums over the rows."""

import math
from collections.abc import Sequence

from rec.metrics.base import BaseMetric

Sums = tuple[float, ...]


class SummedMetric(BaseMetric[Sums]):
    """Keeps nothing for each row."""

    def merge(self, states: Sequence[Sums]) -> Sums:
        return tuple(math.fsum(terms) for terms in zip(*states, strict=True))
