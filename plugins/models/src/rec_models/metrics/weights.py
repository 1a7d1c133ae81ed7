"""Sample weights, as a metric is given them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Weights: TypeAlias = NDArray[np.floating[Any]] | None
"""Each row's sample weight, which is above 0, or None where every row counts once."""


def weights_or_ones(weights: Weights, rows: int) -> NDArray[np.float64]:
    return np.ones(rows) if weights is None else weights.astype(np.float64)


def weights_of(weights: Weights, rows: NDArray[Any]) -> Weights:
    return None if weights is None else weights[rows]


def joined_weights(parts: Sequence[Weights]) -> Weights:
    """In one evaluation, either every batch has weights or none does."""
    present = [part for part in parts if part is not None]
    return np.concatenate(present) if present else None
