"""The base of the tasks that read `data.train` through the job's features and labels."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, ClassVar, Literal, get_args

from rec.errors import RecError
from rec.features.fitting.fit import Fitted
from rec.io.files.reader import FileReader
from rec.io.files.scanner import DatasetScanner
from rec.io.reader import BaseReader, ReaderConfig, columns_among, refuse_shuffling, with_part
from rec.job.encoded import require_encoded_alike
from rec.job.fitting import FITTED
from rec.job.prepared import PreparedFeatures
from rec.job.schema import Job
from rec.job.targets import (
    check_targets,
    label_ranges,
    metric_directions,
    metrics_of,
    model_with_tasks,
    targets_of,
    training_metrics_of,
)
from rec.loading.loader import Loader
from rec.model.target import Target
from rec.parsing.batch import Batch
from rec.parsing.parser import DataParser
from rec.runtime.world import World
from rec.task.base import BaseTask, Checked, JobT, create_task

Mode = Literal["train", "eval", "predict"]
Rows = Literal["train", "eval", "test"]
"""The key of one of a job's sources under `data`."""

_BATCHES_TRIED = 3


class FeatureTask(PreparedFeatures, BaseTask):
    """The base class of tasks that use rec's features and fit their model in their own way.

    It supplies fitted features, parsers, loaders and targets.
    """

    requires: ClassVar[tuple[str, ...]] = ("data.train", "features")
    takes: ClassVar[tuple[str, ...]] = ("features", "loss")
    saved_names: ClassVar[tuple[str, ...]] = (FITTED,)

    def __init__(self, job: Any) -> None:
        super().__init__(job)
        self._parsers: dict[tuple[Any, ...], DataParser] = {}

    @classmethod
    def completed(cls, job: JobT) -> JobT:
        model = model_with_tasks(job)
        return job if model is job.model else job.model_copy(update={"model": model})

    def validate(self) -> None:
        super().validate()
        job, targets = self.job, self.create_targets()
        check_targets(job, targets, self.metric_directions)
        if job.data.shuffle:
            _require_free_order(job, targets)
        features = self.parser("predict").features
        for feature in (feature for feature in features if feature.bucketizer is None):
            try:
                feature.config.refuse_table_options()
            except ValueError as error:
                raise RecError(str(error), where=f"features.{feature.config.name}") from None
        self.parser("eval")  # It refuses a feature that reads a label.
        if job.data.sample_mask_prob and not any(feature.config.use_mask for feature in features):
            remedy = "Set use_mask: true on the features to mask."
            raise RecError("no feature is masked", where="data.sample_mask_prob", remedy=remedy)

    def check(self, limit: int) -> Checked:
        self.prepare(limit=limit)
        rows = {str(key): sum(batch.size for batch in self.trial_batches(key)) for key in self.row_keys}
        return Checked(rows, self.feature_rows(limit) if self.job.features else {})

    @property
    def metric_directions(self) -> Mapping[str, bool | None]:
        return metric_directions(self.job, self.create_targets())

    def create_targets(self) -> list[Target]:
        """What the model predicts. Each call makes new losses, since a loss may hold parameters."""
        return targets_of(self.job)

    def parser(
        self, mode: Mode, input_tile: int | None = None, weight_fields: Sequence[str] = ()
    ) -> DataParser:
        """The parser for one use, which is built once. Evaluation reads only the given `weight_fields`."""
        if (key := (mode, input_tile, *weight_fields)) not in self._parsers:
            self._parsers[key] = self.create_parser(
                **self.options_for(mode, weight_fields), input_tile=input_tile
            )
        return self._parsers[key]

    def options_for(self, mode: Mode, weight_fields: Sequence[str] = ()) -> dict[str, Any]:
        """The options of `create_parser` that say which labels and weights a use reads."""
        data, is_labelled = self.job.data, mode != "predict"
        return {
            "label_fields": data.label_fields if is_labelled else (),
            "label_ranges": label_ranges(self.create_targets()) if is_labelled else {},
            "label_values": data.label_values,
            "sample_weight_fields": data.sample_weight_fields if mode == "train" else weight_fields,
            "training": mode == "train",
        }

    @property
    def row_keys(self) -> list[Rows]:
        """Those of `train`, `eval` and `test` that the job has."""
        return [key for key in get_args(Rows) if getattr(self.job.data, key)]

    def loader(
        self,
        rows: Rows = "train",
        world: World = World(),  # noqa: B008
        *,
        shuffle: bool | None = None,
        up_to_now: bool = False,
    ) -> Loader:
        """The batches of one of the job's sources. With `up_to_now`, an endless source has an end."""
        job, data, training = self.job, self.job.data, rows == "train"
        if rows not in get_args(Rows):
            raise RecError(f"there is no mode {rows!r}", remedy="Use 'train', 'eval' or 'test'.")
        if (source := getattr(data, rows)) is None:
            remedy = "Set it to a source."
            raise RecError("the job has no rows to evaluate on", where=f"data.{rows}", remedy=remedy)
        self.prepare(world)
        weight_fields = () if training else self._metric_weight_fields(source, world)
        loader = Loader(
            source.up_to_now() if up_to_now else source,
            self.loader_parser(rows, weight_fields),
            batch_size=data.batch_size if training else data.eval_batch_size or data.batch_size,
            shuffle=training and (self.shuffles if shuffle is None else shuffle),
            shuffle_buffer_size=data.shuffle_buffer_size,
            drop_remainder=training and data.drop_remainder,
            wait_seconds=data.batch_wait_seconds,
            num_workers=data.num_workers,
            seed=job.seed,
            keep=self.kept_columns(rows),
            sample_mask_prob=data.sample_mask_prob if training else 0,
            world=world,
            pin_memory=True,
        )
        world.from_leader(lambda: self.check_encoding(loader.reader))
        return loader

    def loader_parser(self, rows: Rows, weight_fields: Sequence[str]) -> DataParser:
        """The parser that turns the rows of a source into batches."""
        return self.parser("train" if rows == "train" else "eval", None, weight_fields)

    def kept_columns(self, rows: Rows) -> list[str]:
        """The raw columns that a source's batches carry in `kept_columns`, for losses or for metrics."""
        targets = self.create_targets()
        if rows == "train":
            keys = [target.loss.grouping_key for target in targets if target.loss.grouping_key]
            return keys + [
                column for each in targets for column in training_metrics_of(self.job, each).columns
            ]
        return [column for target in targets for column in metrics_of(self.job, target).columns]

    def check_encoding(self, reader: BaseReader, columns: Collection[str] | None = None) -> None:
        """Refuse rows that `rec encode` wrote for other features. By default, `columns` are all that are
        read."""
        require_encoded_alike(self.job, self.fitted, reader, columns)

    @property
    def shuffles(self) -> bool:
        """Whether the training rows are shuffled."""
        if (shuffle := self.job.data.shuffle) is not None:
            return bool(shuffle)
        is_grouped = any(target.loss.grouping_key for target in self.create_targets())
        return not (self.job.data.train.is_ordered or is_grouped)

    def trial_batches(self, rows: Rows) -> Iterator[Batch]:
        """The first few batches of a source, for `check`. A source that has none is refused."""
        has_rows = False
        with closing(self.loader(rows, shuffle=False, up_to_now=True).batches()) as batches:
            for batch in islice(batches, _BATCHES_TRIED):
                has_rows = True
                yield batch
        if not has_rows and not getattr(self.job.data, rows).is_endless:
            raise RecError("the source gave no batch", where=f"data.{rows}", remedy="Point it at data.")

    @property
    def held_out_sources(self) -> list[ReaderConfig]:
        """Those of `data.eval` and `data.test` that `data.holdout` cuts from the training rows."""
        return [source for source in (self.job.data.eval, self.job.data.test) if source and source._part]

    def without_held_out_rows(self, source: ReaderConfig) -> ReaderConfig:
        """A source less the rows that the job holds out, if it shares files with `data.train`."""
        train = self.job.data.train
        return (
            with_part(source, train._part) if train._part and _files_of(train) & _files_of(source) else source
        )

    def _metric_weight_fields(self, source: ReaderConfig, world: World) -> list[str]:
        """The weight columns that metrics follow and `source` has. Rows that were not sampled need none."""
        job = self.job
        wanted = {each.sample_weight for each in self.create_targets() if metrics_of(job, each).is_weighted}
        if not (names := [name for name in job.data.sample_weight_fields if name in wanted]):
            return []
        known = job.data.label_fields or self.kept_columns("eval")[-1:]
        return world.from_leader(lambda: columns_among(source, names, known))

    def _use_fitted(self, fitted: Fitted) -> None:
        super()._use_fitted(fitted)
        self._parsers.clear()


def create_dataloader(job: Job, mode: Rows = "train", *, world: World | None = None) -> Loader:
    """Create a loader of the job's training or evaluation rows.

    Iterating over it yields one epoch of batches.
    """
    if not isinstance(task := create_task(job), FeatureTask):
        raise RecError(f"{job.model.type} does not read its rows in batches", where="model")
    return task.loader(mode, world or World())


def _require_free_order(job: Job, targets: Sequence[Target]) -> None:
    """Refuse `shuffle: true` where the source or a loss needs the rows in order."""
    refuse_shuffling(job.data.train, "data.shuffle")
    for key in filter(None, (target.loss.grouping_key for target in targets)):
        raise RecError(
            f"the loss compares the rows of one {key!r} within a batch, and shuffling would part them",
            where="data.shuffle",
            remedy=f"Remove `shuffle: true`, and keep the rows of each {key!r} together in the source.",
        )


def _files_of(source: ReaderConfig) -> set[str]:
    if not issubclass(source.component, FileReader):
        return {uri.partition("?")[0] for uri in source.uri}
    uris = (file.uri.removeprefix("file://") for file in DatasetScanner(source.uri).scan())
    return {uri if "://" in uri else os.path.realpath(uri) for uri in uris}
