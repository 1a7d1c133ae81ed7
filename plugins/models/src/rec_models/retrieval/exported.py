"""The exports of retrieval models: each user's best items in raw ids, and the vectors of two towers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from rec import Batch, DataParser, Export, InputColumn, Query, RecError
from rec.task import ItemIndex, NetworkExport, Results, inputs_of, suggest, to_arrow
from rec_models.retrieval.approximate import PROBES, Clusters
from rec_models.retrieval.catalogue import ITEMS
from rec_models.retrieval.network import MatchNetwork
from rec_models.retrieval.parsers import TowerParser
from rec_models.retrieval.search import ItemLists, top_k
from rec_models.retrieval.seen import seen_in

if TYPE_CHECKING:
    from rec_models.retrieval.base import CatalogueTask
    from rec_models.retrieval.towers import RetrievalTask

ITEM_VECTORS = "items.safetensors"

Index = Literal["exact", "faiss"]
Find = Callable[[Batch, Any, int, ItemLists | None], tuple[NDArray[Any], NDArray[Any]]]
"""From a batch, its columns, k and the items to leave out, to item indices and scores, both [rows, k]."""

_RESULTS_AT_A_TIME = 1 << 20
_VECTOR = pa.field("vector", pa.list_(pa.float32()))


class Recommender:
    """Turns a search of the catalogue into the query of `recommend`."""

    def __init__(self, task: "CatalogueTask", item_ids: pa.Array) -> None:
        self._task, self._config, self._item_ids = task, task.config, item_ids

    @cached_property
    def index(self) -> ItemIndex:
        return ItemIndex(self._item_ids, self._task.job.data.conventions)

    def inputs(self, parser: DataParser) -> dict[str, InputColumn]:
        inputs, seen = inputs_of(parser), self._config.seen_field
        if seen and seen not in inputs:
            inputs[seen] = InputColumn(seen, "user", "values", (self._task.seen_delimiter,))
        return inputs

    def query(
        self, parser: DataParser, find: Find, k: int, exclude_seen: bool | None, columns: Sequence[str] = ()
    ) -> Query:
        """`columns` are those that `find` reads."""
        config, ids, k = self._config, self._item_ids, min(k, len(self._item_ids))
        if exclude_seen and not config.seen_field:
            remedy = "Set retrieval.seen_field in the job, and export again."
            raise RecError("the model's job names no column of seen items", remedy=remedy)
        seen_field = (
            config.seen_field if (config.exclude_seen if exclude_seen is None else exclude_seen) else None
        )
        schema = pa.schema([("rank", pa.int64()), (config.item_id_field, ids.type), ("score", pa.float32())])

        def answer(batch: Batch, given: Any) -> Results:
            seen = seen_in(given, seen_field, self.index, self._task.seen_delimiter) if seen_field else None
            item_index, scores = find(batch, given, k, seen)
            rows, ranks = filled = np.nonzero(item_index >= 0)
            return rows, pa.record_batch([ranks + 1, ids.take(item_index[filled]), scores[filled]], schema)

        needed = list(dict.fromkeys([*columns, *filter(None, [seen_field])]))
        return Query(parser, schema, answer, needed, max(1, _RESULTS_AT_A_TIME // k))


class TowerExport(NetworkExport):
    """Scores pairs, recommends, and gives the vectors of each tower."""

    network: MatchNetwork

    def __init__(self, task: "RetrievalTask", export: Export) -> None:
        super().__init__(task, export, [ITEM_VECTORS])
        config, towers = task.config, self.parser
        assert isinstance(towers, TowerParser)
        self.targets, self.excludes_seen = (), config.exclude_seen
        self.user_id_field, self.item_id_field = config.user_id_field, config.item_id_field
        self._parsers = {"user": towers.users, "item": towers.items}
        with pa.OSFile(str(export.file(ITEMS))) as file:  # Its other columns serve only a warm start.
            items = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=[0]))
            self.item_ids = items.get_batch(0).column(0)
        self._items = load_file(export.file(ITEM_VECTORS))["vectors"].to(self.device)
        self._recommender = Recommender(task, self.item_ids)

    @cached_property
    def recommend_inputs(self) -> dict[str, InputColumn]:
        return self._recommender.inputs(self._parsers["user"])

    def recommending(
        self, k: int, exclude_seen: bool | None = None, index: Index = "exact", probes: int | None = None
    ) -> Query:
        if probes is not None and (
            isinstance(probes, bool) or not isinstance(probes, Integral) or probes < 1
        ):
            raise RecError(f"probes must be a whole number above 0, not {probes!r}")
        if index not in get_args(Index):
            raise RecError(f"there is no index {index!r}", remedy=suggest(str(index), get_args(Index)))
        if probes is not None and index == "exact":
            raise RecError("probes has no effect on an exact search", remedy="Choose the index faiss.")
        clusters = self._clusters if index == "faiss" else None

        def find(
            batch: Batch, columns: Any, k: int, seen: ItemLists | None
        ) -> tuple[NDArray[Any], NDArray[Any]]:
            users = self._vectors("user", batch)
            if clusters:
                item_index, scores = clusters.top_k(users, k, seen, int(probes or PROBES))
            else:
                item_index, scores = top_k(users, self._items, k, seen)
            return item_index.cpu().numpy(), scores.cpu().numpy()

        return self._recommender.query(self._parsers["user"], find, k, exclude_seen)

    def embedding(self, side: Literal["user", "item"]) -> Query:
        schema = pa.schema([("interest", pa.int64()), _VECTOR] if side == "user" else [_VECTOR])

        def answer(batch: Batch, given: Any) -> Results:
            found = self._vectors(side, batch).cpu()
            owners, interests = np.indices(found.shape[:2]).reshape(2, -1)
            columns = {"interest": interests + 1, _VECTOR.name: to_arrow(found.flatten(0, 1).numpy())}
            return owners, pa.record_batch(columns).select(schema.names)

        return Query(self._parsers[side], schema, answer)

    def item_vectors(self) -> NDArray[Any]:
        return self._items.cpu().numpy()

    @cached_property
    def _clusters(self) -> Clusters:
        return Clusters(self._items)

    @torch.no_grad()
    def _vectors(self, side: str, batch: Batch) -> torch.Tensor:
        """[rows, interests, dim], for a batch of that tower's parser. An item has one interest."""
        network, batch = self.network, batch.to(self.device)
        vectors = network.user_vectors(batch) if side == "user" else network.item_vectors(batch).unsqueeze(1)
        if not vectors.isfinite().all():
            remedy = "Look for extreme values among the numbers in the input."
            raise RecError(f"some {side}s' vectors are NaN or infinite", remedy=remedy)
        return vectors
