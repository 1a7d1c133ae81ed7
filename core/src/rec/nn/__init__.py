"""Blocks that models share."""

from rec.nn.jagged import Jagged
from rec.nn.linear import Linear
from rec.nn.mlp import MLP, MLPConfig

__all__ = ["MLP", "Jagged", "Linear", "MLPConfig"]
