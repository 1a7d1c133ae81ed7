"""The contract for a learning-rate schedule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from pydantic import ConfigDict, NonNegativeFloat, NonNegativeInt, model_validator

from rec.config.base import ComponentConfig
from rec.errors import RecError


class BaseLR(ABC):
    """The base class of learning-rate schedules. A subclass implements `rate`.

    A schedule keeps no state, so a resumed run gets exactly the same rates.
    """

    class Config(ComponentConfig):
        """The schedule's options."""

        model_config = ConfigDict(allow_inf_nan=False)

        by_epoch: bool = False
        """Count the schedule's durations in epochs instead of steps."""
        warmup: NonNegativeInt = 0
        """For how many steps (or epochs) the learning rate rises linearly to `lr`. The rest of the schedule
        counts from the end of this warm-up."""
        warmup_lr: NonNegativeFloat | None = None
        """The learning rate at the start of the warm-up. By default, `lr / (warmup + 1)`."""

        @model_validator(mode="after")
        def _check_warmup(self) -> Self:
            if self.warmup_lr is not None and not self.warmup:
                raise RecError("there is no warm-up", where="warmup_lr", remedy="Set warmup too.")
            return self

    metric: str | None = None
    """The metric that the schedule watches, by its name in `metrics.json`."""

    def __init__(self, config: Any, lr: float) -> None:
        """`lr` is the optimizer's. Raise `RecError` if the options do not fit it."""
        self.config, self.lr = config, lr

    @abstractmethod
    def rate(self, time: int, scores: Sequence[float]) -> float:
        """The rate once `time` steps or epochs have passed since the warm-up.

        `scores` has `metric` at each evaluation since the warm-up, negated where lower is better.
        """
