"""Rescaling of numbers, written `method=zscore,mean=0,standard_deviation=1`."""

import inspect
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from rec.errors import suggest
from rec.features.values import Numbers

Normalizer = Callable[[Numbers], Numbers]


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


def parse_normalizer(text: str) -> Normalizer:
    """A function over float64 arrays. Raises ValueError."""
    pairs = [pair.partition("=") for pair in text.split(",")]
    options = {key.strip(): value.strip() for key, _, value in pairs}
    if (name := options.pop("method", "")) not in _METHODS:
        raise ValueError(f"{name!r} is not a normalizer's method. {suggest(name, _METHODS)}")
    _, *keys = inspect.signature(_METHODS[name]).parameters
    if set(options) != set(keys) or len(pairs) != len(keys) + 1:
        raise ValueError(f"write it as method={name},{','.join(f'{key}=NUMBER' for key in keys)}")
    constants = {key: float(value) for key, value in options.items()}
    if not all(map(math.isfinite, constants.values())):
        raise ValueError("its constants must be finite")
    normalizer = partial(_METHODS[name], **constants)
    normalizer(np.empty(0))  # Each method checks its own constants.
    return normalizer
