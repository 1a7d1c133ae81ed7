"""Multi-head self-attention (Vaswani et al., 2017) among a history's items."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from rec import SequenceEncoder
from rec.nn import Jagged


class SelfAttention(SequenceEncoder):
    """Applies self-attention to the items and averages them. It takes no query, and ignores their order."""

    class Config(SequenceEncoder.Config):
        """The options of the attention."""

        attention_dim: PositiveInt = 32
        """The total width of the attention heads, which is also the width of the result."""
        num_heads: PositiveInt = 2
        """The number of attention heads, among which `attention_dim` is divided."""
        dropout: float = Field(0.0, ge=0, lt=1)
        """The share of attention weights dropped in training."""

        @model_validator(mode="after")
        def _check_heads(self) -> Self:
            if self.attention_dim % self.num_heads:
                raise ValueError(f"{self.num_heads} heads do not divide attention_dim {self.attention_dim}")
            return self

    takes_query = False

    @classmethod
    def width(cls, config: Config, query_width: int, item_width: int) -> int:
        return config.attention_dim

    def __init__(self, config: Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        self.num_heads, self.dropout = config.num_heads, config.dropout
        self.projections: nn.Module = nn.Linear(item_width, 3 * config.attention_dim, bias=False)
        self.output = nn.Linear(config.attention_dim, config.attention_dim, bias=False)

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        projected, is_item = history.with_values(self.projections(history.values)).padded()
        # Each is [rows, heads, longest, head width].
        queries, keys, values = projected.unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        # An empty row attends to its padding, since some kernels give NaN where nothing is visible.
        visible = is_item | (history.lengths == 0).unsqueeze(1)
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, visible[:, None, None], dropout_p=self.dropout if self.training else 0.0
        )
        items = attended[history.owners, :, history.positions].flatten(1)
        encoded: Tensor = self.output(Jagged(items, history.lengths).mean())
        return encoded
