"""Blocks that models share."""

from rec.nn.jagged import Jagged
from rec.nn.linear import Linear, affine, is_plain_cpu, pad_rows
from rec.nn.mlp import MLP, MLPConfig

__all__ = ["MLP", "Jagged", "Linear", "MLPConfig", "affine", "is_plain_cpu", "pad_rows"]
