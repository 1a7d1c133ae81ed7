"""The export of a model that searches a tree."""

import copy
import logging
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from rec import Batch, Export, InputColumn, Measuring, Query, RecError
from rec.task import NetworkExport
from rec_models.retrieval.export_measuring import CatalogueMeasuring, EvaluationItems
from rec_models.retrieval.exported import Recommender
from rec_models.retrieval.filters import ItemTable, Search
from rec_models.retrieval.search import ItemLists
from rec_models.tree.search import Beam, scorer
from rec_models.tree.tree import TREE

if TYPE_CHECKING:
    from rec_models.tree.task import TreeTask

logger = logging.getLogger("rec.models")


class PairExport(NetworkExport):
    """Weights that were trained elsewhere, and came without their tree. They only score given pairs."""

    def measuring(self, metrics: Sequence[Any] | None = None) -> Measuring:
        raise self._no_catalogue()

    def _no_catalogue(self) -> RecError:
        return RecError(
            "the export's weights came without their tree, so it only scores pairs",
            remedy="Import them again with the tree's files, or train on from them with train.warm_start.",
        )


class TreeExport(NetworkExport):
    """Scores given pairs of a user and an item, and recommends by beam search."""

    def __init__(self, task: "TreeTask", export: Export) -> None:
        export.file(TREE)
        super().__init__(task, export)
        config, table = task.config, ItemTable.load(export, task.job.data.conventions)
        self.targets, self.excludes_seen = (), config.exclude_seen
        self.user_id_field, self.item_id_field = config.user_id_field, config.item_id_field
        self.item_ids, self._recommender = table.ids, Recommender(task, table)
        self._tree_task, self._nodes, self._evaluation_items = task, task.nodes, EvaluationItems.load(export)

    @cached_property
    def recommend_inputs(self) -> dict[str, InputColumn]:
        return self._recommender.inputs(self._tree_task.towers.users)

    def recommending(
        self,
        k: int,
        exclude_seen: bool | None = None,
        index: str | None = None,
        probes: int | None = None,
        only: Any = None,
        exclude: Any = None,
        where: Any = None,
        cap: Any = None,
    ) -> Query:
        """`probes` is the width of the beam, and the index `exact` scores every item."""
        if index not in (None, "exact"):
            remedy = "Leave it out for beam search, or choose exact to score every item."
            raise RecError(
                f"{self.job.model.type} searches a tree, and has no index {index!r}", remedy=remedy
            )
        if probes is not None and (
            isinstance(probes, bool) or not isinstance(probes, Integral) or probes < 1
        ):
            raise RecError(f"probes must be a whole number above 0, not {probes!r}")
        if probes and index:
            raise RecError("probes has no effect on an exact search", remedy="Leave out the index.")
        task, selection = self._tree_task, self._recommender.selection.narrowed(only, exclude, where, cap)
        width = task.tree.item_count if index else int(probes or task.job.tree.beam)
        beam = Beam.of(task.tree, width, selection.allowed)

        def find(batch: Batch, columns: Any, seen: ItemLists | None) -> Search:
            return beam.search(scorer(self.network, self.device, self._nodes, batch), seen)

        return self._recommender.query(task.towers.users, find, selection, k, exclude_seen)

    def with_items(self, rows: pa.Table) -> Self:
        """The table serves filters. The tree and its nodes' features stay as they were trained."""
        task, fresh, table = self._tree_task, copy.copy(self), self._recommender.table.joined(rows)
        if new := int((table.index.find(rows[table.id_field]) < 0).sum()):
            logger.warning("%s new item(s) cannot be recommended, as they are not in the tree.", f"{new:,}")
        if read := [name for name in task.tree.rows.column_names[1:] if name in rows.column_names]:
            logger.info("Filters read the table's %s, but scores keep the trained values.", ", ".join(read))
        fresh._recommender = Recommender(task, table)
        return fresh

    def measuring(self, metrics: Sequence[Any] | None = None) -> Measuring:
        selection = self._recommender.selection
        return CatalogueMeasuring(self, metrics, self._tree_task, selection, self._evaluation_items)
