"""The multi-layer perceptron that models share."""

from pydantic import Field, PositiveInt
from torch import nn

from rec.plugins.config import Config


class MLPConfig(Config):
    """A stack of fully connected layers."""

    hidden_units: list[PositiveInt] = [256, 128, 64]
    """The width of each layer."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The share of each layer's units that is dropped in training."""


class MLP(nn.Sequential):
    """[..., width] to [..., self.width]."""

    def __init__(self, width: int, config: MLPConfig) -> None:
        super().__init__()
        for units in config.hidden_units:
            self.append(
                nn.Sequential(nn.Linear(width, units), nn.ReLU(inplace=True), nn.Dropout(config.dropout))
            )
            width = units
        self.width = width
