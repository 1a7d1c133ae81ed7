"""What a retrieval model learns: to score a row's own item above the negatives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rec.model.loss import BaseLoss
from rec.model.task import Task
from rec.parsing.batch import BASE_DATA_GROUP, Batch


class Similarity(BaseLoss):
    """Says what a retrieval model's scores are. The loss itself needs the negatives, so the head finds it."""

    kind = "ranking"
    default_metrics = ("recall@10", "ndcg@10")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        raise TypeError("a retrieval model has no loss for a row alone")


@dataclass(frozen=True)
class MatchTask(Task):
    """The label is optional. A row whose label is 0 or less is no positive, and counts for nothing."""

    history: str | None = None
    """The sequence whose items a sequential model may predict too."""
    is_sampled: bool = False

    def qualify(self, name: str) -> str:
        return f"sampled_{name}" if self.is_sampled and name != "score" else name

    def total_weight(self, batch: Batch) -> float:
        weights = self.row_weights(batch)
        if self.history and batch.candidates and batch.candidates.learns_history:
            # A row with an empty history still has its own item to predict.
            weights = weights * batch.sparse_features[BASE_DATA_GROUP][self.history].lengths().clamp(min=1)
        return float(weights.sum())

    def total_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return outputs

    def row_weights(self, batch: Batch) -> Tensor:
        assert batch.candidates is not None
        weights, is_known = super().row_weights(batch), batch.candidates.places[: batch.size] >= 0
        return is_known.to(torch.float32) if weights is None else weights * is_known
