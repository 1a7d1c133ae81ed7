"""Dot-product attention of a query over a history."""

from torch import Tensor

from rec import SequenceEncoder
from rec.nn import Jagged
from rec_models.encoders.query import query_projection


class SimpleAttention(SequenceEncoder):
    """Averages the history's items, weighted by a softmax over their dot products with the query."""

    def __init__(self, config: SequenceEncoder.Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        self.query = query_projection(query_width, item_width)

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        scores = (history.spread(self.query(query)) * history.values).sum(dim=1)
        return history.sum(history.softmax(scores))
