"""The multi-layer perceptron that models share."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator
from torch import nn

from rec.config.base import Config
from rec.nn.linear import Linear
from rec.nn.norms import BatchNorm, Dice

Activation = Literal[
    "relu", "prelu", "dice", "leaky_relu", "elu", "gelu", "silu", "mish", "tanh", "sigmoid", "none"
]
Share = Annotated[float, Field(ge=0, lt=1)]

_ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "relu": lambda width: nn.ReLU(inplace=True),
    "prelu": nn.PReLU,
    "dice": Dice,
    "leaky_relu": lambda width: nn.LeakyReLU(),
    "elu": lambda width: nn.ELU(),
    "gelu": lambda width: nn.GELU(),
    "silu": lambda width: nn.SiLU(),
    "mish": lambda width: nn.Mish(),
    "tanh": lambda width: nn.Tanh(),
    "sigmoid": lambda width: nn.Sigmoid(),
    "none": lambda width: nn.Identity(),
}
_NORMS: dict[str, Callable[[int], nn.Module]] = {"batch": BatchNorm, "layer": nn.LayerNorm}


class MLPConfig(Config):
    """A stack of fully connected layers."""

    hidden_units: list[PositiveInt] = [256, 128, 64]
    """The width of each layer."""
    activation: Activation = "relu"
    """What follows each layer and its norm."""
    norm: Literal["batch", "layer"] | None = None
    """How each layer's output is normalized."""
    dropout: Share | list[Share] = 0.0
    """The share of units dropped in training: one for all layers, or one for each."""
    bias: bool = True
    """Whether layers have a bias. One before batch norm never has, as the norm would remove it."""

    @model_validator(mode="after")
    def _check_against_layers(self) -> Self:
        if isinstance(self.dropout, list) and len(self.dropout) != len(self.hidden_units):
            raise ValueError(f"dropout has {len(self.dropout)} values for {len(self.hidden_units)} layers")
        for option in ("activation", "norm", "dropout", "bias"):
            if not self.hidden_units and getattr(self, option) not in (
                type(self).model_fields[option].default,
                [],
            ):
                raise ValueError(f"{option} has no effect without hidden_units")
        return self


class MLP(nn.Sequential):
    """[rows, width] to [rows, self.width]. With no layers, it changes nothing."""

    def __init__(self, width: int, config: MLPConfig) -> None:
        super().__init__()
        dropouts = (
            config.dropout
            if isinstance(config.dropout, list)
            else [config.dropout] * len(config.hidden_units)
        )
        for units, dropout in zip(config.hidden_units, dropouts, strict=True):
            linear = Linear(width, units, bias=config.bias and config.norm != "batch")
            norm = _NORMS[config.norm](units) if config.norm else nn.Identity()
            self.append(
                nn.Sequential(linear, norm, _ACTIVATIONS[config.activation](units), nn.Dropout(dropout))
            )
            width = units
        self.width = width
