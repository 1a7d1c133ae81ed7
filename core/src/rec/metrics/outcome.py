"""What metrics are given for a batch of rows, in training and for an export."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.metrics.base import MetricConfig, PredictionKind, Weights


@dataclass(frozen=True)
class MeasuredTarget:
    """One target on which a model is measured. Equality ignores the targets' metrics."""

    name: str
    """It is empty in a model with one task."""
    kind: PredictionKind
    label: str
    """The column of labels, or for a ranking that of the relevant items."""
    sample_weight: str | None = None
    space: str | None = None
    """Only the rows where this column is above 0 are measured."""
    label_values: Mapping[str, Mapping[str, float]] = field(default_factory=dict, hash=False)
    """The job's `data.label_values` for `label` and `space`."""
    rule: str = ""
    """A description of any further rule that decides which rows are measured and what their truth is."""
    prefix: str = ""
    """What the names of its metrics begin with, such as `sampled_`."""
    metrics: tuple[MetricConfig, ...] = field(default=(), compare=False)

    def qualify(self, name: str) -> str:
        """The name under which one of its metrics is reported."""
        return self.prefix + qualified(name, self.name)


def qualified(name: str, target: str) -> str:
    """A target's name for an output, a metric, or a slice of one after `/`."""
    whole, slash, part = name.partition("/")
    return f"{whole}_{target}{slash}{part}" if target else name


@dataclass(frozen=True)
class Outcome:
    """One target's predictions and labels, for the rows of a batch on which it is measured."""

    rows: NDArray[np.int64]
    """The index of each among the input rows, in ascending order."""
    predictions: NDArray[Any]
    labels: NDArray[Any]
    columns: pa.RecordBatch
    """The raw columns that the metrics or the caller asked for."""
    weights: Weights = None
    baselines: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The predictions of simple rules, by the rule's name, such as `popular`."""
