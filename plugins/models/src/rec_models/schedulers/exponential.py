"""Exponential decay."""

from collections.abc import Sequence

from pydantic import Field, PositiveInt

from rec_models.schedulers.falling import FallingLR


class Exponential(FallingLR):
    """Multiplies the learning rate by the same factor in each period."""

    class Config(FallingLR.Config):
        period: PositiveInt
        """How many steps (or epochs) the learning rate takes to shrink by `factor`."""
        factor: float = Field(0.95, gt=0, le=1)
        """The factor by which the learning rate is multiplied in each period."""
        staircase: bool = True
        """Shrink at the end of each period instead of smoothly."""

    config: Config

    def rate(self, time: int, scores: Sequence[float]) -> float:
        config = self.config
        periods = time // config.period if config.staircase else time / config.period
        return max(self.lr * float(config.factor**periods), config.min_lr)
