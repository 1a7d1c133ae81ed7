"""Reducing the rate on a plateau."""

import math
from collections.abc import Sequence

from pydantic import Field, NonNegativeFloat, PositiveInt

from rec_models.schedulers.falling import FallingLR


class Plateau(FallingLR):
    """Lowers the learning rate whenever a metric has stopped improving."""

    class Config(FallingLR.Config):
        metric: str = Field(min_length=1)
        """The metric to watch, by its name in `metrics.json`."""
        factor: float = Field(0.1, gt=0, lt=1)
        """The factor by which the learning rate is multiplied at each plateau."""
        patience: PositiveInt = 1
        """The learning rate is lowered after this many evaluations in a row fail to improve on the best
        value."""
        min_delta: NonNegativeFloat = 0.0
        """An improvement counts only if it is larger than this."""

    config: Config

    def __init__(self, config: Config, lr: float) -> None:
        super().__init__(config, lr)
        self.metric = config.metric

    def rate(self, time: int, scores: Sequence[float]) -> float:
        rate, best, failures = self.lr, -math.inf, 0
        for score in scores:
            best, failures = (score, 0) if score > best + self.config.min_delta else (best, failures + 1)
            if failures == self.config.patience:
                rate, failures = rate * self.config.factor, 0
        return max(rate, self.config.min_lr)
