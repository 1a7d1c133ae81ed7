"""The attention of the Deep Interest Network (Zhou et al., 2018)."""

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from rec import SequenceEncoder
from rec.nn import MLP, Jagged, MLPConfig
from rec_models.encoders.query import query_projection


class DINEncoder(SequenceEncoder):
    """The items' mean, weighted by a softmax over how well an MLP finds each to match the query."""

    class Config(MLPConfig, SequenceEncoder.Config):
        """The options of the MLP that scores an item."""

        hidden_units: list[PositiveInt] = Field([64, 32], min_length=1)
        """The width of each layer."""

    def __init__(self, config: Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        self.query = query_projection(query_width, item_width)
        self.attention = ActivationUnit(item_width, config)

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        return history.sum(history.softmax(self.attention(self.query(query), history)))


class ActivationUnit(nn.Module):
    """Scores each item k against its row's query q, by an MLP over [q, k, q - k, q * k]."""

    def __init__(self, width: int, config: MLPConfig) -> None:
        super().__init__()
        mlp = MLP(4 * width, config)
        first, *rest = (step for layer in mlp for step in layer.children())
        assert isinstance(first, nn.Linear)
        self.first = first
        self.rest = nn.Sequential(*rest, nn.Linear(mlp.width, 1, bias=False))  # A softmax ignores a bias.
        # Vectors start small. A random bias would drown them, and leave each unit always on or always off.
        for module in mlp.modules():
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        """[rows, width] and items of that width, to [items]."""
        # The first layer is linear, so the query's share is found once per row, and nothing is concatenated.
        of_query, of_item, of_difference, of_product = self.first.weight.chunk(4, dim=1)
        hidden = history.spread(functional.linear(query, of_query + of_difference, self.first.bias))
        items, products = history.values, history.spread(query) * history.values
        for values, weight in ((items, of_item - of_difference), (products, of_product)):
            # Adding in place spares a copy of the largest tensor, but autocast does not cast for it.
            hidden.addmm_(values.to(hidden.dtype), weight.T.to(hidden.dtype))
        scores: Tensor = self.rest(hidden)
        return scores.squeeze(1)
