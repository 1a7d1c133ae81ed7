"""What falls due by the clock."""

import math
import time
from typing import Literal, get_args

from rec.job.schema import Job

Chore = Literal["save", "evaluate", "export"]
CHORES: tuple[Chore, ...] = get_args(Chore)

_ENDLESS_MINUTES = 10


class Timers:
    """Ranks' clocks differ, so they sum `readings` and all act on the sums."""

    def __init__(self, job: Job) -> None:
        train = job.train
        default = _ENDLESS_MINUTES if job.data.train.is_endless else math.inf
        self._minutes: dict[Chore, float] = {
            "save": train.checkpoint.every_minutes or default,
            "evaluate": train.eval_every_minutes or math.inf,
            "export": train.export_every_minutes or default,
        }
        self._started = dict.fromkeys(CHORES, time.monotonic())

    def readings(self) -> list[float]:
        now = time.monotonic()
        return [now - self._started[chore] >= 60 * self._minutes[chore] for chore in CHORES]

    @staticmethod
    def due(sums: list[float]) -> set[Chore]:
        return {chore for chore, ranks in zip(CHORES, sums, strict=True) if ranks}

    def restart(self, chore: Chore) -> None:
        self._started[chore] = time.monotonic()
