"""The contract for a loss."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from rec.data.label_range import LabelRange
from rec.metrics.base import PredictionKind
from rec.plugins.config import ComponentConfig


class BaseLoss(ABC):
    """Says what a model's outputs mean and how wrong they are. The core applies the weights."""

    class Config(ComponentConfig):
        """The loss's options."""

    kind: PredictionKind = "value"
    """What `predictions` gives, which decides the metrics that fit."""
    outputs: int = 1
    """How many numbers the model must give per row."""
    label_range: LabelRange = LabelRange()
    """The labels that make sense. Any other stops the run."""
    default_metrics: tuple[str, ...] = ()
    """What evaluation reports when the job names no metrics."""
    grouping_key: str | None = None
    """An input column whose equal values mark the rows that `per_row_in_groups` compares."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """[rows, outputs] to scores: [rows], or [rows, classes]."""

    @abstractmethod
    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[rows, outputs] and [rows] to [rows]."""

    def per_row_in_groups(self, outputs: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Replaces `per_row` where there is a `grouping_key`. `groups` numbers each row's, from 0."""
        return self.per_row(outputs, labels)
