"""The task of `blend`: it runs a job for each model, and then weighs their lists."""

import filecmp
import json
import logging
import math
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch

import rec
from rec import (
    BaseReader,
    BaseTask,
    Batch,
    Catalogue,
    Checked,
    Checkpoint,
    DataParser,
    Evaluation,
    Export,
    ExportedModel,
    Job,
    RecError,
    Run,
    World,
)
from rec.task import Floats, Int64s, Loader, Rows, check, metrics_of, parser_options, schema_of
from rec_models.blend.exported import BlendExport, Inputs, Lists
from rec_models.blend.fusion import Fusion, alone, chosen_fusion
from rec_models.blend.model import part_jobs, seen_delimiter_of
from rec_models.retrieval.base import CatalogueTask
from rec_models.retrieval.catalogue import ITEMS, load_items
from rec_models.retrieval.export_measuring import POPULARITY
from rec_models.retrieval.item_table import ITEM_TABLE
from rec_models.retrieval.measurement import ListMeasurement
from rec_models.retrieval.search import ItemLists

logger = logging.getLogger("rec.models")

_PART, _FUSION = "blend", "fusion.json"
_MOST_ROWS_TO_CHOOSE_ON = 30_000


class BlendTask(CatalogueTask):
    """Fits the models of a `blend`, and merges their recommendations.

    Each model computes its own features, so this task only reads raw columns and passes them on.
    """

    requires = ("data.train",)
    takes = ("features", "feature_groups", "loss", "train")

    resume_keys = tuple(
        f"retrieval.{key}" for key in ("item_id_field", "seen_field", "only", "exclude", "where")
    )
    """The models' exports hold these, so not even `rec eval` can change them."""

    _inputs = Inputs([])
    """What the models that are being measured read."""

    @cached_property
    def parts(self) -> dict[str, Job]:
        return part_jobs(self.job)

    def validate(self) -> None:
        BaseTask.validate(self)
        job = self.job
        for key, is_set in {
            "retrieval.eval_negatives": self.config.eval_negatives,
            "train.export_every_minutes": job.train.export_every_minutes,
        }.items():
            if is_set:
                raise RecError(f"this has no effect on {job.model.type}", where=key, remedy="Remove it.")
        if job.data.train.is_endless:
            remedy = "Read the source only up to its current end."
            raise RecError("its models are trained one after another", where="data.train", remedy=remedy)
        if job.model.weights is None and not self._can_choose:
            remedy = "Set data.eval or data.holdout, and leave the job a metric. Or give the weights."
            raise RecError("there is nothing to choose them by", where="model.weights", remedy=remedy)
        self.parts  # noqa: B018 (Making the jobs checks them.)

    @property
    def learns_from_eval(self) -> bool:
        return True

    @cached_property
    def seen_delimiter(self) -> str:
        return seen_delimiter_of(self.job)

    def learned_history_columns(self) -> None:
        """Each model's own job checks the holdout."""

    def read_catalogue(self) -> Catalogue:
        config, name = self.config, self.config.seen_field
        expected = [config.item_id_field, *filter(None, [config.user_id_field, name])]
        if name not in schema_of(self.job.data.train, expected).names:
            config = config.model_copy(update={"seen_field": None})
        return self.load_catalogue(config, [])

    def restore(self, read: Callable[[str], bytes | None]) -> None:
        if "catalogue" not in vars(self) and (saved := read(ITEMS)):
            id_field, conventions = self.config.item_id_field, self.job.data.conventions
            self.catalogue = Catalogue(id_field, load_items(saved), conventions=conventions)

    def prepare(self, world: World = World(), **options: Any) -> None:  # noqa: B008
        """There are no features to fit, but a wrong filter is refused before training."""
        _ = self.selection

    def create_parser(self, **options: Any) -> DataParser:
        return DataParser([], **parser_options(self.job, None), **options)

    def check_encoding(self, reader: BaseReader, columns: Collection[str] | None = None) -> None:
        """Each model's own job checks the rows that it reads."""

    def kept_columns(self, rows: Rows) -> list[str]:
        return [*self._inputs.names, *super().kept_columns(rows)]

    def loader_parser(self, rows: Rows, weight_fields: Sequence[str]) -> DataParser:
        return self._inputs.told(super().loader_parser(rows, weight_fields))

    def check(self, limit: int) -> Checked:
        """Every model is tried. The result is that of the one with the most features."""
        self.prepare()
        results = [check(job, limit) for job in self.parts.values()]
        return max(results, key=lambda result: (bool(result.misfit), len(result.tables)))

    def fit(self, run: Run) -> None:
        self.prepare()
        for position, (name, job) in enumerate(self.parts.items()):
            run.part(_part_of(position), partial(_train_into, name, job))
        run.part(_PART, lambda folder: self._weigh_into(folder, run.store.at(run.state.step)))

    def evaluate(self, checkpoint: Checkpoint, rows: Literal["eval", "test"], world: World) -> Evaluation:
        """Each model alone is measured too, as a baseline."""
        if self.config.where:
            self._require_same_items(checkpoint)
        folder, names, step = checkpoint.part(_PART), self.job.model.names, checkpoint.step
        fusion, (loader, batches) = _read_fusion(folder / _FUSION), self._lists(checkpoint, rows)
        whole = _Measurement(self, np.load(folder / POPULARITY), step, fusion)
        singles = {
            name: _Measurement(self, None, step, fusion._replace(weights=alone(position, len(names))))
            for position, name in enumerate(names)
        }
        for batch, lists in batches:
            for measurement in (whole, *singles.values()):
                measurement.add_lists(batch, lists)
        evaluation = whole.result(rows, loader, [_described(names, fusion)])
        baselines = {f"{name} alone": each.result(rows, loader).metrics for name, each in singles.items()}
        return replace(evaluation, baselines=evaluation.baselines | baselines)

    def export(self, checkpoint: Checkpoint, folder: Path) -> None:
        """A model whose weight is 0 is left out."""
        self._require_same_items(checkpoint)
        for name in (_FUSION, POPULARITY, ITEM_TABLE):
            shutil.copy(checkpoint.part(_PART) / name, folder)
        for position, weight in enumerate(_read_fusion(folder / _FUSION).weights):
            if weight:
                shutil.copytree(checkpoint.part(_part_of(position)), folder / _part_of(position))

    def open(self, export: Export) -> ExportedModel:
        fusion = _read_fusion(export.file(_FUSION))
        kept = {position: weight for position, weight in enumerate(fusion.weights) if weight}
        # This export lists the code that its models need, so it has been opened only if that is trusted.
        load = partial(rec.load_model, trust_plugins=bool(export.manifest.plugins))
        models = {
            self.job.model.names[at]: load(export.file(f"{_part_of(at)}/export.json").parent) for at in kept
        }
        return BlendExport(self, export, models, fusion._replace(weights=tuple(kept.values())))

    def _lists(self, checkpoint: Checkpoint, rows: Rows) -> tuple[Loader, Iterator[tuple[Batch, Lists]]]:
        """A source's loader, and its batches with the lists of all the models."""
        folders = [checkpoint.part(_part_of(position)) for position in range(len(self.parts))]
        models = [rec.load_model(folder, trust_plugins=bool(self.job.plugins)) for folder in folders]
        options, catalogue = {"exclude_seen": self.config.exclude_seen}, self.catalogue
        self._inputs = inputs = Inputs([model.recommending(1, **options) for model in models])
        loader, candidates = self.loader(rows), min(self.job.model.candidates, len(catalogue))

        def ask(model: ExportedModel, users: pa.Table, depth: int) -> pa.Table:
            return model.recommend(users, depth, **options)

        def with_lists() -> Iterator[tuple[Batch, Lists]]:
            with closing(loader.batches()) as batches:
                for batch in batches:
                    users = inputs.of(batch.kept_columns, _size_of(batch))
                    yield batch, Lists(models, ask, users, catalogue.index, candidates)

        return loader, with_lists()

    def _weigh_into(self, folder: Path, checkpoint: Checkpoint) -> None:
        config = self.job.model
        has_choice = self._can_choose and None in (config.weights, config.rank_offset)
        measure = self._measure_on_sample(checkpoint) if has_choice else lambda _: 0.0
        fusion = chosen_fusion(measure, len(config.models), config.weights, config.rank_offset)
        (folder / _FUSION).write_text(json.dumps(fusion._asdict()), encoding="utf-8")
        np.save(folder / POPULARITY, self.popularity)
        self.item_table.save(folder)

    def _require_same_items(self, checkpoint: Checkpoint) -> None:
        """The models filter by the table that they were exported with."""
        with TemporaryDirectory() as folder:
            self.item_table.save(Path(folder))
            if not filecmp.cmp(Path(folder, ITEM_TABLE), checkpoint.part(_PART) / ITEM_TABLE, shallow=False):
                raise RecError(
                    "this table has changed since the blend was trained",
                    where="retrieval.items",
                    remedy="Train in another model_dir, or give it to rec recommend or rec serve as --items.",
                )

    @property
    def _can_choose(self) -> bool:
        return bool(self.job.data.eval) and self.job.metrics != []

    def _measure_on_sample(self, checkpoint: Checkpoint) -> Callable[[Fusion], float]:
        """Gives the job's first metric for a fusion, on a fixed sample of `data.eval`. Higher is better."""
        logger.info("Choosing the blend's weights on data.eval.")
        (loader, batches), sample, stride = self._lists(checkpoint, "eval"), list[tuple[Batch, Lists]](), 1
        # Whenever the sample is too large, every second batch goes, so it stays spread over the source.
        for number, each in enumerate(batches):
            sample += [each] if number % stride == 0 else []
            if len(sample) > 1 and sum(_size_of(batch) for batch, _ in sample) > _MOST_ROWS_TO_CHOOSE_ON:
                sample, stride = sample[::2], 2 * stride
        metrics = metrics_of(self.job, self.create_targets()[0])
        name = metrics.names[0]

        def measure(fusion: Fusion) -> float:
            measurement = _Measurement(self, None, 0, fusion)
            for batch, lists in sample:
                measurement.add_lists(batch, lists)
            if math.isnan(value := measurement.result("eval", loader).metrics[name]):
                remedy = "Give it rows with an item to find, or set model.weights and model.rank_offset."
                raise RecError(f"{name} is undefined on these rows", where="data.eval", remedy=remedy)
            return -value if metrics.higher_is_better(name) is False else value

        return measure


def _part_of(position: int) -> str:
    return f"model-{position}"


def _size_of(batch: Batch) -> int:
    return len(batch.kept_columns or ())


def _train_into(name: str, job: Job, folder: Path) -> None:
    logger.info("Training %s, in %s", name, job.model_dir)
    export = rec.run(job).export_dir
    assert export is not None
    shutil.copytree(export, folder, dirs_exist_ok=True)


def _read_fusion(file: Path) -> Fusion:
    saved = json.loads(file.read_bytes())
    return Fusion(tuple(saved["weights"]), saved["rank_offset"])


def _described(names: Sequence[str], fusion: Fusion) -> str:
    weights = ", ".join(f"{name} {weight:.3g}" for name, weight in zip(names, fusion.weights, strict=True))
    return f"the weights are {weights}, and rank_offset is {fusion.rank_offset:g}"


class _Measurement(ListMeasurement):
    def __init__(self, task: BlendTask, popularity: Floats | None, step: int, fusion: Fusion) -> None:
        super().__init__(task, popularity, step)
        self._fusion = fusion

    def add_lists(self, batch: Batch, lists: Lists) -> None:
        k = min(self.depth, len(self.selection.table))
        item_index, _ = self.selection.best(lists.search(self._fusion), _size_of(batch), k)
        self.add(batch, [torch.from_numpy(item_index)])

    def best(
        self, batch: Batch, predictions: Sequence[torch.Tensor], seen: ItemLists | None, own: Int64s | None
    ) -> Int64s:
        return predictions[0].numpy()
