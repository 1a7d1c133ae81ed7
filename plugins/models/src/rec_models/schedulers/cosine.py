"""Cosine annealing, with and without restarts (Loshchilov and Hutter, 2017)."""

import math
from collections.abc import Sequence

from pydantic import PositiveInt

from rec_models.schedulers.falling import FallingLR


class Cosine(FallingLR):
    """Lowers the learning rate from `lr` to `min_lr` along half a cosine wave, and then keeps it there."""

    class Config(FallingLR.Config):
        period: PositiveInt
        """How many steps (or epochs) the learning rate takes to fall to `min_lr`."""

    config: Config

    def rate(self, time: int, scores: Sequence[float]) -> float:
        return self._at(min(time / self.config.period, 1))

    def _at(self, fraction: float) -> float:
        return self.config.min_lr + (self.lr - self.config.min_lr) * (1 + math.cos(math.pi * fraction)) / 2


class CosineRestarts(Cosine):
    """Lowers the learning rate from `lr` to `min_lr` along half a cosine wave, and then starts again."""

    class Config(Cosine.Config):
        period_factor: PositiveInt = 1
        """Each period is this many times as long as the previous one."""

    config: Config

    def rate(self, time: int, scores: Sequence[float]) -> float:
        period, factor = self.config.period, self.config.period_factor
        while factor > 1 and time >= period:
            time, period = time - period, period * factor
        return self._at(time % period / period)
