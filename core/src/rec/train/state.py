"""How far a run has come, apart from its tensors."""

import math
from dataclasses import dataclass, field
from typing import Any

from rec.errors import RecError
from rec.job.training import TrainConfig
from rec.plugins.events import Evaluation


@dataclass(frozen=True)
class Reading:
    """A metric's value after a step, which was in `epoch` (from 1)."""

    step: int
    epoch: int
    value: float


@dataclass
class RunState:
    step: int = 0
    epochs_done: int = 0
    position: Any = None
    """The `Position` within the epoch, as JSON. None between epochs."""
    latest: Evaluation | None = None
    best: Evaluation | None = None
    evaluations_since_best: int = 0
    readings: dict[str, list[Reading]] = field(default_factory=dict)
    """Each evaluation's value of the metrics that schedules watch."""

    @property
    def kept_step(self) -> int:
        """The step whose weights the run stands for."""
        return self.best.step if self.best else self.step

    @property
    def kept_evaluation(self) -> Evaluation | None:
        evaluation = self.best or self.latest
        return evaluation if evaluation and evaluation.step == self.kept_step else None

    @property
    def is_measured(self) -> bool:
        return self.latest is not None and self.latest.step == self.step

    def is_stale(self, train: TrainConfig) -> bool:
        return (
            train.early_stopping is not None and self.evaluations_since_best >= train.early_stopping.patience
        )

    def is_finished(self, train: TrainConfig) -> bool:
        return (
            self.is_stale(train)
            or self.step >= (train.num_steps or math.inf)
            or self.epochs_done >= (train.epoch_limit or math.inf)
        )

    def rank_latest(self, metric: str, higher_is_better: bool) -> None:
        """Take the latest evaluation as the best, or count it against the run's patience."""
        sign = 1 if higher_is_better else -1
        to_beat = sign * self.best.metrics[metric] if self.best else -math.inf
        if sign * self._latest_value(metric, "train.early_stopping.metric") > to_beat:
            self.best, self.evaluations_since_best = self.latest, 0
        else:
            self.evaluations_since_best += 1

    def record_latest(self, metric: str, epoch: int, where: str) -> None:
        earlier = self.readings.get(metric, [])
        if not earlier or earlier[-1].step < self.step:
            reading = Reading(self.step, epoch, self._latest_value(metric, where))
            self.readings = self.readings | {metric: [*earlier, reading]}

    def _latest_value(self, metric: str, where: str) -> float:
        assert self.latest is not None
        if math.isnan(self.latest.metrics[metric]):
            raise RecError(
                f"{metric} is undefined on data.eval: {'; '.join(self.latest.notes)}",
                where=where,
                remedy="Watch another metric, or evaluate on other rows.",
            )
        return self.latest.metrics[metric]
