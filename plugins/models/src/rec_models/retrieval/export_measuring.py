"""Measuring the export of a retrieval model by the rules of its job's evaluation."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rec import Batch, Export, ExportedModel, Outcome, Query, ReaderConfig, World
from rec.task import Floats, Int64s, ListMeasuring
from rec_models.retrieval.filters import Selection
from rec_models.retrieval.measurement import ListJudge
from rec_models.retrieval.search import ItemLists

if TYPE_CHECKING:
    from rec_models.retrieval.base import CatalogueTask

POPULARITY, _SAMPLE = "popularity.npy", "eval_negatives.npy"

SampledSearch = Callable[[Batch, Int64s, int, ItemLists | None, Int64s], Int64s]
"""From a batch, the sample, a depth, the seen items and each row's own candidates, to its best items."""


@dataclass(frozen=True)
class EvaluationItems:
    """What an export keeps of its items only to be measured. An older export has neither."""

    popularity: Floats | None
    sample: Int64s | None = None
    """The items of `retrieval.eval_negatives`."""

    def save(self, folder: Path) -> None:
        for name, array in {POPULARITY: self.popularity, _SAMPLE: self.sample}.items():
            if array is not None:
                np.save(folder / name, array)

    @classmethod
    def load(cls, export: Export) -> Self:
        files = (export.file(name) if name in export.names else None for name in (POPULARITY, _SAMPLE))
        return cls(*(np.asarray(np.load(file, mmap_mode="c")) if file else None for file in files))


class CatalogueMeasuring(ListMeasuring):
    """It also measures the most popular items, and the lists of any other exports in `baselines`."""

    def __init__(
        self,
        model: ExportedModel,
        metrics: Sequence[Any] | None,
        task: "CatalogueTask",
        selection: Selection,
        items: EvaluationItems,
        *,
        sampled: SampledSearch | None = None,
        baselines: Mapping[str, ExportedModel] | None = None,
    ) -> None:
        (self._target,) = task.create_targets()
        super().__init__(
            model, metrics, self._target.default_metrics, "sampled_" * (items.sample is not None)
        )
        self._task, self._selection, self._items, self._sampled = task, selection, items, sampled
        self._baselines: dict[str, Query] = {
            name: each.recommending(self.depth) for name, each in (baselines or {}).items()
        }

    @property
    def columns(self) -> list[str]:
        return [*super().columns, *self._task.seen_columns]

    def read(
        self, source: ReaderConfig, keep: Sequence[str], world: World
    ) -> Generator[list[Outcome], None, None]:
        popularity, sample = self._items.popularity, self._items.sample
        if popularity is not None:  # A fresh table may have added items.
            popularity = np.pad(popularity, (0, len(self._selection.table) - len(popularity)))
        self._judge = ListJudge(self._task, self._target, self._selection, self.depth, popularity, sample)
        yield from super().read(source, keep, world)
        self.notes += self._judge.notes(world)

    def judge(self, batch: Batch) -> list[Outcome]:
        def best(seen: ItemLists | None, own: Int64s | None) -> Int64s:
            if self._sampled and self._items.sample is not None and own is not None:
                return self._sampled(batch, self._items.sample, self.depth, seen, own)
            return self.best(self.query, batch)

        others = {name: self.best(query, batch) for name, query in self._baselines.items()}
        return [self._judge.outcome(batch, best, others)]
