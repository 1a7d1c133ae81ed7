"""The operators, functions and constants of formulas."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from rec.columns.values import Numbers
from rec.features.formula.vectors import correlation, dot, fold, mean, norm, variance

_EARTH_RADIUS_KM = 6371.0


class Function(NamedTuple):
    """Something to apply to float64 arrays of one length."""

    apply: Callable[..., Any]
    arity: int | None = 1
    """None is one or more."""
    reduces: bool = False
    """Whether it gives one number for each cell, and so is first given the cells' lengths."""


def _bitwise(operation: np.ufunc, x: Numbers, y: Numbers) -> Numbers:
    fits = (np.abs(x) < 2.0**63) & (np.abs(y) < 2.0**63)
    return np.where(fits, operation(x.astype(np.int64), y.astype(np.int64)), np.nan)


def _round(x: Numbers) -> Numbers:
    """Ties go away from zero. Adding a half first would carry 0.49999999999999994 up to 1."""
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _round_to_digits(x: Numbers, digits: Numbers) -> Numbers:
    scale = 10.0 ** np.abs(np.trunc(digits))  # Negative powers of ten are not exact.
    return np.where(digits < 0, _round(x / scale) * scale, _round(x * scale) / scale)


def _great_circle_km(*degrees: Numbers) -> Numbers:
    lng1, lat1, lng2, lat2 = map(np.radians, degrees)
    haversine = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lng2 - lng1) / 2) ** 2
    distances: Numbers = 2 * _EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.clip(haversine, 0, 1)))
    return distances


def _reduction(apply: Callable[..., Any], arity: int = 1) -> Function:
    return Function(apply, arity, reduces=True)


CONSTANTS = {"_pi": math.pi, "_e": math.e}

_LOOSEST_FIRST: list[dict[str, Callable[..., Any]]] = [
    {"||": np.logical_or},
    {"&&": np.logical_and},
    {"|": partial(_bitwise, np.bitwise_or)},
    {"&": partial(_bitwise, np.bitwise_and)},
    {
        "==": np.equal,
        "!=": np.not_equal,
        "<": np.less,
        "<=": np.less_equal,
        ">": np.greater,
        ">=": np.greater_equal,
    },
    {"+": np.add, "-": np.subtract},
    {"*": np.multiply, "/": np.divide},
]
OPERATORS = {
    symbol: (precedence, Function(apply, 2))
    for precedence, level in enumerate(_LOOSEST_FIRST)
    for symbol, apply in level.items()
}
"""Those that group from the left."""
CHOOSE = Function(np.where, 3)
NEGATE = Function(np.negative)
POWER = Function(np.power, 2)

FUNCTIONS = {
    "sin": Function(np.sin),
    "cos": Function(np.cos),
    "tan": Function(np.tan),
    "asin": Function(np.arcsin),
    "acos": Function(np.arccos),
    "atan": Function(np.arctan),
    "sinh": Function(np.sinh),
    "cosh": Function(np.cosh),
    "tanh": Function(np.tanh),
    "asinh": Function(np.arcsinh),
    "acosh": Function(np.arccosh),
    "atanh": Function(np.arctanh),
    "log2": Function(np.log2),
    "log10": Function(np.log10),
    "log": Function(np.log),
    "ln": Function(np.log),
    "exp": Function(np.exp),
    "sqrt": Function(np.sqrt),
    "sign": Function(np.sign),
    "abs": Function(np.abs),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x))),
    "isnan": Function(np.isnan),
    "floor": Function(np.floor),
    "ceil": Function(np.ceil),
    "trunc": Function(np.trunc),
    "rint": Function(np.rint),
    "round": Function(_round),
    "roundp": Function(_round_to_digits, 2),
    "mod": Function(np.fmod, 2),
    "sphere_dist": Function(_great_circle_km, 4),
    "haversine": Function(_great_circle_km, 4),
    "min": Function(lambda *terms: reduce(np.minimum, terms), None),
    "max": Function(lambda *terms: reduce(np.maximum, terms), None),
    "sum": Function(lambda *terms: sum(terms), None),
    "avg": Function(lambda *terms: sum(terms) / len(terms), None),
    "len": _reduction(lambda lengths, _: lengths),
    "l2_norm": _reduction(norm),
    "squared_norm": _reduction(lambda lengths, x: dot(lengths, x, x)),
    "reduce_min": _reduction(partial(fold, np.minimum)),
    "reduce_max": _reduction(partial(fold, np.maximum)),
    "reduce_sum": _reduction(partial(fold, np.add)),
    "reduce_mean": _reduction(mean),
    "reduce_prod": _reduction(partial(fold, np.multiply)),
    "variance": _reduction(variance),
    "std_dev": _reduction(lambda lengths, x: np.sqrt(variance(lengths, x))),
    # Despite their names these two divide by n - 1, as pyfg's do.
    "pop_variance": _reduction(partial(variance, correction=1)),
    "pop_std_dev": _reduction(lambda lengths, x: np.sqrt(variance(lengths, x, correction=1))),
    "dot": _reduction(dot, 2),
    "euclid_dist": _reduction(lambda lengths, x, y: norm(lengths, x - y), 2),
    "corr": _reduction(correlation, 2),
}
