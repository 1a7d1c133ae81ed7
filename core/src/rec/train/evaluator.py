"""Metrics over the whole evaluation data."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from rec.errors import RecError
from rec.job.assemble import Rows, create_blank, create_dataloader
from rec.job.schema import Job
from rec.job.tasks import metrics_of
from rec.metrics.evaluator import MetricSet
from rec.model.task import Task
from rec.model.towers import MatchNetwork
from rec.model.unknown import UnknownTotals
from rec.parsing.batch import Batch
from rec.plugins.hooks import Evaluation
from rec.runtime.world import World
from rec.train.lockstep import lockstep
from rec.train.ranker import Ranker
from rec.train.training_state import TrainingState, diverged


class Evaluator:
    """Made before training starts, so that a fault in the source shows at once."""

    def __init__(self, job: Job, world: World, rows: Rows = "eval") -> None:
        self._job, self._world, self._rows = job, world, rows
        self._loader = create_dataloader(job, rows, world=world)
        self._blank = create_blank(job)

    @torch.no_grad()
    def evaluate(
        self, training: TrainingState, step: int, after_batch: Callable[[], None] = lambda: None
    ) -> Evaluation:
        network = training.network
        training.sync_buffers()
        network.head.eval()
        measured = [(task, metrics_of(self._job, task)) for task in network.tasks]
        predict, ranker = network.predictions, None
        if isinstance(network, MatchNetwork):
            ranker = Ranker(self._job, network, training.device, measured[0][1].depth)
            _require_finite(ranker.items, step)
            predict = lambda batch: [network.user_vectors(batch)]  # noqa: E731
        rows, unknown = 0, UnknownTotals(network)
        with closing(self._loader.batches()) as batches:
            for micro_batch in lockstep(batches, self._blank, self._world):
                predictions = predict(micro_batch.batch.to(training.device))
                rows += micro_batch.rows
                after_batch()
                if micro_batch.is_blank:
                    continue
                unknown.add(micro_batch.batch)
                for (task, metrics), scores in zip(measured, predictions, strict=True):
                    _require_finite(scores, step)
                    metrics.update(*(ranker.rank if ranker else _in_space)(scores, micro_batch.batch, task))
        if not rows:
            raise RecError(
                "the source has no rows", where=f"data.{self._rows}", remedy="Point it at data, or remove it."
            )

        values: dict[str, float] = {}
        notes = unknown.warnings(self._world)
        notes += ranker.notes(self._world) if ranker else []
        for task, metrics in measured:
            task_values, task_notes = metrics.compute(self._world)
            task_notes += self._notes_on_weights(task, metrics)
            values |= {task.qualify(name): value for name, value in task_values.items()}
            notes += [f"{task.name}: {note}" if task.name else note for note in task_notes]
        return Evaluation(step, rows, values, tuple(notes))

    def _notes_on_weights(self, task: Task, metrics: MetricSet) -> list[str]:
        """Say where rows count once although the task has sample weights."""
        if not (column := task.sample_weight) or not metrics.is_weighted:
            return []
        if column not in self._loader.dataset.parser.sample_weight_fields:
            return [f"data.{self._rows} has no weight column {column!r}, so each of its rows counts once"]
        return [
            f"{name}: not weighted by {column!r}, as its measure has no parameter `weights`"
            for name in metrics.unable_to_weigh
        ]


def _require_finite(scores: torch.Tensor, step: int) -> None:
    if not scores.isfinite().all():
        raise diverged("some scores are NaN or infinite", step)


def _in_space(scores: torch.Tensor, batch: Batch, task: Task) -> tuple[Any, Any, Any, Any]:
    scores, labels, columns = scores.cpu(), task.labels(batch), batch.kept_columns
    weights = task.sample_weights(batch)
    if (rows := task.in_space(batch)) is not None:
        scores, labels, columns = scores[rows], labels[rows], columns and columns.filter(rows.numpy())
        weights = None if weights is None else weights[rows]
    return scores.numpy(), labels.numpy(), columns, None if weights is None else weights.numpy()
