"""Measuring an export that recommends, on rows that each name a user's relevant items."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rec.columns.text import Int64s
from rec.export.measuring import QueryMeasuring
from rec.features.item_index import ItemIndex
from rec.metrics.evaluator import MetricSet
from rec.metrics.outcome import MeasuredTarget, Outcome
from rec.metrics.ranking import ranking_outcome
from rec.parsing.batch import Batch

if TYPE_CHECKING:
    from rec.export.load import ExportedModel, Query

_USUAL_METRICS = ("recall@10", "ndcg@10")


class ListMeasuring(QueryMeasuring):
    """Compares each row's list from `recommend` with the items in its column `item_id_field`.

    If the job has a label, only the rows where that is above 0 are measured.
    """

    def __init__(
        self,
        model: "ExportedModel",
        metrics: Sequence[Any] | None = None,
        usual_metrics: Sequence[str] = _USUAL_METRICS,
        prefix: str = "",
    ) -> None:
        data, name = model.job.data, model.item_id_field
        assert name is not None
        label, weight = (next(iter(names), None) for names in (data.label_fields, data.sample_weight_fields))
        target = MeasuredTarget(
            "",
            "ranking",
            name,
            weight,
            label,
            {column: values for column, values in data.label_values.items() if column == label},
            prefix=prefix,
            metrics=model.saved_measures.metrics_of("", usual_metrics) if metrics is None else (),
        )
        super().__init__(model, [target], metrics)
        self.user_id_field, self.label_options = model.user_id_field, {"label_fields": data.label_fields[:1]}
        self.depth = MetricSet(self.targets[0].metrics).depth
        self.query, self.index = model.recommending(self.depth), ItemIndex(model.item_ids, data.conventions)

    @property
    def columns(self) -> list[str]:
        return [*self.query.columns, self.targets[0].label]

    def best(self, query: "Query", batch: Batch) -> Int64s:
        """[rows, depth]: a query's lists as indices of `item_ids`, filled up with -1."""
        rows, found = query.answer(batch, batch.kept_columns)
        best = np.full((batch.size, min(self.depth, len(self.model.item_ids))), -1)
        if len(found):
            best[rows, np.asarray(found["rank"]) - 1] = self.index.find(found[self.targets[0].label])
        return best

    def judge(self, batch: Batch) -> list[Outcome]:
        (target,), columns = self.targets, batch.kept_columns
        assert columns is not None
        weights = batch.sample_weights.get(target.sample_weight or "")
        outcome = ranking_outcome(
            self.best(self.query, batch),
            self.index.find_lists(columns[target.label], ";"),
            len(self.model.item_ids),
            columns,
            wanted=batch.labels[target.space].numpy() > 0 if target.space else None,
            weights=None if weights is None else weights.numpy(),
        )
        return [outcome]
