"""What all retrieval tasks share: a catalogue, a column of seen items, and ranked lists to measure."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from rec import BaseTask, Catalogue, FeatureTask, RecError, World
from rec.task import Floats, Int64s, Rows, Target, read_table
from rec_models.retrieval.catalogue import ITEMS, load_catalogue
from rec_models.retrieval.config import RetrievalConfig
from rec_models.retrieval.filters import ItemFilter, ItemTable, Selection
from rec_models.retrieval.holdout import require_sound_holdout
from rec_models.retrieval.item_attrs import read_attrs
from rec_models.retrieval.network import MatchTarget
from rec_models.retrieval.softmax import Softmax
from rec_models.retrieval.survey import Survey, survey_rows


class CatalogueTask(FeatureTask):
    """The base of the tasks that take a `retrieval` block."""

    resume_keys: ClassVar[tuple[str, ...]] = ("retrieval.item_id_field",)
    measuring_keys: ClassVar[tuple[str, ...]] = tuple(
        f"retrieval.{key}"
        for key in ("items", "seen_field", "exclude_seen", "eval_negatives", *ItemFilter.model_fields)
    )
    saved_names: ClassVar[tuple[str, ...]] = (*FeatureTask.saved_names, ITEMS)

    def __init__(self, job: Any) -> None:
        super().__init__(job)
        self.config: RetrievalConfig = job.retrieval
        """In an export, this has only the keys of `RetrievalColumns`."""
        self._has_checked_holdout = False

    @classmethod
    def completed(cls, job: Any) -> Any:
        if job.retrieval is None:
            remedy = "Name the column of the items: retrieval: {item_id_field: item_id}."
            raise RecError(f"{job.model.type} is a retrieval model", where="retrieval", remedy=remedy)
        return BaseTask.completed(job)

    @property
    def seen_delimiter(self) -> str:
        """What separates the items of `seen_field`."""
        return self.config.item_id_delim

    @property
    def seen_columns(self) -> list[str]:
        """The column of the items that evaluation leaves out, if it leaves out any."""
        return [self.config.seen_field] if self.config.exclude_seen and self.config.seen_field else []

    @property
    def learned_history(self) -> str | None:
        """The sequence feature whose items the model also learns to predict, if there is one."""
        return None

    @abstractmethod
    def learned_history_columns(self) -> dict[str, str] | None:
        """If the model learns from the items of histories, their columns and delimiters as far as known."""

    @cached_property
    def catalogue(self) -> Catalogue:
        """The items. Each rank reads them for itself, once."""
        return self.read_catalogue()

    @abstractmethod
    def read_catalogue(self) -> Catalogue: ...

    def load_catalogue(
        self,
        config: RetrievalConfig,
        columns: Sequence[str],
        numbers: Collection[str] = (),
        earlier: pa.Table | None = None,
    ) -> Catalogue:
        data = self.job.data
        train = data.train.up_to_now()
        return load_catalogue(config, columns, train, numbers, earlier, data.conventions, self.seen_delimiter)

    @cached_property
    def item_table(self) -> ItemTable:
        """The catalogue, with all the columns of `retrieval.items`."""
        config, catalogue = self.config, self.catalogue
        table = ItemTable(catalogue.rows, catalogue.index, is_listed=bool(config.items))
        if config.attr_fields:
            names = list(dict.fromkeys([config.item_id_field, *config.attr_fields]))
            return table.joined(read_attrs(config, names, self.job.data.train.up_to_now())[0])
        if not config.items:
            return table
        numbers = [field.name for field in catalogue.rows.schema if pa.types.is_floating(field.type)]
        return table.joined(read_table(config.items, catalogue.rows.column_names, numbers))

    @cached_property
    def selection(self) -> Selection:
        """The items that the job's filter allows."""
        if not self.config.is_filtered:
            return Selection(ItemTable(self.catalogue.rows, self.catalogue.index))
        table = self.item_table
        try:
            selection = Selection.of(table, self.config)
        except RecError as error:
            error.where = f"retrieval.{error.where}"
            raise
        if not selection.count:
            remedy = "Check the values of only, exclude and where against the table of items."
            raise RecError("the filter leaves no item to recommend", where="retrieval", remedy=remedy)
        return selection

    @cached_property
    def survey(self) -> Survey:
        """What the training rows hold. A catalogue from unlabelled rows has already counted them."""
        if self.config.items or self.job.data.label_fields:
            return survey_rows(self.job, self.catalogue)
        return Survey(self.catalogue.counts)

    @property
    def popularity(self) -> Floats:
        """Each item's number of positive training rows."""
        return self.survey.popularity

    @property
    def eval_sample(self) -> Int64s | None:
        """The items that `eval_negatives` draws, in order."""
        if not (wanted := self.config.eval_negatives):
            return None
        random, size = np.random.default_rng(self.job.seed), len(self.catalogue)
        return np.sort(random.choice(size, min(size, wanted), replace=False))

    @property
    def measuring_sources(self) -> list[str]:
        return ["retrieval.items" if self.config.items else "data.train"]

    def prepare(self, world: World = World(), **options: Any) -> None:  # noqa: B008
        if not self._has_checked_holdout:
            require_sound_holdout(self)
            self._has_checked_holdout = True
        super().prepare(world, **options)
        if self.config.is_filtered:
            _ = self.selection  # A wrong filter is refused before training.

    def prepared_files(self) -> dict[str, bytes]:
        return super().prepared_files() | {ITEMS: self.catalogue.dump()}

    def create_targets(self) -> list[Target]:
        data, loss = self.job.data, self.job.loss
        label, weight = (next(iter(names), None) for names in (data.label_fields, data.sample_weight_fields))
        target = MatchTarget(
            "",
            label or "",
            loss.component(loss) if loss else Softmax(None),
            weight,
            space=label,
            history=self.learned_history,
            is_sampled=bool(getattr(self.config, "eval_negatives", None)),
        )
        return [target]

    def kept_columns(self, rows: Rows) -> list[str]:
        if rows == "train":
            return []
        return [*super().kept_columns(rows), *self.seen_columns, self.config.item_id_field]
