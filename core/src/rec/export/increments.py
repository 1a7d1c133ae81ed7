"""What an export changes in the one before it: finding those rows, and writing them into a file.

Rows are found by comparing the bytes of the two exports. So it does not matter which optimizer moved a row,
which rank held it, or whether the run was resumed in between.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor

from rec.errors import RecError
from rec.export.format import JOB, Increment, Manifest, checksum_of, damaged, read_manifest, rows_file
from rec.export.tensors import save_tensors

_ROW_NUMBERS = "row_numbers"
_BYTES_AT_A_TIME = 1 << 22


def write_increment(folder: Path, manifest: Manifest, earlier: Path) -> Increment | None:
    """Add to a new export the rows in which it differs from the `earlier` one, if that is sound."""
    try:
        base = read_manifest(earlier)
    except RecError:
        return None
    files = {}
    for name, checksum in manifest.checksums.items():
        if base.checksums.get(name) == checksum:
            continue
        is_comparable = name in base.checksums and name.endswith(".safetensors")
        rows = _changed_rows(earlier / name, folder / name) if is_comparable else None
        if rows is None:
            files[name] = checksum
            continue
        path = folder / rows_file(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        changed = {key: tensor[rows] for key, tensor in load_file(folder / name).items()}
        save_tensors(changed | {_ROW_NUMBERS: rows}, path)
        shutil.copymode(folder / JOB, path)
        files[rows_file(name)] = checksum_of(path)
    return Increment(base=base.export_id, files=files)


def read_rows(path: Path) -> tuple[Tensor, dict[str, Tensor]]:
    """The numbers of the rows that have changed in a file, in order, and those rows of each tensor."""
    tensors = load_file(path)
    return tensors.pop(_ROW_NUMBERS).long(), tensors


def write_rows(changes: Path, file: Path) -> None:
    """Write changed rows over those in a file, which then has the very bytes of the later export's."""
    try:
        rows, target = read_rows(changes)[0].numpy(), _bytes_by_row(file, writable=True)
        for key, values in _bytes_by_row(changes).items():
            if key != _ROW_NUMBERS:
                target[key][rows] = values
    except (KeyError, IndexError, ValueError) as error:
        raise damaged(file) from error


def _changed_rows(old: Path, new: Path) -> Tensor | None:
    """None if the files are not the same table, or differ in more than half of its rows."""
    if (header := _header(new)) != _header(old):
        return None
    shapes = [entry["shape"] for entry in _entries(header).values()]
    if len({tuple(shape[:1]) for shape in shapes}) != 1 or not all(shape and all(shape) for shape in shapes):
        return None
    before, is_changed = _bytes_by_row(old), np.zeros(shapes[0][0], np.bool_)
    for key, after in _bytes_by_row(new).items():
        size = max(1, _BYTES_AT_A_TIME // after.shape[1])
        for start in range(0, len(after), size):
            block = slice(start, start + size)
            is_changed[block] |= (before[key][block] != after[block]).any(axis=1)
    if 2 * np.count_nonzero(is_changed) > len(is_changed) or _ROW_NUMBERS in before:
        return None
    rows = torch.from_numpy(np.flatnonzero(is_changed))
    return rows.int() if len(is_changed) < 2**31 else rows


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(int.from_bytes(file.read(8), "little"))


def _entries(header: bytes) -> dict[str, dict[str, list[int]]]:
    return {key: entry for key, entry in json.loads(header).items() if key != "__metadata__"}


def _bytes_by_row(path: Path, *, writable: bool = False) -> dict[str, NDArray[np.uint8]]:
    """Each tensor of a safetensors file, mapped as [rows, bytes]. The library cannot write in place."""
    header = _header(path)
    data = np.memmap(path, np.uint8, "r+" if writable else "r", offset=8 + len(header))
    return {
        key: data[slice(*entry["data_offsets"])].reshape(entry["shape"][0], -1)
        for key, entry in _entries(header).items()
    }
