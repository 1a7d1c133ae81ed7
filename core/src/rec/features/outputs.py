"""What an engine gives for one feature. The fields are the suffixes of the parser's keys."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rec.features.normalizers import Scaling
from rec.features.ragged import Ragged
from rec.features.spec import FeatureSpec


@dataclass
class SparseData:
    """Ids for each row."""

    values: NDArray[np.int64]
    lengths: NDArray[np.int32]
    """Ids per row."""
    weights: NDArray[np.float32] | None = None


@dataclass
class DenseData:
    """A vector for each row."""

    values: NDArray[np.float32]
    """[rows, value_dim]. A missing vector is NaN, if the spec `marks_missing`."""


@dataclass
class SequenceSparseData:
    """Ids for each item of each row."""

    values: NDArray[np.int64]
    lengths: NDArray[np.int32]
    """Items per row."""
    key_lengths: NDArray[np.int32] | None = None
    """Ids per item. None where `value_dim` is 1."""


@dataclass
class SequenceDenseData:
    """A vector for each item of each row."""

    values: NDArray[np.float32]
    """[items, value_dim]."""
    lengths: NDArray[np.int32]
    """Items per row."""


FeatureData = SparseData | DenseData | SequenceSparseData | SequenceDenseData


def feature_data(
    spec: FeatureSpec, cells: Ragged[Any], items: NDArray[np.int32] | None, scaling: Scaling | None = None
) -> FeatureData:
    """Finished cells in the form that `spec` calls for. In a sequence, `items` counts them by row."""
    if spec.embedding is None:
        numbers = (scaling(cells.values) if scaling else cells.values).astype(np.float32, copy=False)
        filled = Ragged(numbers, cells.lengths).fill(np.full(spec.value_dim, np.nan, np.float32))
        vectors = filled.values.reshape(-1, spec.value_dim)
        return DenseData(vectors) if items is None else SequenceDenseData(vectors, items)
    if items is None:
        return SparseData(cells.values, cells.lengths, cast("NDArray[np.float32] | None", cells.paired))
    return SequenceSparseData(cells.values, items, None if spec.value_dim == 1 else cells.lengths)
