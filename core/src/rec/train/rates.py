"""An optimizer's learning rate at each point of a run."""

import math
from collections.abc import Mapping
from typing import Any

from rec.checkpoint.state import RunState
from rec.errors import RecError
from rec.model.schedule import BaseLR


def learning_rate(optimizer: Any, state: RunState, higher_is_better: Mapping[str, bool]) -> float:
    """The rate of the step after `state`, for the config of an optimizer."""
    if not (config := optimizer.schedule):
        return float(optimizer.lr)
    time = state.epochs_done if config.by_epoch else state.step
    if time < config.warmup:
        first = optimizer.lr / (config.warmup + 1) if config.warmup_lr is None else config.warmup_lr
        return float(first + (optimizer.lr - first) * time / config.warmup)
    schedule: BaseLR = config.component(config, optimizer.lr)
    scores = []
    if metric := schedule.metric:
        sign = 1 if higher_is_better[metric] else -1
        scores = [
            sign * reading.value
            for reading in state.readings.get(metric, ())
            if (reading.epoch if config.by_epoch else reading.step) > config.warmup
        ]
    rate = schedule.rate(time - config.warmup, scores)
    if not 0 <= rate < math.inf:
        raise RecError(f"the schedule {config.type} gave a rate of {rate}", where=f"step {state.step + 1}")
    return rate
