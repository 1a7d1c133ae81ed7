"""Numbers as one more field, for models in which only vectors of one width interact."""

from pydantic import PositiveInt
from torch import Tensor, nn

from rec.nn import MLP, MLPConfig


class DenseFieldConfig(MLPConfig):
    """An MLP. If it ends at another width than the fields', a linear layer takes it there."""

    hidden_units: list[PositiveInt] = [64]
    """The width of each layer."""


class DenseField(nn.Module):
    """[rows, width] to [rows, 1, dim]."""

    def __init__(self, width: int, dim: int, config: DenseFieldConfig) -> None:
        super().__init__()
        self.mlp = MLP(width, config)
        self.projection = nn.Identity() if self.mlp.width == dim else nn.Linear(self.mlp.width, dim)

    def forward(self, numbers: Tensor) -> Tensor:
        vector: Tensor = self.projection(self.mlp(numbers))
        return vector.unsqueeze(1)
