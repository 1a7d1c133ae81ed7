"""Metrics of the scores that the model gives its training rows, before it learns from them."""

import math
from typing import Any

import torch
from torch import Tensor

from rec.job.schema import Job
from rec.job.targets import training_metrics_of
from rec.metrics.evaluator import MetricSet
from rec.model.network import Head, Outputs
from rec.runtime.world import World
from rec.train.lockstep import MicroBatch


class TrainingMetrics:
    """Measures one window of steps at a time, so its memory does not grow with the run."""

    def __init__(self, job: Job, head: Head, world: World) -> None:
        assert job.train.metrics is not None
        self._job, self._targets, self._world = job, head.targets, world
        self._every_steps = job.train.metrics.every_steps or job.train.log_every_steps
        self._decay = job.train.metrics.decay
        self._sets = self._new_sets()
        self._scores: list[Tensor] = []
        self._smoothed: dict[str, float] = {}
        head.register_forward_hook(self._keep_scores)

    def add(self, micro_batch: MicroBatch) -> None:
        """Count the micro-batch that has just been learned from."""
        if micro_batch.is_blank:
            return
        batch = micro_batch.batch.on_host or micro_batch.batch
        for target, metrics, scores in zip(self._targets, self._sets, self._scores, strict=True):
            if metrics.names:
                metrics.add(target.outcome(scores, batch))

    def end_step(self, step: int) -> dict[str, float]:
        """The values, if this step ends a window. Every rank calls this."""
        if step % self._every_steps:
            return {}
        values = {
            target.qualify(name): value
            for target, metrics in zip(self._targets, self._sets, strict=True)
            for name, value in metrics.compute(self._world)[0].items()
        }
        self._sets = self._new_sets()
        # A window may define no value, as when its rows are of one class. That must not spoil later ones.
        for name, value in values.items():
            if not math.isnan(value):
                earlier = self._smoothed.get(name, value)
                values[name] = self._smoothed[name] = self._decay * earlier + (1 - self._decay) * value
        return values

    def _new_sets(self) -> list[MetricSet]:
        return [training_metrics_of(self._job, target) for target in self._targets]

    @torch.no_grad()
    def _keep_scores(self, head: Any, inputs: Any, outputs: Outputs) -> None:
        if head.training:
            pairs = zip(self._targets, outputs.per_target, strict=True)
            self._scores = [target.predictions(output.detach()) for target, output in pairs]
