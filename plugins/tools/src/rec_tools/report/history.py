"""What a run has done so far, over all its resumes, in bounded space."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self, get_args

import rec

MOST_POINTS = 200
"""The most points that a curve keeps."""

Activity = Literal["input", "compute", "evaluation", "checkpoints", "export"]


@dataclass
class Stretch:
    """Consecutive steps, added up."""

    step: int
    """The last of these steps."""
    rows: int
    total_loss: float
    seconds: float


@dataclass
class History:
    stride: int = 1
    """How many steps a stretch holds. It doubles whenever there are too many stretches."""
    stretches: list[Stretch] = field(default_factory=list)
    evaluations: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """The step and the metrics of each evaluation, without slices."""
    seconds: dict[Activity, float] = field(default_factory=lambda: dict.fromkeys(get_args(Activity), 0.0))

    @classmethod
    def load(cls, path: Path, step: int) -> Self:
        """The history up to `step`, where a run resumes. Without a readable one, the curves start there."""
        if not step:
            return cls()
        try:
            saved = json.loads(path.read_bytes())
            return cls(
                int(saved["stride"]),
                [Stretch(**each) for each in saved["stretches"] if each["step"] <= step],
                [(at, metrics) for at, metrics in saved["evaluations"] if at <= step],
                {activity: float(saved["seconds"][activity]) for activity in get_args(Activity)},
            )
        except (OSError, ValueError, KeyError, TypeError):
            return cls()

    def save(self, path: Path) -> None:
        rec.write_whole(path, json.dumps(asdict(self)))

    def add_step(self, step: rec.Step, seconds: float) -> None:
        waited = min(step.input_seconds, seconds)
        self.seconds["input"] += waited
        self.seconds["compute"] += seconds - waited
        self._add(Stretch(step.step, step.rows, step.loss * step.rows, seconds))
        while len(self.stretches) > MOST_POINTS:
            finer, self.stretches = self.stretches, []
            self.stride *= 2
            for stretch in finer:
                self._add(stretch)

    def add_evaluation(self, evaluation: rec.Evaluation) -> None:
        overall = {name: value for name, value in evaluation.metrics.items() if "/" not in name}
        self.evaluations = [each for each in self.evaluations if each[0] < evaluation.step]
        self.evaluations.append((evaluation.step, overall))
        if len(self.evaluations) > MOST_POINTS:
            steps = [step for step, _ in self.evaluations]
            most_crowded = min(range(1, len(steps) - 1), key=lambda at: steps[at + 1] - steps[at - 1])
            del self.evaluations[most_crowded]

    def _add(self, new: Stretch) -> None:
        last = self.stretches[-1] if self.stretches else None
        if last and (last.step - 1) // self.stride == (new.step - 1) // self.stride:
            last.step = new.step
            last.rows += new.rows
            last.total_loss += new.total_loss
            last.seconds += new.seconds
        else:
            self.stretches.append(new)
