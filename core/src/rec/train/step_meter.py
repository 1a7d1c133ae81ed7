"""The mean loss and the speed of a stretch of training steps."""

import math
import time
from collections import defaultdict

from rec.plugins.hooks import Step


class StepMeter:
    """Adds up steps and the time that they took."""

    def __init__(self) -> None:
        self.clear()
        self.skip_pause()

    def clear(self) -> None:
        self.rows = 0
        self.seconds = self.input_seconds = 0.0
        self._loss = 0.0
        self._loss_terms: defaultdict[str, float] = defaultdict(float)

    def skip_pause(self) -> None:
        """Leave out the time since the last step, which went to an evaluation or a checkpoint."""
        self._since = time.perf_counter()

    def add(self, step: Step) -> None:
        now = time.perf_counter()
        self.seconds += now - self._since
        self._since = now
        self.input_seconds += step.input_seconds
        self.rows += step.rows
        self._loss += step.loss * step.rows
        for name, value in step.loss_terms.items():
            self._loss_terms[name] += value * step.rows

    @property
    def loss(self) -> float:
        return self._loss / self.rows if self.rows else math.nan

    @property
    def loss_terms(self) -> dict[str, float]:
        return {name: total / self.rows for name, total in self._loss_terms.items()}

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0
