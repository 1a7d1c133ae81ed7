"""Which group each row is in, by the raw value of a column."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec.errors import RecError

_NULL = "null"


@dataclass(frozen=True)
class Groups:
    """The group of each row, for a metric that is measured within groups such as users.

    Values are compared as ids are, so 42 and "42" are one group. Nothing is hashed, so no two groups collide.
    """

    NONE: ClassVar[int] = -1
    """The code of a row whose value is null, NaN or empty."""
    MAX_SLICES: ClassVar[int] = 100
    """The most values that a column may have for a metric to be reported for each."""

    keys: pa.LargeBinaryArray
    """Each distinct value, once."""
    codes: NDArray[np.int32]
    """For each row, an index into `keys`, or `Groups.NONE`."""

    @classmethod
    def of(cls, columns: pa.RecordBatch, name: str) -> "Groups":
        """Group rows by the column `name`."""
        column = columns.column(name)
        try:
            return cls._encode(_as_keys(column))
        except (RecError, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise RecError(
                f"rows cannot be grouped by values of type {column.type}",
                where=f"column {name!r}",
                remedy="Group by a column of text or numbers.",
            ) from error

    @classmethod
    def concat(cls, parts: Sequence["Groups"]) -> "Groups":
        """The rows of all `parts` in order, under one set of codes."""
        united = cls._encode(pa.concat_arrays([part.keys for part in parts]))
        recodings = np.split(united.codes, np.cumsum([len(part.keys) for part in parts[:-1]], dtype=np.intp))
        # NONE is -1, which indexes the appended element, so such rows stay without a group.
        codes = [np.append(new, np.int32(cls.NONE))[p.codes] for p, new in zip(parts, recodings, strict=True)]
        return cls(united.keys, np.concatenate(codes))

    def slices(self) -> dict[str, NDArray[np.intp]]:
        """The rows of each group, by the name under which it is reported. Rows without one are `null`."""
        order = np.argsort(self.codes, kind="stable")
        codes, starts = np.unique(self.codes[order], return_index=True)
        names = [_NULL if code == self.NONE else _shown(self.keys[code].as_py()) for code in codes]
        return dict(zip(names, np.split(order, starts)[1:], strict=True))

    @staticmethod
    def reading_order(name: str) -> tuple[bool, bool, int, str]:
        """A key that sorts the names of slices: whole numbers by size, then text, then null."""
        return name == _NULL, not name.isdigit(), len(name) if name.isdigit() else 0, name

    @classmethod
    def _encode(cls, keys: pa.LargeBinaryArray) -> "Groups":
        encoded = keys.dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.fill_null(cls.NONE).to_numpy())


def _shown(key: bytes) -> str:
    """A key as text, in quotes where it could pass for another or cannot be printed."""
    text = key.decode(errors="surrogateescape")
    return text if text.isprintable() and text != _NULL and not text.startswith('"') else json.dumps(text)


def _as_keys(column: pa.Array) -> pa.LargeBinaryArray:
    """Keys as bytes, by the rule for ids: 42, 42.0 and "42.0" are one key, and "042" is another."""
    from rec.features.item_index import id_keys  # It loads numba, which reading a job must not wait for.

    if pa.types.is_dictionary(column.type):
        return _as_keys(column.dictionary).take(column.indices)
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        keys = pc.binary_join(column.cast(pa.list_(pa.string())), "\x1d").cast(pa.large_binary())
    elif column.type in (pa.bool_(), pa.string(), pa.large_string(), pa.string_view()):
        # True and false stay words here, because they name slices.
        keys = id_keys(column.cast(pa.large_string()), "pyfg")
        lower = pc.ascii_lower(keys.view(pa.large_string())).view(pa.large_binary())
        keys = pc.if_else(pc.is_in(lower, pa.array([b"true", b"false"], pa.large_binary())), lower, keys)
    else:
        keys = id_keys(column)
    return pc.if_else(pc.equal(pc.binary_length(keys), 0), None, keys)
