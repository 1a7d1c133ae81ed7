"""The export of a retrieval model without gradients."""

import copy
import logging
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from rec import Batch, Catalogue, Export, ExportedModel, InputColumn, Measuring, Query, RecError
from rec_models.retrieval.export_measuring import CatalogueMeasuring, EvaluationItems
from rec_models.retrieval.exported import Recommender, similar_query
from rec_models.retrieval.filters import ItemTable, Search
from rec_models.retrieval.search import ItemLists

if TYPE_CHECKING:
    from rec_models.retrieval.history import HistoryModel, HistoryTask

logger = logging.getLogger("rec.models")


class HistoryExport(ExportedModel):
    def __init__(self, task: "HistoryTask", export: Export, model: "HistoryModel") -> None:
        super().__init__(task.job, export)
        self._task, self._model, config = task, model, task.config
        self.user_id_field, self.item_id_field = config.user_id_field, config.item_id_field
        table = ItemTable.load(export, task.job.data.conventions)
        table.index, self.excludes_seen = task.catalogue.index, config.exclude_seen
        self.item_ids, self._recommender = table.ids, Recommender(task, table)
        self._evaluation_items = EvaluationItems.load(export)

    @cached_property
    def recommend_inputs(self) -> dict[str, InputColumn]:
        return self._recommender.inputs(self._task.parser("predict"))

    def known_ids(self, column: str) -> pa.Array | None:
        return self.item_ids if column == self._task.config.seen_field else None

    def recommending(
        self,
        k: int,
        exclude_seen: bool | None = None,
        index: str = "exact",
        only: Any = None,
        exclude: Any = None,
        where: Any = None,
        cap: Any = None,
    ) -> Query:
        if index != "exact":
            raise RecError(f"{self.job.model.type} has no vectors to index", remedy="Use the index exact.")
        task, recommender = self._task, self._recommender
        selection = recommender.selection.narrowed(only, exclude, where, cap)

        def find(batch: Batch, columns: Any, seen: ItemLists | None) -> Search:
            top_k = self._model.among(selection.allowed)
            return task.search(top_k, recommender.table.index, columns, batch.size, seen)

        return recommender.query(
            task.parser("predict"), find, selection, k, exclude_seen, task.history_columns
        )

    def neighbouring(
        self, k: int, only: Any = None, exclude: Any = None, where: Any = None, cap: Any = None
    ) -> Query:
        if not self.job.model.reads_history:
            return super().neighbouring(k)
        selection = self._recommender.selection.narrowed(only, exclude, where, cap)
        return similar_query(
            selection, lambda items, depth: self._model.similar(items, depth, selection.allowed), k
        )

    def measuring(self, metrics: Sequence[Any] | None = None) -> Measuring:
        selection = self._recommender.selection
        return CatalogueMeasuring(self, metrics, self._task, selection, self._evaluation_items)

    def with_items(self, rows: pa.Table) -> Self:
        old, fresh, name = self._recommender.table, copy.copy(self), self.job.model.type
        table = old.joined(rows, add_new=True)
        catalogue = Catalogue(table.id_field, table.rows, conventions=table.conventions)
        fresh._model = self._model.with_items(catalogue)
        if unreached := len(table) - len(fresh._model.catalogue):
            logger.warning(
                "%s new item(s) cannot be recommended, as %s reads no content.", f"{unreached:,}", name
            )
            table = old.joined(rows)
        fresh.item_ids, fresh._recommender = table.ids, Recommender(self._task, table)
        return fresh
