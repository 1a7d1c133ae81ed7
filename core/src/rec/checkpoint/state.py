"""How far a run has come, apart from its tensors."""

import math
from dataclasses import dataclass, field
from typing import Any

from rec.checkpoint.sources import SourceFiles
from rec.errors import RecError
from rec.job.training import TrainConfig
from rec.plugins.hooks import Evaluation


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
    files: dict[str, SourceFiles] = field(default_factory=dict)
    """What each source held when the run last trained or measured on it, by its key in the job."""
    snapshots: dict[str, Any] = field(default_factory=dict)
    """The snapshot that the run reads of each table, by its key in the job."""
    is_concluded: bool = False
    """Whether a run on snapshots has exported and measured its result."""
    evaluation_basis: str | None = None
    """A digest of the rows and the options behind `latest`, `best` and `readings`, where they are known."""
    met_bad_row: bool = False
    """Whether this step was saved only because the next training rows could not be read."""
    parts: list[str] = field(default_factory=list)
    """The names of the parts that are saved, in a run without the gradient loop. Each part is one step."""
    is_complete: bool = False
    """Whether such a run has saved its last part."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Values for the keys that the job leaves unset, where the run began under an earlier release."""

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

    def should_stop_early(self, train: TrainConfig) -> bool:
        return (
            train.early_stopping is not None and self.evaluations_since_best >= train.early_stopping.patience
        )

    def is_finished(self, train: TrainConfig) -> bool:
        if self.parts:  # The limits of `train` are then for the jobs that its parts run.
            return self.is_complete
        return (
            self.is_complete
            or self.should_stop_early(train)
            or self.step >= (train.num_steps or math.inf)
            or self.epochs_done >= (train.epoch_limit or math.inf)
        )

    def rank_latest(self, metric: str, higher_is_better: bool) -> None:
        """Take the latest evaluation as the best, or count it against the run's patience."""
        assert self.latest is not None
        sign = 1 if higher_is_better else -1
        to_beat = sign * self.best.metrics[metric] if self.best else -math.inf
        if sign * self.latest.metrics[metric] > to_beat:
            self.best, self.evaluations_since_best = self.latest, 0
        else:
            self.evaluations_since_best += 1

    def record_latest(self, metric: str, epoch: int, where: str) -> None:
        assert self.latest is not None
        earlier = self.readings.get(metric, [])
        if not earlier or earlier[-1].step < self.step:
            require_defined(self.latest, metric, where)
            reading = Reading(self.step, epoch, self.latest.metrics[metric])
            self.readings = self.readings | {metric: [*earlier, reading]}

    def replace_kept_evaluation(self, again: Evaluation) -> None:
        """Take a new measurement of the kept weights. If it differs, the earlier ones no longer compare."""
        before = self.kept_evaluation
        assert before is not None
        if not _agree(before, again):
            self.readings = {}
            if self.is_measured and again.step != self.step:
                # These weights are to be judged again, and must not use up the patience twice.
                self.evaluations_since_best = max(self.evaluations_since_best - 1, 0)
                self.latest = self.best
        if self.best:
            self.best = again
        if self.latest and self.latest.step == again.step:
            self.latest = again


def require_defined(evaluation: Evaluation, metric: str, where: str) -> None:
    if math.isnan(evaluation.metrics[metric]):
        raise RecError(
            f"{metric} is undefined on data.eval: {'; '.join(evaluation.notes)}",
            where=where,
            remedy="Watch another metric, or evaluate on other rows.",
        )


def _agree(one: Evaluation, other: Evaluation) -> bool:
    """Up to rounding, which another number of ranks or another batch size changes."""
    if one.rows != other.rows or one.metrics.keys() != other.metrics.keys():
        return False
    pairs = [(value, other.metrics[name]) for name, value in one.metrics.items()]
    return all(math.isclose(*pair, rel_tol=1e-5) or all(map(math.isnan, pair)) for pair in pairs)
