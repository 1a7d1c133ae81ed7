"""Retrieval without gradients or features: the base of its models, and their task."""

import math
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from rec import (
    Batch,
    Catalogue,
    Checked,
    Checkpoint,
    ComponentConfig,
    Evaluation,
    Export,
    ExportedModel,
    Job,
    Model,
    Ragged,
    RecError,
    Run,
    World,
)
from rec.task import Floats, Int64s, ItemIndex, Rows, metrics_of, read_batches, schema_of
from rec_models.retrieval.base import CatalogueTask
from rec_models.retrieval.catalogue import ITEMS, load_items
from rec_models.retrieval.config import RetrievalColumns, RetrievalConfig
from rec_models.retrieval.export_measuring import POPULARITY
from rec_models.retrieval.filters import Found as Found
from rec_models.retrieval.filters import Mask, Search, deepened
from rec_models.retrieval.history_export import HistoryExport
from rec_models.retrieval.measurement import ListMeasurement
from rec_models.retrieval.sampling import report_lacking_items
from rec_models.retrieval.search import ItemLists, lists_at, singly
from rec_models.retrieval.seen import seen_in
from rec_models.retrieval.survey import are_positive

TopK = Callable[[ItemLists, int, ItemLists | None], Found]
Measure = Callable[[TopK], float]

_PART, _STATE, _COUNTS = "model", "state", "counts.npy"
_MOST_ROWS_TO_CHOOSE_ON = 12_000
_OPTIONS = {
    *(RetrievalColumns.model_fields.keys() - {"several_items"}),
    "items",
    "attr_fields",
    "attr_delimiter",
    "positive_histories",
}
"""The keys of `retrieval` that have an effect. The others are about negatives."""


@dataclass(frozen=True)
class TrainingData:
    """What a `HistoryModel` is fitted on."""

    job: Job
    retrieval: RetrievalConfig
    columns: list[str]
    """Those of `batches`."""
    seen_field: str | None
    """The column of histories, if `data.train` has it."""
    seen_delimiter: str
    measure: Measure | None
    """Gives the job's first metric for a `top_k`, on a fixed sample of `data.eval`. Higher is better."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The training rows in their order, less those that are held out."""
        data = self.job.data
        labels = [] if data.fg_encoded_multival_sep == "," else data.label_fields - data.label_values.keys()
        return read_batches(data.train.up_to_now(), self.columns, [*labels, *data.sample_weight_fields])

    def are_positive(self, rows: pa.RecordBatch) -> NDArray[np.bool_]:
        return are_positive(self.job, self.job.data.train, rows)


class HistoryModel(Model):
    """Recommends from the items that a user has had. It is fitted in one call, and saved as plain arrays."""

    task = "history_retrieval"
    kinds = ("ranking",)

    class Config(ComponentConfig):
        """The model's options."""

        reads_history: ClassVar[bool] = True
        """Whether `top_k` looks at the histories, so that a job needs a `retrieval.seen_field`."""

        @property
        def item_columns(self) -> list[str]:
            """The columns that the catalogue must hold besides the id."""
            return []

        @property
        def row_columns(self) -> list[str]:
            """The columns of `data.train` that `fit` reads besides users, items, labels and histories."""
            return []

    def __init__(self, config: Any, catalogue: Catalogue) -> None:
        self.config = config
        self.catalogue = catalogue

    def check(self, popularity: Floats) -> None:
        """Refuse what can be told before fitting, from each item's number of positive training rows."""

    @abstractmethod
    def fit(self, data: TrainingData) -> None:
        """Learn from the training rows."""

    @abstractmethod
    def top_k(self, histories: ItemLists, k: int, excluded: ItemLists | None) -> Found:
        """The item indices and the scores of each history's best items, both [rows, k] and best first.

        A history has distinct, known items, newest first. A row that runs out is padded with -1 and -inf.
        """

    @abstractmethod
    def state(self) -> dict[str, NDArray[Any]]:
        """What `fit` has learned, under names that can name files."""

    @abstractmethod
    def load(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Take up what `state` gave. The arrays are read-only."""

    def among(self, allowed: Mask | None) -> TopK:
        """A `top_k` of only the `allowed` items. This one asks `top_k` for ever longer lists."""
        return top_k_among(self.top_k, allowed)

    def similar(self, items: Int64s, k: int, allowed: Mask | None = None) -> Found:
        """Each item's neighbours. These are the best other items for a history that holds only it."""
        return self.among(allowed)(singly(items), k, singly(items))

    def with_items(self, catalogue: Catalogue) -> "HistoryModel":
        """The model for a catalogue that has the same items first, with fresh columns, and then new ones.

        A model that cannot place new items gives itself.
        """
        return self


def top_k_among(top_k: TopK, allowed: Mask | None) -> TopK:
    if allowed is None:
        return top_k
    count = int(np.count_nonzero(allowed))

    def keep(item_index: Int64s) -> Mask:
        return (item_index >= 0) & allowed[item_index]

    def among(histories: ItemLists, k: int, excluded: ItemLists | None) -> Found:
        search, depth = _searching(top_k, histories, excluded), 2 * k * len(allowed) // max(1, count)
        return deepened(search, keep, len(histories), k, depth, len(allowed), count)

    return among


def _searching(top_k: TopK, histories: ItemLists, excluded: ItemLists | None) -> Search:
    def search(rows: Int64s, depth: int) -> Found:
        own = histories if len(rows) == len(histories) else histories.take(rows)
        return top_k(own, depth, lists_at(excluded, rows))

    return search


class HistoryTask(CatalogueTask):
    """Fits a model that recommends from the items in each row's `seen_field`.

    Such models are subclasses of `HistoryModel`.
    """

    requires = ("data.train",)
    takes = ()

    def validate(self) -> None:
        super().validate()
        name, defaults = self.job.model.type, RetrievalConfig(item_id_field="")
        for key in (
            key for key, value in defaults if key not in _OPTIONS and getattr(self.config, key) != value
        ):
            raise RecError(f"this has no effect on {name}", where=f"retrieval.{key}", remedy="Remove it.")
        for key in (key for key in ("shuffle", "drop_remainder") if getattr(self.job.data, key)):
            raise RecError(f"this has no effect on {name}", where=f"data.{key}", remedy="Remove it.")
        if self.job.model.reads_history and not self.config.seen_field:
            remedy = "Name the column that lists each user's items, newest first."
            raise RecError(f"{name} recommends from a history", where="retrieval.seen_field", remedy=remedy)

    @property
    def learns_from_eval(self) -> bool:
        return True

    @cached_property
    def training_seen_field(self) -> str | None:
        name, config = self.config.seen_field, self.config
        expected = [config.item_id_field, *filter(None, [config.user_id_field, name])]
        return name if name and name in schema_of(self.job.data.train.up_to_now(), expected).names else None

    def learned_history_columns(self) -> dict[str, str] | None:
        return {name: self.seen_delimiter} if (name := self.training_seen_field) else None

    def read_catalogue(self) -> Catalogue:
        config = self.config.model_copy(update={"seen_field": self.training_seen_field})
        return self.load_catalogue(config, self.job.model.item_columns)

    @property
    def history_columns(self) -> list[str]:
        """The column that the model recommends from, if it reads one."""
        return [name] if (name := self.config.seen_field) and self.job.model.reads_history else []

    def kept_columns(self, rows: Rows) -> list[str]:
        return (
            self._training_columns()
            if rows == "train"
            else [*self.history_columns, *super().kept_columns(rows)]
        )

    def check(self, limit: int) -> Checked:
        self.prepare()
        self._unfitted_model()
        return Checked(
            {key: sum(len(x.kept_columns or ()) for x in self.trial_batches(key)) for key in self.row_keys}
        )

    def fit(self, run: Run) -> None:
        self.prepare()
        run.part(_PART, self._fit_into)

    def evaluate(self, checkpoint: Checkpoint, rows: Literal["eval", "test"], world: World) -> Evaluation:
        folder = checkpoint.part(_PART)
        model = self._load(folder / _COUNTS, list((folder / _STATE).glob("*.npy")))
        top_k = model.among(self.selection.allowed)
        measurement = _Measurement(self, np.load(folder / POPULARITY), checkpoint.step, top_k)
        with closing((loader := self.loader(rows, world)).batches()) as batches:
            for batch in batches:
                measurement.add(batch)
        return measurement.result(rows, loader)

    def restore(self, read: Callable[[str], bytes | None]) -> None:
        """The saved arrays name items by their index, so the catalogue must stay exactly as it was."""
        if "catalogue" not in vars(self) and (saved := read(ITEMS)):
            config, conventions = self.config, self.job.data.conventions
            self.catalogue = Catalogue(
                config.item_id_field,
                load_items(saved),
                user_id_field=config.user_id_field,
                conventions=conventions,
            )

    def export(self, checkpoint: Checkpoint, folder: Path) -> None:
        shutil.copytree(checkpoint.part(_PART), folder, dirs_exist_ok=True)
        self.item_table.save(folder)

    def open(self, export: Export) -> ExportedModel:
        arrays = [export.file(name) for name in export.names if name.startswith(f"{_STATE}/")]
        return HistoryExport(self, export, self._load(export.file(_COUNTS), arrays))

    def search(
        self, top_k: TopK, index: ItemIndex, columns: Any, rows: int, seen: ItemLists | None
    ) -> Search:
        """Give `top_k` the histories in a batch's raw columns."""
        histories: ItemLists = Ragged(np.empty(0, np.int64), np.zeros(rows, np.int32))
        for name in self.history_columns:
            histories = seen_in(columns, name, index, self.seen_delimiter) if seen is None else seen
        excluded = None if seen is None else seen.keep(seen.values >= 0)
        return _searching(top_k, histories.keep(histories.values >= 0), excluded)

    def _training_columns(self) -> list[str]:
        config, data = self.config, self.job.data
        names = [
            config.item_id_field,
            config.user_id_field,
            self.training_seen_field,
            *self.job.model.row_columns,
        ]
        return list(
            dict.fromkeys(filter(None, [*names, *data.label_fields[:1], *data.sample_weight_fields[:1]]))
        )

    def _unfitted_model(self) -> HistoryModel:
        report_lacking_items(self.catalogue, self.survey)
        model: HistoryModel = self.job.model.component(self.job.model, self.catalogue)
        model.check(self.popularity)
        return model

    def _fit_into(self, folder: Path) -> None:
        model, measure = self._unfitted_model(), self._measure_on_sample()
        model.fit(
            TrainingData(
                self.job,
                self.config,
                self._training_columns(),
                self.training_seen_field,
                self.seen_delimiter,
                measure,
            )
        )
        np.save(folder / _COUNTS, self.catalogue.counts)
        np.save(folder / POPULARITY, self.popularity)
        (folder / _STATE).mkdir()
        for name, array in model.state().items():
            np.save(folder / _STATE / f"{name}.npy", array, allow_pickle=False)

    def _measure_on_sample(self) -> Measure | None:
        metrics = metrics_of(self.job, self.create_targets()[0])
        if not self.job.data.eval or not metrics.names:
            return None
        loader, sample, stride = self.loader("eval"), list[Batch](), 1
        with closing(loader.batches()) as batches:
            # Whenever the sample is too large, every second batch goes, so it stays spread over the source.
            for number, batch in enumerate(batches):
                sample += [batch] if number % stride == 0 else []
                if (
                    len(sample) > 1
                    and sum(len(x.kept_columns or ()) for x in sample) > _MOST_ROWS_TO_CHOOSE_ON
                ):
                    sample, stride = sample[::2], 2 * stride
        name = metrics.names[0]

        def measure(top_k: TopK) -> float:
            measurement = _Measurement(self, None, 0, top_k)
            for batch in sample:
                measurement.add(batch)
            value = measurement.result("eval", loader).metrics[name]
            return (
                -math.inf
                if math.isnan(value)
                else -value
                if metrics.higher_is_better(name) is False
                else value
            )

        return measure

    def _load(self, counts: Path, arrays: Sequence[Path]) -> HistoryModel:
        self.catalogue.counts = np.load(counts)
        model: HistoryModel = self.job.model.component(self.job.model, self.catalogue)
        model.load({path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in arrays})
        return model


class _Measurement(ListMeasurement):
    def __init__(self, task: HistoryTask, popularity: Floats | None, step: int, top_k: TopK) -> None:
        super().__init__(task, popularity, step)
        self._search = partial(task.search, top_k, task.catalogue.index)

    def best(
        self, batch: Batch, predictions: Sequence[torch.Tensor], seen: ItemLists | None, own: Int64s | None
    ) -> Int64s:
        rows, k = len(batch.kept_columns or ()), min(self.depth, len(self.selection.table))
        return self.selection.best(self._search(batch.kept_columns, rows, seen), rows, k)[0]
