"""HSTU (Zhai et al., 2024)."""

from torch import Tensor, nn
from torch.nn import functional

from rec.nn import Linear
from rec_models.match.causal import Buckets, CausalAttention
from rec_models.match.stack import CausalStack


class HSTU(CausalStack):
    """A sequential retrieval model that applies gated attention to the history.

    Unlike a transformer, it has no softmax and no feed-forward network.

    Feature group: `item`.
    """

    def block(self, dim: int, config: CausalStack.Config) -> nn.Module:
        return TransductionUnit(dim, config)


class TransductionUnit(nn.Module):
    """Adds to each item what it attends to, normalized, and gated by the item itself."""

    def __init__(self, dim: int, config: CausalStack.Config) -> None:
        super().__init__()
        self.projections = nn.Sequential(nn.LayerNorm(dim), Linear(dim, 4 * dim), nn.SiLU())
        self.attention = CausalAttention(config.num_heads, config.max_distance, _pointwise)
        self.norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(config.dropout)
        self.output = Linear(dim, dim)

    def forward(self, states: Tensor, buckets: Buckets) -> Tensor:
        dim = states.shape[1]
        gates, projected = self.projections(states).split([dim, 3 * dim], dim=1)
        attended = self.norm(self.attention(projected, buckets))
        change: Tensor = self.output(buckets.drop(self.dropout, gates * attended))
        return states + change


def _pointwise(logits: Tensor, is_newer: Tensor) -> Tensor:
    return functional.silu(logits).masked_fill(is_newer, 0)
