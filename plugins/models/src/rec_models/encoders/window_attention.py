"""The attention of the Tree-based Deep Model (Zhu et al., 2018)."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from rec import SequenceEncoder
from rec.nn import MLP, Jagged, MLPConfig
from rec_models.encoders.query import query_projection


class WindowAttention(SequenceEncoder):
    """Averages the weighted items in each window of the history, and concatenates the results and the query.

    An MLP weighs each item against the query. There is no softmax, so a window with no matching item can
    contribute nothing.
    """

    class Config(MLPConfig, SequenceEncoder.Config):
        """The windows, and the options of the MLP that weighs an item in any of them."""

        hidden_units: list[PositiveInt] = Field([36], min_length=1)
        """The width of each layer."""
        windows: list[PositiveInt] = Field([1, 1, 2, 6, 10, 30], min_length=1)
        """The number of items in each window, from the start of the history. Items beyond the last window are
        not used."""

    sizes: Tensor

    @classmethod
    def width(cls, config: Config, query_width: int, item_width: int) -> int:
        return (len(config.windows) + 1) * item_width

    def __init__(self, config: Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        # A narrower query is padded with zeros, so that it still meets the numbers that an item begins with.
        self.query = query_projection(max(query_width, item_width), item_width)
        self.limit, self.padding = sum(config.windows), max(item_width - query_width, 0)
        self.output_width = self.width(config, query_width, item_width)
        self.register_buffer("sizes", torch.tensor(config.windows), persistent=False)
        self.mlp = MLP(3 * item_width, config)
        self.linear = nn.Linear(self.mlp.width, 1)
        self.activation = nn.PReLU()
        nn.init.ones_(self.linear.bias)  # Each window starts as the plain mean of its items.

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        query, history = functional.pad(self.query(query), (0, self.padding)), history.head(self.limit)
        return self.pool(query, history, self.weights(query, history))

    def pool(self, query: Tensor, history: Jagged, weights: Tensor) -> Tensor:
        """The output, from a query of an item's width, the items within the windows, and their weights."""
        starts = self.sizes.cumsum(0) - self.sizes
        lengths = (history.lengths.unsqueeze(1) - starts).clamp(min=0).minimum(self.sizes)  # [rows, windows]
        means = Jagged(history.values, lengths.flatten()).mean(weights)
        return torch.cat([means.view(*lengths.shape, history.values.shape[1]).flatten(1), query], dim=1)

    def weights(self, query: Tensor, history: Jagged) -> Tensor:
        """[rows, width] and items of that width, to [items]."""
        items, queries = history.values, history.spread(query)
        hidden = self.mlp(torch.cat([items, items * queries, queries], dim=1))
        weights: Tensor = self.activation(self.linear(hidden))
        return weights.squeeze(1)
