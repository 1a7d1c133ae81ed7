"""The multi-layer perceptron that models share."""

from collections.abc import Callable
from inspect import signature
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, FiniteFloat, PositiveInt, model_validator
from torch import nn

from rec.config.base import Config
from rec.errors import RecError, suggest
from rec.nn.linear import Linear
from rec.nn.norms import BatchNorm, Dice

Activation = Literal[
    "relu",
    "relu6",
    "prelu",
    "dice",
    "leaky_relu",
    "elu",
    "celu",
    "selu",
    "gelu",
    "silu",
    "mish",
    "hardswish",
    "softplus",
    "softsign",
    "tanh",
    "hardtanh",
    "sigmoid",
    "hardsigmoid",
    "none",
]
Share = Annotated[float, Field(ge=0, lt=1)]

# Each takes the layer's width, and then its `activation_options` with their defaults.
_ACTIVATIONS: dict[str, Any] = {
    "relu": lambda width: nn.ReLU(inplace=True),
    "relu6": lambda width: nn.ReLU6(),
    "prelu": lambda width, num_parameters=None, init=0.25: nn.PReLU(num_parameters or width, init),
    "dice": lambda width, eps=1e-8: Dice(width, eps),
    "leaky_relu": lambda width, negative_slope=0.01: nn.LeakyReLU(negative_slope),
    "elu": lambda width, alpha=1.0: nn.ELU(alpha),
    "celu": lambda width, alpha=1.0: nn.CELU(alpha),
    "selu": lambda width: nn.SELU(),
    "gelu": lambda width, approximate="none": nn.GELU(approximate),
    "silu": lambda width: nn.SiLU(),
    "mish": lambda width: nn.Mish(),
    "hardswish": lambda width: nn.Hardswish(),
    "softplus": lambda width, beta=1.0, threshold=20.0: nn.Softplus(beta, threshold),
    "softsign": lambda width: nn.Softsign(),
    "tanh": lambda width: nn.Tanh(),
    "hardtanh": lambda width, min_val=-1.0, max_val=1.0: nn.Hardtanh(min_val, max_val),
    "sigmoid": lambda width: nn.Sigmoid(),
    "hardsigmoid": lambda width: nn.Hardsigmoid(),
    "none": lambda width: nn.Identity(),
}
_NORMS: dict[str, Callable[[int], nn.Module]] = {"batch": BatchNorm, "layer": nn.LayerNorm}


class MLPConfig(Config):
    """A stack of fully connected layers."""

    hidden_units: list[PositiveInt] = [256, 128, 64]
    """The width of each layer."""
    activation: Activation = "relu"
    """The activation function, which follows each layer and its normalization."""
    activation_options: dict[str, int | FiniteFloat | str] = {}
    """Arguments for the activation's PyTorch class, such as `{negative_slope: 0.2}` for `leaky_relu`. `prelu`
    learns a slope for each unit, or one for the whole layer with `{num_parameters: 1}`. `dice` takes
    `eps`."""
    norm: Literal["batch", "layer"] | None = None
    """How each layer's output is normalized."""
    dropout: Share | list[Share] = 0.0
    """The dropout rate in training: one number for all layers, or one for each."""
    bias: bool = True
    """Whether layers have a bias. A layer followed by batch normalization never has one, since it would have
    no effect."""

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

    @model_validator(mode="after")
    def _check_activation_options(self) -> Self:
        if not self.activation_options:
            return self
        build, where = _ACTIVATIONS[self.activation], "activation_options"
        _, *known = signature(build).parameters
        for name in self.activation_options.keys() - known:
            remedy = suggest(name, known) or "It has none."
            raise RecError(f"{self.activation} has no option {name!r}", where=where, remedy=remedy)
        try:
            for units in self.hidden_units:
                build(units, **self.activation_options)(torch.zeros(2, units))
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            what = f"{self.activation} cannot take these values: {str(error).splitlines()[0]}"
            raise RecError(what, where=where) from None
        return self


class MLP(nn.Sequential):
    """A stack of fully connected layers, which maps [rows, width] to [rows, self.width].

    With no layers, it returns its input.
    """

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
            activation = _ACTIVATIONS[config.activation](units, **config.activation_options)
            self.append(nn.Sequential(linear, norm, activation, nn.Dropout(dropout)))
            width = units
        self.width = width
