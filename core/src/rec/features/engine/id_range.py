"""What becomes of an id outside its table."""

from dataclasses import dataclass

import numpy as np

from rec.columns.text import Int64s
from rec.columns.values import Values, show
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.bucketizers import Hash, Vocabulary
from rec.features.table_options import ZCH_HASH_SIZE


@dataclass(frozen=True)
class IdRange:
    """The valid ids of a table. The embedding kernels would take row 0 for any other id, and only log it."""

    rows: int
    fallback: int | Hash | None
    """The row for an id outside the table, or the hash that picks one. None makes such an id an error."""

    @classmethod
    def of(cls, feature: BaseFeature, *, training: bool, is_encoded: bool = False) -> "IdRange":
        """Ids that are already encoded may name the spare row, if that is what a missing value takes."""
        assert feature.bucketizer
        policy = feature.config.out_of_range or ("error" if training else "default")
        fallback = None if policy == "error" else _fallback_of(feature)
        if getattr(feature.config, "zch", None):  # Such a table takes hashes, and finds their rows itself.
            return cls(ZCH_HASH_SIZE, fallback)
        has_spare_id = is_encoded and feature.spare_row is not None and bool(feature.config.default)
        return cls(feature.bucketizer.rows + has_spare_id, fallback)

    def confine(self, ids: Int64s, written: Values) -> tuple[Int64s, int]:
        """Move every id into the table, and count those that were out of range. Errors quote `written`."""
        unsigned = ids.view(np.uint64)  # A negative id becomes a huge one.
        if unsigned.max(initial=0) < self.rows:
            return ids, 0
        outside = unsigned >= self.rows
        if self.fallback is None:
            raise RecError(
                f"{show(written, outside.argmax())} is not an id from 0 to {self.rows - 1}",
                remedy="Enlarge the table, use hash_bucket_size, or set out_of_range: default.",
            )
        fallback = self.fallback(ids) if isinstance(self.fallback, Hash) else self.fallback
        return np.where(outside, fallback, ids), int(np.count_nonzero(outside))


def _fallback_of(feature: BaseFeature) -> int | Hash:
    bucketizer, chosen = feature.bucketizer, feature.config.default_bucketize_value
    if chosen is not None or feature.conventions == "pyfg":
        return chosen or 0
    if isinstance(bucketizer, Vocabulary):
        return bucketizer.unknown
    # A hashed table treats an id that is out of range like any other unseen value.
    return bucketizer if isinstance(bucketizer, Hash) else feature.spare_row or 0
