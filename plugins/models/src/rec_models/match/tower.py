"""An MLP that ends in a vector to compare."""

from pydantic import PositiveInt
from torch import nn

from rec.nn import MLP, MLPConfig


class TowerConfig(MLPConfig):
    """One MLP of a retrieval model."""

    hidden_units: list[PositiveInt] = [256]
    """The width of each layer."""


def tower(width: int, config: MLPConfig, output_dim: int) -> nn.Sequential:
    """The last layer is linear, since after a ReLU no two vectors could point apart."""
    mlp = MLP(width, config)
    # A bias would at first outweigh the tables' small vectors, and make all cosines alike.
    return nn.Sequential(mlp, nn.Linear(mlp.width, output_dim, bias=False))
