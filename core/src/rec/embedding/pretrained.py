"""Initial vectors from a file, read a block of rows at a time."""

from collections.abc import Callable

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from rec.errors import RecError


def open_vectors(path: str, rows: int, dim: int, spare_rows: int = 0) -> Callable[[int, int], torch.Tensor]:
    """A function from a range of rows to their float32 vectors. Spare rows that the file lacks are zero."""
    try:
        shape, read = _open_npy(path) if path.endswith(".npy") else _open_safetensors(path)
    except (OSError, ValueError, SafetensorError) as error:
        remedy = "Give a local .npy file, or a .safetensors file with one tensor."
        raise RecError(f"cannot read vectors: {error}", where=path, remedy=remedy) from error
    if shape not in ([rows, dim], [rows - spare_rows, dim]):
        raise RecError(
            f"the vectors have shape {shape}, and the table {[rows - spare_rows, dim]}",
            where=path,
            remedy="Give one for every row. A vocabulary's first two are the default and the unknown value.",
        )

    def read_finite(start: int, stop: int) -> torch.Tensor:
        vectors, end = torch.zeros(stop - start, dim), min(stop, shape[0])
        if start < end:
            vectors[: end - start] = read(start, end)
        if len(wrong := (~vectors.isfinite().all(dim=1)).nonzero()):
            raise RecError(
                f"row {start + int(wrong[0])} is NaN or infinite", where=path, remedy="Correct it."
            )
        return vectors

    return read_finite


def _open_npy(path: str) -> tuple[list[int], Callable[[int, int], torch.Tensor]]:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    return list(array.shape), lambda start, stop: torch.from_numpy(np.array(array[start:stop], np.float32))


def _open_safetensors(path: str) -> tuple[list[int], Callable[[int, int], torch.Tensor]]:
    file = safe_open(path, "pt")
    if len(names := file.keys()) != 1:
        raise ValueError(f"it holds {len(names)} tensors")
    tensor = file.get_slice(names[0])
    return list(tensor.get_shape()), lambda start, stop: tensor[start:stop]
