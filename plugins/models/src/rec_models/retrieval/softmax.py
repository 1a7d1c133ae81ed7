"""Retrieval's default loss, and a way to compute it that never holds all the negatives' logits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rec import BaseLoss
from rec.nn import affine, pad_rows

_LOGITS_AT_A_TIME = {"cpu": 2**21, "cuda": 2**27}


class Softmax(BaseLoss):
    """The cross-entropy of a query's own item among its negatives.

    A retrieval loss takes logits [queries, 1 + negatives] and labels that are all 0, the own item's column.
    A negative that does not count for a query has the logit -inf.
    """

    kind = "ranking"
    default_metrics = ("recall@10", "ndcg@10")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(outputs, labels, reduction="none")


class Masks(NamedTuple):
    """Which negatives do not count for which queries."""

    targets: Tensor
    """[queries]: what identifies each query's own item."""
    negatives: Tensor
    """[negatives]: likewise."""
    excluded: Tensor | None
    """[rows, n]: of the last n negatives, those that are none for that row."""
    rows: Tensor
    """[queries]: each one's row."""

    def apply(self, logits: Tensor, queries: slice) -> None:
        logits.masked_fill_(self.targets[queries].unsqueeze(1) == self.negatives, -torch.inf)
        if self.excluded is not None:
            last = logits[:, logits.shape[1] - self.excluded.shape[1] :]
            last.masked_fill_(self.excluded[self.rows[queries]], -torch.inf)


def log_partition(
    queries: Tensor, negatives: Tensor, log_q: Tensor, own: Tensor, weights: Tensor, masks: Masks
) -> Tensor:
    """The weighted sum over queries of log(exp(own) + sum of exp(query . negative - log_q))."""
    total: Tensor = _LogPartition.apply(queries, negatives, own, log_q, weights, masks)  # type: ignore[no-untyped-call]
    return total


class _LogPartition(torch.autograd.Function):
    """The result is one number, so a block's gradients are found while its logits are still in cache."""

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        negatives: Tensor,
        own: Tensor,
        log_q: Tensor,
        weights: Tensor,
        masks: Masks,
    ) -> Tensor:
        by_query, by_negative = torch.zeros_like(queries), torch.zeros_like(negatives)
        partitions, offsets = own.clone(), -log_q
        size = 64 * max(1, _LOGITS_AT_A_TIME.get(own.device.type, 2**21) // max(1, 64 * len(negatives)))
        for start in range(0, len(queries) if len(negatives) else 0, size):
            block = slice(start, start + size)
            powers, count = affine(pad_rows(queries[block]), negatives, offsets), len(own[block])
            logits = powers[:count]
            masks.apply(logits, block)
            peak = torch.maximum(logits.amax(1), own[block])
            # Powers below this are nothing beside the peak's, and slow a CPU down once they are subnormal.
            logits.sub_(peak.unsqueeze(1)).clamp_(min=-50).mul_(
                math.log2(math.e)
            ).exp2_()  # `exp_` is slower.
            powers[count:] = 0
            sums = logits.sum(1) + (own[block] - peak).exp()
            partitions[block] = peak + sums.log()
            scale = (weights[block] / sums).unsqueeze(1)
            by_query[block] = affine(powers, negatives.T)[:count] * scale
            by_negative += affine(pad_rows(queries[block] * scale).T, powers.T).T
        context.save_for_backward(by_query, by_negative, weights * (own - partitions).exp())
        return weights @ partitions

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * each for each in context.saved_tensors), None, None, None
