"""The activations of the MLP block."""

import math

import pytest
import torch

from rec import RecError
from rec.config.base import validate
from rec.nn import MLP, MLPConfig
from rec.plugins.registry import Plugins


def options(activation, arguments):
    given = {"hidden_units": [2], "activation": activation, "activation_options": arguments}
    return validate(MLPConfig, given, Plugins())


@pytest.mark.parametrize(
    ("activation", "arguments", "expected"),
    [
        ("relu6", {}, [0, 6]),
        ("prelu", {"num_parameters": 1, "init": 0.5}, [-0.5, 7]),
        ("dice", {"eps": 3}, [-1 / (1 + math.exp(0.5)), 7 / (1 + math.exp(-3.5))]),
        ("leaky_relu", {"negative_slope": 0.2}, [-0.2, 7]),
        ("elu", {"alpha": 2}, [2 * math.expm1(-1), 7]),
        ("celu", {"alpha": 2}, [2 * math.expm1(-0.5), 7]),
        ("selu", {}, [1.758099 * math.expm1(-1), 1.050701 * 7]),
        ("gelu", {"approximate": "tanh"}, [-0.158808, 7]),
        ("hardswish", {}, [-1 / 3, 7]),
        ("softplus", {"beta": 0.5, "threshold": 3}, [2 * math.log1p(math.exp(-0.5)), 7]),
        ("softsign", {}, [-1 / 2, 7 / 8]),
        ("hardtanh", {"min_val": -0.5, "max_val": 2}, [-0.5, 2]),
        ("hardsigmoid", {}, [1 / 3, 1]),
    ],
)
def test_an_activation_follows_its_options(activation, arguments, expected):
    step = MLP(1, options(activation, arguments)).eval()[0][2]
    assert step(torch.tensor([[-1.0, 7.0]]))[0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("activation", "arguments", "message"),
    [
        ("relu", {"alpha": 1}, "relu has no option 'alpha'"),
        ("leaky_relu", {"slope": 1}, "negative_slope"),
        ("leaky_relu", {"negative_slope": "steep"}, "cannot take these values"),
        ("prelu", {"num_parameters": 3}, "cannot take these values"),
        ("gelu", {"approximate": "roughly"}, "cannot take these values"),
    ],
)
def test_options_that_it_cannot_take_are_refused(activation, arguments, message):
    with pytest.raises(RecError, match=message):
        options(activation, arguments)
