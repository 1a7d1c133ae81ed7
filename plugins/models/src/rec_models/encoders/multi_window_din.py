"""DIN's attention within consecutive windows of a history."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from rec.nn import Jagged
from rec_models.encoders.din import DINEncoder


class MultiWindowDIN(DINEncoder):
    """Applies `din` to each window of the history, and concatenates the results.

    This keeps recent and older interests apart.
    """

    class Config(DINEncoder.Config):
        """The windows, and the options of the MLP that scores an item in any of them."""

        windows: list[PositiveInt] = Field([5, 15, 30], min_length=1)
        """The number of items in each window, from the start of the history. Items beyond the last window are
        not used."""

    sizes: Tensor

    @classmethod
    def width(cls, config: Config, query_width: int, item_width: int) -> int:
        return len(config.windows) * item_width

    def __init__(self, config: Config, query_width: int, item_width: int) -> None:
        super().__init__(config, query_width, item_width)
        self.limit = sum(config.windows)
        self.register_buffer("sizes", torch.tensor(config.windows), persistent=False)

    def forward(self, query: Tensor, history: Jagged) -> Tensor:
        history = history.head(self.limit)
        scores = self.attention(self.query(query), history)
        starts = self.sizes.cumsum(0) - self.sizes
        lengths = (history.lengths.unsqueeze(1) - starts).clamp(min=0).minimum(self.sizes)  # [rows, windows]
        windows = Jagged(history.values, lengths.flatten())
        return windows.sum(windows.softmax(scores)).view(*lengths.shape, history.values.shape[1]).flatten(1)
