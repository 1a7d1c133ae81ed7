"""What falls due by the clock."""

import math
import time
from typing import Literal, get_args

from rec.job.schema import Job

TimedAction = Literal["save", "evaluate", "export"]
TIMED_ACTIONS: tuple[TimedAction, ...] = get_args(TimedAction)

_ENDLESS_MINUTES = 10


class Timers:
    """Ranks' clocks differ, so they sum `readings` and all act on the sums."""

    def __init__(self, job: Job) -> None:
        train = job.train
        default = _ENDLESS_MINUTES if job.data.train.is_endless else math.inf
        self._minutes: dict[TimedAction, float] = {
            "save": train.checkpoint.every_minutes or default,
            "evaluate": train.eval_every_minutes or math.inf,
            "export": train.export_every_minutes or default,
        }
        self._started = dict.fromkeys(TIMED_ACTIONS, time.monotonic())

    def readings(self) -> list[float]:
        now = time.monotonic()
        return [now - self._started[action] >= 60 * self._minutes[action] for action in TIMED_ACTIONS]

    @staticmethod
    def due(sums: list[float]) -> set[TimedAction]:
        return {action for action, ranks in zip(TIMED_ACTIONS, sums, strict=True) if ranks}

    def restart(self, action: TimedAction) -> None:
        self._started[action] = time.monotonic()
