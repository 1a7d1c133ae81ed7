"""`init_fn` and `wide_init_fn`. Their text is Python source, which is recognised and never run."""

import ast
import math
import re
from contextlib import suppress
from typing import Any

from rec_tzrec.convert.block import Block, Options
from rec_tzrec.convert.notes import Kind

_CALL = re.compile(r"(?:torch\.)?(?:nn\.)?init\.(\w+?)_?(?:,(.*))?")
_KAIMING: Options = {"a": 0.0, "mode": "fan_in", "nonlinearity": "leaky_relu"}
# The functions of torch.nn.init, each with the defaults of its arguments.
_DEFAULTS: dict[str, Options] = {
    "uniform": {"a": 0.0, "b": 1.0},
    "normal": {"mean": 0.0, "std": 1.0},
    "trunc_normal": {"mean": 0.0, "std": 1.0, "a": -2.0, "b": 2.0},
    "constant": {"val": None},
    "zeros": {},
    "ones": {},
    "xavier_uniform": {"gain": 1.0},
    "xavier_normal": {"gain": 1.0},
    "kaiming_uniform": _KAIMING,
    "kaiming_normal": _KAIMING,
}
_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def init_of(block: Block, key: str) -> Options | None:
    """A feature's `init`, from text such as `nn.init.uniform_,a=-0.01,b=0.01`."""
    if not (text := "".join(block.get(key, "").split())):
        return None
    with suppress(KeyError, TypeError, ValueError, SyntaxError, OverflowError, RecursionError, MemoryError):
        if call := _CALL.fullmatch(text):
            pairs = (pair.split("=") for pair in (call[2] or "").split(",") if pair)
            given = {name: ast.literal_eval(value) for name, value in pairs}
            if given.keys() <= _DEFAULTS[call[1]].keys():
                return _distribution(call[1], _DEFAULTS[call[1]] | given)
    reason = "it is no function of nn.init that rec knows, with plain arguments, so rec's own start is used"
    block.note(Kind.LEARNING, key, reason)
    return None


def _distribution(function: str, arguments: dict[str, Any]) -> Options:
    family, _, shape = function.partition("_")
    if family == "xavier":
        return _scaled(shape, float(arguments["gain"]) * math.sqrt(2), "both")
    if family == "kaiming":
        gains = _GAINS | {"leaky_relu": math.sqrt(2 / (1 + float(arguments["a"]) ** 2))}
        scale_by = {"fan_in": "dim", "fan_out": "rows"}[arguments["mode"]]
        return _scaled(shape, gains[arguments["nonlinearity"]], scale_by)
    names = {"a": "low", "b": "high", "val": "value"}
    numbers = {names.get(name, name): float(value) for name, value in arguments.items()}
    if numbers.get("std") == 0 or ("low" in numbers and numbers["low"] == numbers["high"]):
        return {"type": "constant", "value": numbers.get("mean", numbers.get("low"))}
    if function in ("zeros", "ones"):
        return {"type": "constant", "value": float(function == "ones")}
    return {"type": function.removeprefix("trunc_"), **numbers}


def _scaled(shape: str, std: float, scale_by: str) -> Options:
    if shape == "normal":
        return {"type": "normal", "std": std, "scale_by": scale_by}
    return {"type": "uniform", "low": -std * math.sqrt(3), "high": std * math.sqrt(3), "scale_by": scale_by}
