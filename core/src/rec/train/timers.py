"""What falls due by the clock."""

import math
import time
from collections import deque
from typing import Literal, get_args

from rec.checkpoint.state import RunState
from rec.job.schema import Job

TimedAction = Literal["save", "evaluate", "export"]
TIMED_ACTIONS: tuple[TimedAction, ...] = get_args(TimedAction)

_ENDLESS_MINUTES = 10
_STEPS_FOR_PACE = 16


class Timers:
    """Ranks' clocks differ, so they sum `readings` and all act on the sums."""

    def __init__(self, job: Job) -> None:
        train = job.train
        default = _ENDLESS_MINUTES if job.data.train.is_endless else math.inf
        self._minutes: dict[TimedAction, float] = {
            "save": train.checkpoint.every_minutes or default,
            "evaluate": train.eval_every_minutes or math.inf,
            "export": train.export_every_minutes or (math.inf if train.export_every_steps else default),
        }
        self._started = dict.fromkeys(TIMED_ACTIONS, time.monotonic())
        self._train = train
        self._marks: deque[tuple[float, float]] = deque(maxlen=_STEPS_FOR_PACE)
        """When each of the latest steps ended, and how much of the epoch was done."""

    def readings(self) -> list[float]:
        now = time.monotonic()
        return [now - self._started[action] >= 60 * self._minutes[action] for action in TIMED_ACTIONS]

    @staticmethod
    def due(sums: list[float]) -> set[TimedAction]:
        return {action for action, ranks in zip(TIMED_ACTIONS, sums, strict=True) if ranks}

    def seconds_to_save(self, state: RunState, fraction: float | None) -> float:
        """About how long it is until a save that steps will follow, at the pace of the latest steps."""
        train, now = self._train, time.monotonic()
        seconds = self._started["save"] + 60 * self._minutes["save"] - now
        if self._marks and (fraction or 0) < self._marks[-1][1]:  # A new epoch has begun.
            self._marks.clear()
        self._marks.append((now, fraction or 0))
        (then, fraction_then), steps = self._marks[0], len(self._marks) - 1
        if not steps:
            return seconds
        left = []
        if every := train.checkpoint.every_steps:
            left.append(every - state.step % every)
        every, epoch = train.checkpoint.every_epochs, state.epochs_done + 1
        is_saved = every and epoch % every == 0 and epoch != train.epoch_limit
        if is_saved and fraction and fraction > fraction_then:
            left.append(round((1 - fraction) / (fraction - fraction_then) * steps))
        before_end = (count for count in left if state.step + count < (train.num_steps or math.inf))
        return min([seconds, *(count * (now - then) / steps for count in before_end)])

    def restart(self, action: TimedAction) -> None:
        self._started[action] = time.monotonic()
