"""Which group each row is in, by the raw value of a column."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec.errors import RecError

NO_GROUP = -1


@dataclass(frozen=True)
class Groups:
    """Each distinct key once, and a code for each row. Nothing is hashed, so no two keys can collide."""

    keys: pa.LargeBinaryArray
    codes: NDArray[np.int32]
    """Places in `keys`, or `NO_GROUP` where the key is null, NaN or empty."""

    @classmethod
    def of(cls, columns: pa.RecordBatch, name: str) -> "Groups":
        column = columns.column(name)
        try:
            return cls._encode(_spelt(column))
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
        # NO_GROUP indexes the appended last place, and so stays as it is.
        codes = [np.append(new, np.int32(NO_GROUP))[p.codes] for p, new in zip(parts, recodings, strict=True)]
        return cls(united.keys, np.concatenate(codes))

    @classmethod
    def _encode(cls, keys: pa.LargeBinaryArray) -> "Groups":
        encoded = keys.dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.fill_null(NO_GROUP).to_numpy())


def _spelt(column: pa.Array) -> pa.LargeBinaryArray:
    """Keys as bytes, by the rule for ids: 42, 42.0 and "42.0" are one key, and "042" is another."""
    from rec.features.item_index import id_keys  # It loads numba, which reading a job must not wait for.

    if pa.types.is_dictionary(column.type):
        return _spelt(column.dictionary).take(column.indices)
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
