"""One thing that a model predicts: a label, with its loss and its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rec.columns.arrays import to_arrow
from rec.errors import RecError
from rec.metrics.base import PredictionKind
from rec.metrics.groups import Groups
from rec.metrics.outcome import Outcome, qualified
from rec.model.loss import BaseLoss
from rec.parsing.batch import Batch
from rec.parsing.labels import LabelRange


class LabelScale(nn.Module):
    """From a regression's output to the label's own unit. Until it is fitted, it changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(0.0))
        self.deviation = nn.Buffer(torch.tensor(1.0))
        self.loss_unit = nn.Buffer(torch.tensor(1.0))
        """The loss of being one deviation off. Dividing by it frees gradients from the label's unit."""

    def forward(self, outputs: Tensor) -> Tensor:
        return self.mean + self.deviation * outputs


@dataclass(frozen=True)
class Target:
    """A label, its loss, and the weight of each row. The target of a single-task model has no name."""

    has_one_score_per_row: ClassVar[bool] = True
    name: str
    label: str
    loss: BaseLoss
    sample_weight: str | None = None
    weight: float = 1.0
    space: str | None = None
    out_of_space_weight: float = 0.0
    min_pareto_weight: float | None = field(default=None, kw_only=True)
    """None unless training weighs the targets' losses by their gradients."""

    @cached_property
    def label_scale(self) -> LabelScale | None:
        return LabelScale() if self.loss.scales_labels else None

    @property
    def measured_kind(self) -> PredictionKind:
        """What its metrics are given. A task may learn from single scores, and be measured on lists."""
        return self.loss.kind

    @property
    def default_metrics(self) -> tuple[str, ...]:
        """What evaluation reports when the job names no metrics."""
        return self.loss.default_metrics

    def predictions(self, outputs: Tensor) -> Tensor:
        return self.loss.predictions(self.label_scale(outputs) if self.label_scale else outputs)

    @property
    def label_range(self) -> LabelRange:
        """The values that the label's column may hold."""
        return self.loss.label_range

    @property
    def rule(self) -> str:
        """Whatever else than its fields decides what is measured, in words."""
        return ""

    def size(self, batch: Batch) -> int:
        """How many things of a batch the model scores."""
        return batch.size

    @property
    def score_type(self) -> pa.DataType:
        return pa.list_(pa.float32()) if self.loss.kind == "classes" else pa.float32()

    def to_column(self, scores: Tensor, batch: Batch) -> pa.Array:
        """The scores of a batch on the CPU, as an export gives them."""
        return to_arrow(scores.numpy())

    def from_column(self, column: pa.Array) -> NDArray[Any]:
        """The reverse of `to_column`."""
        if self.loss.kind != "classes":
            return np.array(column)
        return np.array(column.flatten()).reshape(len(column), -1 if len(column) else self.loss.outputs)

    def qualify(self, name: str) -> str:
        """This target's name for an output, a metric, or a slice of one after `/`."""
        return qualified(name, self.name)

    def outcome(self, scores: Tensor, batch: Batch) -> Outcome:
        """What its metrics are given for a batch on the CPU: the rows in its space."""
        scores, labels, weights = scores.cpu(), self.labels(batch), self.sample_weights(batch)
        columns = pa.record_batch({}) if batch.kept_columns is None else batch.kept_columns
        rows = np.arange(len(labels))
        if (in_space := self.in_space(batch)) is not None:
            rows, scores, labels = rows[in_space.numpy()], scores[in_space], labels[in_space]
            columns = columns.take(rows) if columns.num_columns else columns
            weights = None if weights is None else weights[in_space]
        return Outcome(
            rows, scores.numpy(), labels.numpy(), columns, None if weights is None else weights.numpy()
        )

    def labels(self, batch: Batch) -> Tensor:
        return _one_per_row(batch, self.label)

    def in_space(self, batch: Batch) -> Tensor | None:
        """Which rows the target is about. None is all."""
        return _one_per_row(batch, self.space) > 0 if self.space else None

    def sample_weights(self, batch: Batch) -> Tensor | None:
        """None if the target has no weights, or if these are evaluation rows without them."""
        return batch.sample_weights.get(self.sample_weight) if self.sample_weight else None

    def total_weight(self, batch: Batch) -> float:
        weights = self.row_weights(batch)
        return batch.size if weights is None else float(weights.sum())

    def total_loss(self, outputs: Any, batch: Batch) -> Tensor:
        """The weighted sum of the rows' losses. The target's own weight stays out of `total_weight`."""
        return self._total_of(self.loss, outputs, batch)

    def loss_summands(self, outputs: Any, batch: Batch) -> list[Tensor]:
        """`total_loss`, in a part for each of the loss's `summands` if it has any."""
        parts = [factor * self._total_of(loss, outputs, batch) for factor, loss in self.loss.summands]
        return parts or [self.total_loss(outputs, batch)]

    def _total_of(self, loss: BaseLoss, outputs: Tensor, batch: Batch) -> Tensor:
        weights, scale = self.row_weights(batch), self.label_scale
        outputs = scale(outputs) if scale else outputs
        if key := loss.grouping_key:
            assert batch.kept_columns is not None
            counted = None if loss.groups_weightless_rows else weights
            groups = _number_groups(batch.kept_columns, key, counted, outputs.device)
            losses = loss.per_row_in_groups(outputs, self.labels(batch), groups)
        else:
            losses = loss.per_row(outputs, self.labels(batch))
        if losses.shape != (batch.size,):
            raise RecError(
                f"per_row gave shape {list(losses.shape)} for {batch.size} rows",
                where=type(loss).__name__,
                remedy="Return one number per row. Outputs are [rows, outputs] and labels [rows].",
            )
        losses = losses / scale.loss_unit if scale else losses
        return self.weight * (losses if weights is None else losses * weights).sum()

    def row_weights(self, batch: Batch) -> Tensor | None:
        weights = self.sample_weights(batch)
        if (in_space := self.in_space(batch)) is None:
            return weights
        by_space = torch.where(in_space, 1.0, self.out_of_space_weight)
        return by_space if weights is None else by_space * weights


def pareto_floors(targets: Sequence[Target]) -> list[float]:
    """The least weight of each of the targets' `loss_summands`. It is empty without Pareto weights."""
    return [
        target.min_pareto_weight
        for target in targets
        for _ in range(len(target.loss.summands) or 1)
        if target.min_pareto_weight is not None
    ]


def _one_per_row(batch: Batch, label: str) -> Tensor:
    if label in batch.jagged_labels:
        raise RecError(
            "the labels are lists, and this model takes one per row",
            where=f"column {label!r}",
            remedy="Name another column in data.label_fields.",
        )
    return batch.labels[label]


def _number_groups(columns: pa.RecordBatch, key: str, weights: Tensor | None, device: torch.device) -> Tensor:
    """From 0. A row with no key, or no weight, is a group of its own, so that it sways no other."""
    codes = torch.tensor(Groups.of(columns, key).codes).to(device, non_blocking=True)
    is_alone = codes < 0 if weights is None else (codes < 0) | (weights == 0)
    # `unique` would give the same numbers, but it waits for a GPU.
    codes, order = torch.where(is_alone, -1 - torch.arange(len(codes), device=device), codes).sort()
    return torch.empty_like(order).scatter_(0, order, (codes.diff(prepend=codes[:1]) != 0).cumsum(0))
