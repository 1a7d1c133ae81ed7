"""One thing that a model predicts."""

from dataclasses import dataclass

from torch import Tensor

from rec.data.batch import Batch
from rec.errors import RecError
from rec.model.loss import BaseLoss


@dataclass(frozen=True)
class Task:
    """A label and its loss. The task of a single-task model has no name."""

    name: str
    label: str
    loss: BaseLoss
    sample_weight: str | None = None

    def qualify(self, name: str) -> str:
        """This task's name for an output or a metric."""
        return f"{name}_{self.name}" if self.name else name

    def labels(self, batch: Batch) -> Tensor:
        if self.label in batch.jagged_labels:
            raise RecError(
                "the labels are lists, and this model takes one per row",
                where=f"column {self.label!r}",
                remedy="Name another column in data.label_fields.",
            )
        return batch.labels[self.label]

    def total_weight(self, batch: Batch) -> float:
        return float(batch.sample_weights[self.sample_weight].sum()) if self.sample_weight else batch.size

    def total_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The weighted sum of the rows' losses."""
        losses = self.loss.per_row(outputs, self.labels(batch))
        if losses.shape != (batch.size,):
            raise RecError(
                f"per_row gave shape {list(losses.shape)} for {batch.size} rows",
                where=type(self.loss).__name__,
                remedy="Return one number per row. Outputs are [rows, outputs] and labels [rows].",
            )
        return (losses * batch.sample_weights[self.sample_weight] if self.sample_weight else losses).sum()
