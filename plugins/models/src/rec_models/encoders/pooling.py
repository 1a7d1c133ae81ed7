"""A history as the sum, mean or maximum of its items."""

from typing import Literal

from torch import Tensor

from rec import SequenceEncoder
from rec.nn import Jagged


class Pooling(SequenceEncoder):
    """Takes the sum, mean or maximum of the history's vectors. It has no weights and takes no query."""

    class Config(SequenceEncoder.Config):
        """How to pool."""

        method: Literal["sum", "mean", "max"] = "mean"
        """How the items' vectors are combined, in each dimension."""

    takes_query = False

    def __init__(self, config: Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        self.method = config.method

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        match self.method:
            case "sum":
                return history.sum()
            case "mean":
                return history.mean()
            case "max":
                return history.max()
