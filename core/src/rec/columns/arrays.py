"""From numpy's arrays to Arrow's."""

import numpy as np
import pyarrow as pa


def to_arrow(numbers: np.ndarray) -> pa.Array:
    """Convert an array to an Arrow column that has a number or a list in each row."""
    if numbers.ndim == 1:
        return _flat_to_arrow(numbers)
    offsets = np.arange(0, numbers.size + 1, numbers.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(_flat_to_arrow(offsets), _flat_to_arrow(numbers.ravel()))


def _flat_to_arrow(numbers: np.ndarray) -> pa.Array:
    if numbers.dtype.kind not in "fiu":
        return pa.array(numbers)
    # `pa.array` would import pandas, which takes longer than scoring a small file.
    data = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, data])
