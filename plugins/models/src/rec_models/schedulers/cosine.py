"""Cosine annealing, with and without restarts (Loshchilov and Hutter, 2017)."""

import math
from collections.abc import Sequence

from pydantic import PositiveInt

from rec_models.schedulers.falling import FallingLR


class Cosine(FallingLR):
    """Half a cosine wave from `lr` down to `min_lr`, where the rate stays."""

    class Config(FallingLR.Config):
        period: PositiveInt
        """How long the fall takes."""

    config: Config

    def rate(self, time: int, scores: Sequence[float]) -> float:
        return self._at(min(time / self.config.period, 1))

    def _at(self, fraction: float) -> float:
        return self.config.min_lr + (self.lr - self.config.min_lr) * (1 + math.cos(math.pi * fraction)) / 2


class CosineRestarts(Cosine):
    """Half a cosine wave from `lr` down to `min_lr`, again and again."""

    class Config(Cosine.Config):
        period_factor: PositiveInt = 1
        """How many times longer each fall takes than the one before."""

    config: Config

    def rate(self, time: int, scores: Sequence[float]) -> float:
        period, factor = self.config.period, self.config.period_factor
        while factor > 1 and time >= period:
            time, period = time - period, period * factor
        return self._at(time % period / period)
