"""An MLP that ends in a vector to compare."""

from pydantic import PositiveInt
from torch import nn

from rec.nn import MLP, MLPConfig


class TowerConfig(MLPConfig):
    """One MLP of a retrieval model."""

    hidden_units: list[PositiveInt] = [256]
    """The width of each layer."""


def tower(width: int, config: MLPConfig, output_dim: int | None, *, bias: bool = False) -> nn.Sequential:
    """An MLP, and then a linear layer if there is an `output_dim`."""
    mlp = MLP(width, config)
    return nn.Sequential(mlp, nn.Linear(mlp.width, output_dim, bias) if output_dim else nn.Identity())
