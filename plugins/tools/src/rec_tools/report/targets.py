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
"""The metrics for each kind of prediction. The first that the labels define judges slices and features."""


@dataclass(frozen=True)
class ScoredTarget:
    """One thing that the model predicts. The arrays follow the rows of the sample."""

    name: str
    """Empty for a single-task model."""
    kind: rec.PredictionKind
    scores: Array
    labels: Array
    weights: Array
    """Each row's weight, which is 0 outside the target's space."""
    weight_field: str | None
    """The column of its sample weights, if the rows have it."""
    metric_name: str
    metric: Any
    """A metric of rec-models, all of which take weights."""

    def measure(self, scores: Array, among: NDArray[np.bool_] | None = None) -> float:
        """The metric for scores of the first rows, or only those `among` them."""
        rows = (self.weights[: len(scores)] > 0) & (True if among is None else among)
        if not rows.any():
            return math.nan
        labels, weights = (each[: len(scores)][rows] for each in (self.labels, self.weights))
        state = self.metric.measure(scores[rows], labels, pa.record_batch({}), weights)
        return float(self.metric.finish(state).value)


def score(model: rec.ExportedModel, batch: rec.Batch) -> list[Array]:
    """Each target's scores, of shape [rows] or [rows, classes]."""
    return [
        column.flatten().to_numpy().reshape(len(column), -1)
        if pa.types.is_list(column.type)
        else column.to_numpy()
        for column in model.score(batch).columns
    ]


def joined(by_batch: Sequence[Sequence[Array]]) -> list[Array]:
    """Each target's scores over all batches."""
    return [np.concatenate(parts) for parts in zip(*by_batch, strict=True)]


def scored_targets(
    job: rec.Job, model: rec.ExportedModel, scores: Sequence[Array], columns: dict[str, Array]
) -> list[ScoredTarget]:
    """The model's targets with their scores. `columns` holds the labels and the weights that were read."""
    scored = []
    for target, own in zip(model.targets, scores, strict=True):
        kind, labels, space = target.loss.kind, columns[target.label], target.space
        weight = target.sample_weight if target.sample_weight in columns else None
        weights = columns[weight].astype(np.float64) if weight else np.ones(len(own))
        weights = weights * (columns[space] > 0) if space else weights
        for metric_name in _YARDSTICKS[kind]:
            metric = job.registry.load("rec.metrics", metric_name)
            found = ScoredTarget(
                target.name, kind, own, labels, weights, weight, metric_name, metric(metric.Config())
            )
            if not math.isnan(found.measure(own)):
                break
        scored.append(found)
    return scored
