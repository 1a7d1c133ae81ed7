"""The attention of the Deep Interest Network (Zhou et al., 2018)."""

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from rec import SequenceEncoder
from rec.nn import MLP, Jagged, MLPConfig, is_plain_cpu
from rec_models.encoders.query import query_projection

_FEWEST_ITEMS_FOR_KERNELS = 4096
"""Smaller batches would not repay the time that the kernels take to compile."""


class DINEncoder(SequenceEncoder):
    """Averages the history's items with attention weights, as in the Deep Interest Network (DIN).

    An MLP scores how well each item matches the query, and a softmax turns the scores into weights.
    """

    class Config(MLPConfig, SequenceEncoder.Config):
        """The options of the MLP that scores an item."""

        hidden_units: list[PositiveInt] = Field([64, 32], min_length=1)
        """The width of each layer."""

    def __init__(self, config: Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        self.query = query_projection(query_width, item_width)
        self.attention = ActivationUnit(item_width, config)

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        query = self.query(query)
        if self.attention.suits_kernels(query, history):
            return self.attention.attend_by_kernels(query, history)
        return history.sum(history.softmax(self.attention(query, history)))


class ActivationUnit(nn.Module):
    """Scores each item k against its row's query q, by an MLP over [q, k, q - k, q * k]."""

    def __init__(self, width: int, config: MLPConfig) -> None:
        super().__init__()
        mlp = MLP(4 * width, config)
        first, *rest = (step for layer in mlp for step in layer.children())
        assert isinstance(first, nn.Linear)
        self.first = first
        self.rest = nn.Sequential(*rest, nn.Linear(mlp.width, 1, bias=False))  # A softmax ignores a bias.
        has_plain_layers = config.activation == "relu" and config.bias and not config.norm
        has_dropout = any(isinstance(each, nn.Dropout) and each.p for each in rest)
        self._has_kernels = len(mlp) == 2 and has_plain_layers and not has_dropout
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

    def suits_kernels(self, query: Tensor, history: Jagged) -> bool:
        items = history.values
        return (
            self.training
            and self._has_kernels
            and is_plain_cpu(query, items, self.first.weight)
            and len(items) >= _FEWEST_ITEMS_FOR_KERNELS
            # The kernels check no bounds, so torch is left to refuse shapes that do not fit.
            and query.shape == (len(history.lengths), items.shape[1])
            and len(items) == int(history.lengths.clamp(min=0).sum()) == int(history.lengths.sum())
        )

    def attend_by_kernels(self, query: Tensor, history: Jagged) -> Tensor:
        """[rows, width]: the items, weighted by the softmax of their scores."""
        from rec_models.encoders.din_kernels import Attend  # Loading the kernels takes a while.

        of_query, of_item, of_difference, of_product = self.first.weight.chunk(4, dim=1)
        shares = functional.linear(query, of_query + of_difference, self.first.bias)
        second, last = (each for each in self.rest if isinstance(each, nn.Linear))
        layers = of_item - of_difference, of_product, second.weight, second.bias.unsqueeze(0), last.weight
        attended: Tensor = Attend.apply(history.lengths, history.values, query, shares, *layers)  # type: ignore[no-untyped-call]
        return attended
