"""What a model predicts, with its scores and labels on the sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import rec

Array = NDArray[Any]

_YARDSTICKS = {"probability": ("auc", "log_loss"), "classes": ("log_loss",), "value": ("mse",)}
"""By kind of prediction. The first metric that the labels define judges slices and features."""


@dataclass(frozen=True)
class Task:
    """Rows are those of the sample, in its order."""

    name: str
    """Empty for a single-task model."""
    kind: rec.PredictionKind
    scores: Array
    labels: Array
    weights: Array
    """0 for a row outside the task's space."""
    weight_field: str | None
    """The column of its sample weights, if the rows have it."""
    metric_name: str
    metric: Any
    """One of rec's own metrics, which all take weights."""

    def measure(self, scores: Array, among: NDArray[np.bool_] | None = None) -> float:
        """The metric for scores of the first rows, or only those `among` them."""
        rows = (self.weights[: len(scores)] > 0) & (True if among is None else among)
        if not rows.any():
            return math.nan
        labels, weights = (each[: len(scores)][rows] for each in (self.labels, self.weights))
        state = self.metric.measure(scores[rows], labels, pa.record_batch({}), weights)
        return float(self.metric.finish(state).value)


def score(model: rec.ExportedModel, batch: rec.Batch) -> list[Array]:
    """By task, [rows] or [rows, classes]."""
    return [
        column.flatten().to_numpy().reshape(len(column), -1)
        if pa.types.is_list(column.type)
        else column.to_numpy()
        for column in model.score(batch).columns
    ]


def joined(by_batch: Sequence[Sequence[Array]]) -> list[Array]:
    """By task, the scores of all batches."""
    return [np.concatenate(parts) for parts in zip(*by_batch, strict=True)]


def scored_tasks(job: rec.Job, scores: Sequence[Array], columns: dict[str, Array]) -> list[Task]:
    """`columns` holds the labels, and those sample weights that evaluation reads."""
    if issubclass(job.model.component, rec.MultiTaskRank):
        configs = [
            (task.name, task.label or task.name, task.loss or job.loss, task.space, task.sample_weight)
            for task in job.model.tasks
        ]
    else:
        configs = [
            ("", job.data.label_fields[0], job.loss, None, next(iter(job.data.sample_weight_fields), None))
        ]
    tasks = []
    for (name, label, loss, space, weight), own in zip(configs, scores, strict=True):
        kind = loss.component(loss).kind
        weight = weight if weight in columns else None
        weights = columns[weight].astype(np.float64) if weight else np.ones(len(own))
        weights = weights * (columns[space] > 0) if space else weights
        for metric_name in _YARDSTICKS[kind]:
            metric = job.registry.load("rec.metrics", metric_name)
            task = Task(
                name, kind, own, columns[label], weights, weight, metric_name, metric(metric.Config())
            )
            if not math.isnan(task.measure(own)):
                break
        tasks.append(task)
    return tasks
