"""Attention over histories, where TorchEasyRec's differs from rec's."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rec.nn import Jagged, MLPConfig
from rec_models.encoders.din import DINEncoder
from rec_models.encoders.self_attention import SelfAttention
from rec_models.encoders.window_attention import WindowAttention


class PaddedDIN(DINEncoder):
    """`din` as TorchEasyRec computes it.

    A query that is narrower than the items is extended with zeros, and the statistics of batch normalization
    and Dice include the padding.
    """

    def __init__(self, config: DINEncoder.Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        if query_width < item_width:
            self.query = nn.ZeroPad1d((0, item_width - query_width))
        self.counts_padding = _has_batch_statistics(config)

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        if not (self.training and self.counts_padding):
            return super().forward(query, history)
        return history.sum(history.softmax(_scored_with_padding(self.attention, self.query(query), history)))


class PaddedWindowAttention(WindowAttention):
    """`window_attention` as TorchEasyRec computes it.

    The statistics of batch normalization and Dice include the padding and the unused items.
    """

    def __init__(self, config: WindowAttention.Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        self.counts_padding = _has_batch_statistics(config)

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        if not (self.training and self.counts_padding):
            return super().forward(query, history)
        query = nn.functional.pad(self.query(query), (0, self.padding))
        weights = _scored_with_padding(self.weights, query, history)
        kept = history.with_values(weights.unsqueeze(1)).head(self.limit)
        return self.pool(query, history.head(self.limit), kept.values.squeeze(1))


class BiasedSelfAttention(SelfAttention):
    """`self_attention` as in TorchEasyRec: items are projected twice, and every projection has a bias."""

    def __init__(self, config: SelfAttention.Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        self.projections = _TwoProjections(item_width, config.attention_dim)
        self.output = nn.Linear(config.attention_dim, config.attention_dim)
        nn.init.zeros_(self.output.bias)

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        return super().forward(query, history) * (history.lengths > 0).unsqueeze(1)


class _TwoProjections(nn.Module):
    """[items, width] to [items, 3 * dim]: queries, keys and values, each through two layers of its own."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, 3 * dim)
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * dim, dim)))
        self.bias = nn.Parameter(torch.zeros(3 * dim))

    def forward(self, items: Tensor) -> Tensor:
        parts = zip(self.first(items).chunk(3, dim=1), self.weight.chunk(3), self.bias.chunk(3), strict=True)
        return torch.cat([nn.functional.linear(*part) for part in parts], dim=1)


def _has_batch_statistics(config: MLPConfig) -> bool:
    return config.norm == "batch" or config.activation == "dice"


def _scored_with_padding(score: Callable[[Tensor, Jagged], Tensor], query: Tensor, history: Jagged) -> Tensor:
    """[items]: their scores, when items of zeros make every row as long as the longest."""
    padded, _ = history.padded()
    rows, longest, _ = padded.shape
    scores = score(query, Jagged(padded.flatten(0, 1), torch.full_like(history.lengths, longest)))
    return scores.view(rows, longest)[history.owners, history.positions]
