"""A constant rate."""

from collections.abc import Sequence

from rec import BaseLR


class Constant(BaseLR):
    """Keeps the learning rate at the optimizer's `lr`, after any warm-up."""

    def rate(self, time: int, scores: Sequence[float]) -> float:
        return self.lr
