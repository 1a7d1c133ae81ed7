"""SASRec (Kang and McAuley, 2018)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rec.nn import Linear
from rec_models.match.causal import Buckets, CausalAttention
from rec_models.match.stack import CausalStack


class SASRec(CausalStack):
    """A sequential retrieval model: a transformer over the history, in which each item sees only older ones.

    Feature group: `item`.
    """

    class Config(CausalStack.Config):
        """The options of the transformer."""

        feed_forward_dim: PositiveInt = 256
        """The hidden width of each block's feed-forward network."""

    def block(self, dim: int, config: Config) -> nn.Module:
        return TransformerBlock(dim, config)


class TransformerBlock(nn.Module):
    """Attention and then a feed-forward network, each of which adds to its input."""

    def __init__(self, dim: int, config: SASRec.Config) -> None:
        super().__init__()
        self.projections = nn.Sequential(nn.LayerNorm(dim), Linear(dim, 3 * dim, bias=False))
        self.attention = CausalAttention(config.num_heads, config.max_distance, _softmax)
        self.output = Linear(dim, dim)
        hidden = config.feed_forward_dim
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), Linear(dim, hidden), nn.GELU(), Linear(hidden, dim)
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, states: Tensor, buckets: Buckets) -> Tensor:
        attended = self.output(self.attention(self.projections(states), buckets))
        states = states + buckets.drop(self.dropout, attended)
        result: Tensor = states + buckets.drop(self.dropout, self.feed_forward(states))
        return result


def _softmax(logits: Tensor, is_newer: Tensor) -> Tensor:
    return logits.masked_fill(is_newer, -torch.inf).softmax(3)
