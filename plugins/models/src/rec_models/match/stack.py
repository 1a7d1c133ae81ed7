"""What SASRec and HSTU share: a stack of causal blocks between the items' vectors and the user's."""

from abc import abstractmethod
from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rec import Layout, RecError, SequentialModel
from rec.nn import Jagged, pad_rows
from rec_models.match.causal import Buckets


class CausalStack(SequentialModel):
    """A block takes [items, dim], padded by `pad_rows`, and the batch's `Buckets`. It keeps the shape."""

    class Config(SequentialModel.Config):
        """The options of the stack."""

        output_dim: PositiveInt | None = None
        """The width of the blocks and of the output vectors. A linear layer projects the items to it. By
        default, it is the width of the items' own vectors."""
        num_layers: PositiveInt = 2
        """How many blocks there are."""
        num_heads: PositiveInt = 2
        """The number of attention heads, among which `output_dim` is divided."""
        max_distance: PositiveInt = 32
        """Attention learns a bias for each distance between two items of the history, up to this distance."""
        dropout: float = Field(0.2, ge=0, lt=1)
        """The share of units dropped in training, at the input and within each block."""

    @classmethod
    def search_space(cls, config: Config) -> dict[str, Any]:
        return {**super().search_space(config), "num_layers": [1, 2, 3], "dropout": {"low": 0.0, "high": 0.6}}

    @abstractmethod
    def block(self, dim: int, config: Any) -> nn.Module: ...

    def __init__(self, config: Config, inputs: Layout) -> None:
        super().__init__(config, inputs)
        width = inputs.width("item")
        dim = config.output_dim or width
        if dim % config.num_heads:
            what = f"{config.num_heads} heads do not divide the width {dim}"
            raise RecError(what, where="num_heads", remedy="Change it, or set output_dim.")
        self.num_heads = config.num_heads
        self.projection = nn.Linear(width, dim, bias=False) if config.output_dim else nn.Identity()
        self.input_norm = nn.LayerNorm(dim, eps=1e-8)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(self.block(dim, config) for _ in range(config.num_layers))
        self.output_norm = nn.LayerNorm(dim)

    def item_vectors(self, items: Tensor) -> Tensor:
        vectors: Tensor = self.projection(items)
        return vectors

    def states(self, history: Jagged) -> Tensor:
        buckets = Buckets(history, self.num_heads)
        states = pad_rows(self.dropout(self.input_norm(self.item_vectors(history.values))))
        for block in self.blocks:
            states = block(states, buckets)
        vectors: Tensor = self.output_norm(states[: len(history.values)])
        return vectors
