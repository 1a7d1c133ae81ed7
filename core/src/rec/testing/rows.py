"""Comparing rows by their values, whatever their Arrow types."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from rec.testing.subject import require


def listed(batches: Iterable[pa.RecordBatch | pa.Table], columns: Sequence[str]) -> list[str]:
    """Each row as text, in which NaN equals NaN and 1.0 equals 1."""
    return [repr(_plain(row)) for rows in batches for row in rows.select(columns).to_pylist()]


def require_rows(found: Sequence[str], expected: Sequence[str], trial: str, remedy: str) -> None:
    require(len(found) == len(expected), f"{trial} gave {len(found)} rows, not {len(expected)}", remedy)
    for index, (row, wanted) in enumerate(zip(found, expected, strict=True)):
        require(row == wanted, f"{trial} gave {row} as row {index}, not {wanted}", remedy)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
