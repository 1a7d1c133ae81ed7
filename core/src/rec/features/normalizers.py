"""Rescaling of numbers, written `method=zscore,mean=0,standard_deviation=1`."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from rec.columns.values import Numbers
from rec.errors import suggest
from rec.features.bucketizers import not_fitted
from rec.features.formula.parse import parse_formula

Normalizer = Callable[[Numbers], Numbers]

DEFAULT_METHOD = "asinh"
"""Nearly linear among the usual values and logarithmic beyond, so that neither a long tail nor a later time
gives a model a huge number."""


def _log10(x: Numbers, *, threshold: float, default: float) -> Numbers:
    if threshold < 0:
        raise ValueError("threshold may not be negative")
    logarithms: Numbers = np.log10(x, out=np.full(len(x), default), where=x > threshold)
    return logarithms


def _zscore(x: Numbers, *, mean: float, standard_deviation: float) -> Numbers:
    if standard_deviation <= 0:
        raise ValueError("standard_deviation must be positive")
    return (x - mean) / standard_deviation


def _minmax(x: Numbers, *, min: float, max: float) -> Numbers:
    if max <= min:
        raise ValueError("max must be greater than min")
    return (x - min) / (max - min)


_METHODS: dict[str, Callable[..., Numbers]] = {"log10": _log10, "zscore": _zscore, "minmax": _minmax}
_FITTED_METHODS = ("zscore", "minmax")
# A formula may hold commas and `=`, so it is all that lies beside the method.
_EXPRESSION = re.compile(
    r"\s*method\s*=\s*expression\s*,\s*expr\s*=(.*)|\s*expr\s*=(.*),\s*method\s*=\s*expression\s*", re.DOTALL
)


@dataclass(frozen=True)
class UnfittedNormalizer:
    """Stands in for a method whose constants are yet to be measured."""

    method: str

    def __call__(self, x: Numbers) -> Numbers:
        raise not_fitted("normalizer")


@dataclass(frozen=True)
class Scaling:
    """A fitted `zscore` or `minmax`, or the default scaling of large numbers."""

    method: str
    origin: float
    """The mean, or the minimum, or the median."""
    unit: float
    """The standard deviation, or the range, or the median distance from `origin`."""

    def __call__(self, x: Numbers) -> Numbers:
        scaled = (x - self.origin) / self.unit
        return np.arcsinh(scaled) if self.method == DEFAULT_METHOD else scaled

    @property
    def option(self) -> str:
        """An equal `normalizer` option. It states a minmax's range, as min + range would be rounded."""
        origin, unit = float(self.origin), float(self.unit)
        if self.method == DEFAULT_METHOD:
            return (
                f"method=expression,expr=asinh((x {'+' if origin < 0 else '-'} {abs(origin)!r}) / {unit!r})"
            )
        return f"method=zscore,mean={origin!r},standard_deviation={unit!r}"


class _Expression:
    def __init__(self, text: str) -> None:
        self._text = text
        self._formula = parse_formula(text, ["x"])

    def __call__(self, x: Numbers) -> Numbers:
        return self._formula.of_arrays({"x": x})

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickle only its text, which a worker process parses again."""
        return _Expression, (self._text,)


def parse_normalizer(text: str) -> Normalizer:
    """A function over float64 arrays. Raises ValueError."""
    if expression := _EXPRESSION.fullmatch(text):
        return _Expression(expression[1] or expression[2] or "")
    pairs = [pair.partition("=") for pair in text.split(",")]
    options = {key.strip(): value.strip() for key, _, value in pairs}
    if (name := options.pop("method", "")) == "expression":
        raise ValueError("write it as method=expression,expr=FORMULA")
    if name not in _METHODS:
        raise ValueError(f"{name!r} is not a normalizer's method. {suggest(name, [*_METHODS, 'expression'])}")
    if name in _FITTED_METHODS and len(pairs) == 1:
        return UnfittedNormalizer(name)
    _, *keys = inspect.signature(_METHODS[name]).parameters
    if set(options) != set(keys) or len(pairs) != len(keys) + 1:
        raise ValueError(f"write it as method={name},{','.join(f'{key}=NUMBER' for key in keys)}")
    constants = {key: float(value) for key, value in options.items()}
    if not all(map(math.isfinite, constants.values())):
        raise ValueError("its constants must be finite")
    normalizer = partial(_METHODS[name], **constants)
    normalizer(np.empty(0))  # Each method checks its own constants.
    return normalizer
