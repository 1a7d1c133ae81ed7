"""Asking the exports of a blend's models for their lists, and the export that fuses them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rec import Batch, DataParser, Export, ExportedModel, InputColumn, Measuring, Query, RecError
from rec.task import Int64s, ItemIndex
from rec_models.blend.fusion import Fusion, Proposals
from rec_models.retrieval.base import CatalogueTask
from rec_models.retrieval.export_measuring import CatalogueMeasuring, EvaluationItems
from rec_models.retrieval.exported import Recommender, TowerExport, similar_query
from rec_models.retrieval.filters import Found, ItemTable, Search
from rec_models.retrieval.search import ItemLists

Ask = Callable[[ExportedModel, pa.Table, int], pa.Table]
"""Gives so many of a model's results for each of some rows."""


class Lists:
    """The lists of several models for the same rows, as deep as a search asks for them."""

    def __init__(
        self, models: Sequence[ExportedModel], ask: Ask, rows: pa.Table, index: ItemIndex, candidates: int
    ) -> None:
        self._models, self._ask, self._rows = models, ask, rows
        self._index, self._candidates = index, candidates

    def search(self, fusion: Fusion) -> Search:
        def search(some: Int64s, depth: int) -> Found:
            if depth <= self._candidates and len(some) == len(self._rows):
                return self._usual.best(fusion, depth)
            return self._propose(self._rows.take(some), max(depth, self._candidates)).best(fusion, depth)

        return search

    @cached_property
    def _usual(self) -> Proposals:
        """These are kept, since they are fused many times when the weights are chosen."""
        return self._propose(self._rows, self._candidates)

    def _propose(self, rows: pa.Table, depth: int) -> Proposals:
        lists = np.full((len(self._models), len(rows), depth), -1)
        for own, model in zip(lists, self._models, strict=True):
            found = self._ask(model, rows, depth)
            at = np.asarray(found["row"]), np.asarray(found["rank"]) - 1
            own[at] = self._index.find(found[model.item_id_field])
        return Proposals(list(lists))


class Inputs:
    """The raw columns that some queries read. A blend passes them on, and each model parses its own."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self.names = list(dict.fromkeys(name for x in queries for name in [*x.parser.columns, *x.columns]))
        self._numbers = {name for x in queries for name in x.parser.number_columns}

    def told(self, parser: DataParser) -> DataParser:
        """A copy of a parser without features, for which a reader types these columns as the models need."""
        parser = copy.copy(parser)
        parser.number_columns = self._numbers
        return parser

    def of(self, columns: Any, rows: int) -> pa.Table:
        """A model counts the rows by a column, even if it reads none."""
        return pa.table({name: columns[name] for name in self.names} or {"": pa.nulls(rows)})


class BlendExport(ExportedModel):
    """Each model applies the filters to its own list. Caps apply to the fused one."""

    def __init__(
        self, task: CatalogueTask, export: Export, models: Mapping[str, ExportedModel], fusion: Fusion
    ) -> None:
        super().__init__(task.job, export)
        self._task, self._fusion, config = task, fusion, task.config
        self._names, self._models = list(models), list(models.values())
        self.user_id_field, self.item_id_field = config.user_id_field, config.item_id_field
        table = ItemTable.load(export, task.job.data.conventions)
        self.item_ids, self.excludes_seen = table.ids, config.exclude_seen
        self._recommender, self._evaluation_items = Recommender(task, table), EvaluationItems.load(export)

    @cached_property
    def recommend_inputs(self) -> dict[str, InputColumn]:
        return {name: column for model in self._models for name, column in model.recommend_inputs.items()}

    def recommending(
        self,
        k: int,
        exclude_seen: bool | None = None,
        index: str = "exact",
        probes: int | None = None,
        only: Any = None,
        exclude: Any = None,
        where: Any = None,
        cap: Any = None,
    ) -> Query:
        """`index` and `probes` go to the models that have vectors."""
        selection = self._recommender.selection.narrowed(only, exclude, where, cap)
        if (index != "exact" or probes is not None) and not any(map(_has_vectors, self._models)):
            raise RecError("no model of this blend has vectors to index", remedy="Use the index exact.")

        def options_of(model: ExportedModel) -> Mapping[str, Any]:
            own = {"index": index, "probes": probes} if _has_vectors(model) else {}
            return {"exclude_seen": self.excludes_seen if exclude_seen is None else exclude_seen} | own

        def ask(model: ExportedModel, rows: pa.Table, depth: int) -> pa.Table:
            return model.recommend(rows, depth, only=only, exclude=exclude, where=where, **options_of(model))

        def find(batch: Batch, columns: Any, seen: ItemLists | None) -> Search:
            return self._ask_all(self._models, ask, inputs.of(columns, batch.size)).search(self._fusion)

        inputs = Inputs([model.recommending(1, **options_of(model)) for model in self._models])
        parser = inputs.told(self._task.parser("predict"))
        # The models leave out the seen items themselves.
        return self._recommender.query(parser, find, selection, k, False, inputs.names)

    def neighbouring(
        self, k: int, only: Any = None, exclude: Any = None, where: Any = None, cap: Any = None
    ) -> Query:
        """Fuses the neighbours of those models that have any."""
        selection, weighted = self._recommender.selection.narrowed(only, exclude, where, cap), {}
        for model, weight in zip(self._models, self._fusion.weights, strict=True):
            with suppress(RecError):
                model.neighbouring(1)
                weighted[model] = weight
        if not weighted:
            return super().neighbouring(k)
        table, fusion = selection.table, self._fusion._replace(weights=tuple(weighted.values()))

        def ask(model: ExportedModel, rows: pa.Table, depth: int) -> pa.Table:
            return model.similar(rows, depth, only=only, exclude=exclude, where=where)

        def find(items: Int64s, depth: int) -> Found:
            lists = self._ask_all(list(weighted), ask, pa.table({table.id_field: table.ids.take(items)}))
            return lists.search(fusion)(np.arange(len(items)), depth)

        return similar_query(selection, find, k)

    def measuring(self, metrics: Sequence[Any] | None = None) -> Measuring:
        """Each of its models alone is a baseline."""
        singles = {}
        for name, model in zip(self._names, self._models, strict=True):
            single = singles[f"{name} alone"] = copy.copy(self)
            single._models, single._fusion = [model], self._fusion._replace(weights=(1.0,))
        selection, items = self._recommender.selection, self._evaluation_items
        return CatalogueMeasuring(self, metrics, self._task, selection, items, baselines=singles)

    def with_items(self, rows: pa.Table) -> Self:
        fresh, table = copy.copy(self), self._recommender.table.joined(rows, add_new=True)
        fresh._models = [model.with_items(rows) for model in self._models]
        fresh.item_ids, fresh._recommender = table.ids, Recommender(self._task, table)
        return fresh

    def _ask_all(self, models: Sequence[ExportedModel], ask: Ask, rows: pa.Table) -> Lists:
        table = self._recommender.table
        return Lists(models, ask, rows, table.index, min(self.job.model.candidates, len(table)))


def _has_vectors(model: ExportedModel) -> bool:
    return isinstance(model, TowerExport)
