"""Each user's best items, in raw ids."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.columns.column import ArrowColumn
from rec.data.seen import find_seen
from rec.errors import RecError, suggest
from rec.export.towers import Towers
from rec.model.approximate import PROBES
from rec.model.search import Places, top_k
from rec.parsing.batch import Batch

Index = Literal["exact", "faiss"]

_RESULTS_AT_A_TIME = 1 << 20


class Search:
    """One set of options for recommending, checked before any row is read."""

    def __init__(
        self, towers: Towers, k: int, exclude_seen: bool | None, index: Index, probes: int | None
    ) -> None:
        config, probes_used = towers.config, PROBES if probes is None else probes
        for name, value in [("k", k), ("probes", probes_used)]:
            if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
                raise RecError(f"{name} must be a whole number above 0, not {value!r}")
        if index not in get_args(Index):
            raise RecError(f"there is no index {index!r}", remedy=suggest(str(index), get_args(Index)))
        if probes is not None and index == "exact":
            raise RecError("probes has no effect on an exact search", remedy="Choose the index faiss.")
        if exclude_seen and not config.seen_field:
            remedy = "Set retrieval.seen_field in the job, and export again."
            raise RecError("the model's job names no column of seen items", remedy=remedy)
        exclude_seen = config.exclude_seen if exclude_seen is None else exclude_seen

        self.towers, self.parser = towers, towers.parsers["user"]
        self._k, self._probes = min(int(k), len(towers.item_ids)), int(probes_used)
        self._clusters = towers.clusters if index == "faiss" else None
        self.columns = [config.seen_field] if exclude_seen and config.seen_field else []
        """What `best` needs besides the batch."""
        self.most_rows = max(1, _RESULTS_AT_A_TIME // self._k)
        self.schema = pa.schema(
            [("rank", pa.int64()), (config.item_id_field, towers.item_ids.type), ("score", pa.float32())]
        )

    def best(
        self, batch: Batch, columns: Mapping[str, ArrowColumn] | pa.RecordBatch
    ) -> tuple[NDArray[Any], pa.RecordBatch]:
        """For each result its row of the batch, and the results."""
        users, seen = self.towers.vectors("user", batch), self._seen(columns)
        if self._clusters:
            found = self._clusters.top_k(users, self._k, seen, self._probes)
        else:
            found = top_k(users, self.towers.item_vectors, self._k, seen)
        places, scores = (each.cpu().numpy() for each in found)
        rows, ranks = filled = np.nonzero(places >= 0)
        ids = self.towers.item_ids.take(places[filled])
        return rows, pa.record_batch([ranks + 1, ids, scores[filled]], self.schema)

    def _seen(self, columns: Mapping[str, ArrowColumn] | pa.RecordBatch) -> Places | None:
        for name in self.columns:
            try:
                return find_seen(self.towers.places, columns[name], self.towers.config.seen_delimiter)
            except RecError as error:
                raise error.within(f"column {name!r}") from None
        return None
