"""What becomes of an id outside its table."""

from dataclasses import dataclass

import numpy as np

from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.table_options import ZCH_HASH_SIZE
from rec.features.text import Int64s
from rec.features.values import Values, show


@dataclass(frozen=True)
class IdRange:
    """A table's rows. The embedding kernels would take row 0 for a stray id, and only log it."""

    rows: int
    fallback: int | None
    """The row for an id outside the table. None makes that an error."""

    @classmethod
    def of(cls, feature: BaseFeature, *, training: bool) -> "IdRange":
        assert feature.bucketizer
        policy = feature.config.out_of_range or ("error" if training else "default")
        fallback = None if policy == "error" else feature.config.default_bucketize_value or 0
        # A zero-collision table takes hashes, and finds their rows itself.
        return cls(
            ZCH_HASH_SIZE if getattr(feature.config, "zch", None) else feature.bucketizer.rows, fallback
        )

    def confine(self, ids: Int64s, written: Values) -> tuple[Int64s, int]:
        """Ids that are all inside the table, and how many were not. Errors quote `written`."""
        unsigned = ids.view(np.uint64)  # A negative id becomes a huge one.
        if unsigned.max(initial=0) < self.rows:
            return ids, 0
        outside = unsigned >= self.rows
        if self.fallback is None:
            raise RecError(
                f"{show(written, outside.argmax())} is not an id from 0 to {self.rows - 1}",
                remedy="Enlarge the table, use hash_bucket_size, or set out_of_range: default.",
            )
        return np.where(outside, self.fallback, ids), int(np.count_nonzero(outside))
