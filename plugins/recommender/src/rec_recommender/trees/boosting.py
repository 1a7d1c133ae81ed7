"""LightGBM (Ke et al., 2017) on a ranking job's features: the model, its task and its export."""

import logging
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from rec import (
    Batch,
    Checkpoint,
    ComponentConfig,
    DataParser,
    Evaluation,
    Export,
    ExportedModel,
    FeatureTask,
    Model,
    Query,
    RecError,
    Run,
    World,
)
from rec.task import Measurement, Results, Rows, to_arrow, usable_memory
from rec_recommender.trees.columns import IdCounts, Matrix, TreeColumns, cells_of

if TYPE_CHECKING:  # Importing it takes about a second, which a job that only loads need not wait for.
    import lightgbm

logger = logging.getLogger("rec.models")

_PART, _TREES, _COLUMNS = "model", "trees.txt", "columns.npz"
_OBJECTIVES = {"binary_cross_entropy": "binary", "softmax_cross_entropy": "multiclass", "l2": "regression"}
_WATCHED = {"binary": "cross_entropy", "multiclass": "multi_logloss", "regression": "l2"}
_TREES_WITH_EVAL, _TREES_WITHOUT_EVAL = 2000, 200
_TREES_BETWEEN_LINES = 100
_BYTES_PER_CELL, _BYTES_PER_OUTPUT = 6, 48
"""A cell is a float32 and its bin. An output has a label, a weight, a score and two derivatives."""


class LightGBM(Model):
    """Gradient-boosted trees from LightGBM.

    The job's loss selects binary classification, multi-class classification or regression.
    """

    task = "boosting"

    class Config(ComponentConfig):
        """How the trees grow. But for `num_trees` and `patience`, the names are LightGBM's."""

        num_trees: PositiveInt | None = None
        """The most boosting rounds. By default, 2,000 with early stopping and 200 without."""
        patience: PositiveInt | None = 50
        """Stop after this many rounds that do not lower the loss on `data.eval`, and keep the best round.
        With `null`, training does not stop early, and `data.eval` is only measured."""
        learning_rate: float = Field(0.05, gt=0, le=1)
        """The factor by which each tree's contribution is multiplied."""
        num_leaves: int = Field(31, ge=2, le=131_072)
        """The most leaves in a tree."""
        min_data_in_leaf: int = Field(20, ge=1, lt=2**31)
        """The fewest rows in a leaf."""
        feature_fraction: float = Field(1.0, gt=0, le=1)
        """The share of the columns that each tree may split on."""
        lambda_l2: float = Field(0.0, ge=0, allow_inf_nan=False)
        """The L2 penalty on the leaves' values."""
        cat_smooth: float = Field(10.0, ge=0, allow_inf_nan=False)
        """Smooths rare categories towards the mean. Raise it for features with many ids."""

    @classmethod
    def search_space(cls, config: Config) -> dict[str, Any]:
        return {
            "learning_rate": {"low": 0.02, "high": 0.2, "log": True},
            "num_leaves": {"low": 7, "high": 255, "log": True},
            "min_data_in_leaf": {"low": 5, "high": 500, "log": True},
            "feature_fraction": {"low": 0.4, "high": 1.0},
            "lambda_l2": {"low": 0.01, "high": 100.0, "log": True},
            "cat_smooth": {"low": 1.0, "high": 200.0, "log": True},
        }


class _Examples(NamedTuple):
    blocks: list[Matrix]
    labels: NDArray[Any]
    weights: NDArray[Any] | None


class BoostingTask(FeatureTask):
    """Trains `lightgbm`. It reads the training rows twice: to count their ids, and to load them."""

    def validate(self) -> None:
        job, name = self.job, self.job.model.type
        try:
            super().validate()
        except RecError as error:
            if str(error.where).startswith("train.") and "no effect" in error.what:
                error.remedy = "Trees take their options under `model`. Remove it, or override with train={}."
            raise
        if job.loss.type not in _OBJECTIVES:
            remedy = f"Choose one of {', '.join(_OBJECTIVES)}."
            raise RecError(f"{name} cannot learn with {job.loss.type}", where="loss", remedy=remedy)
        for key, is_set in {
            "loss.label_smoothing": getattr(job.loss, "label_smoothing", 0),
            "data.shuffle": job.data.shuffle,
            "data.drop_remainder": job.data.drop_remainder,
        }.items():
            if is_set:
                raise RecError(f"this has no effect on {name}", where=key, remedy="Remove it.")
        if not job.data.eval and job.model.patience not in (None, LightGBM.Config().patience):
            raise RecError("this needs rows to evaluate on", where="model.patience", remedy="Set data.eval.")
        if job.data.train.is_endless:
            remedy = "Read the source only up to its current end."
            raise RecError(f"{name} needs all its rows at once", where="data.train", remedy=remedy)

    @property
    def learns_from_eval(self) -> bool:
        return bool(self.job.data.eval and self.job.model.patience)

    @property
    def shuffles(self) -> bool:
        return False

    def prepare(self, world: World = World(), **options: Any) -> None:  # noqa: B008
        """Trees see only the order of numbers, so large ones need no scaling."""
        options["scale"] = False
        super().prepare(world, **options)

    def fit(self, run: Run) -> None:
        # Encoded rows go with what was fitted when they were encoded. Raw ones may have changed since.
        self.prepare(save=True, anew=self.job.data.fg_mode in ("dag", "normal"))
        run.part(_PART, self._fit_into)

    def evaluate(self, checkpoint: Checkpoint, rows: Literal["eval", "test"], world: World) -> Evaluation:
        trees, loader = (
            _Trees(self.parser("predict"), checkpoint.part(_PART).joinpath),
            self.loader(rows, world),
        )
        measurement = Measurement(self.job, self.create_targets(), checkpoint.step)
        with closing(loader.batches()) as batches:
            for batch in batches:
                measurement.add(batch, [torch.from_numpy(trees.scores(batch))])
        return measurement.result(rows, loader)

    def export(self, checkpoint: Checkpoint, folder: Path) -> None:
        shutil.copytree(checkpoint.part(_PART), folder, dirs_exist_ok=True)

    def open(self, export: Export) -> ExportedModel:
        return _TreeExport(self, export)

    def _fit_into(self, folder: Path) -> None:
        columns, count = self._learn_columns()
        self._require_room(count, columns.width)
        train = self._read("train", columns, 0)
        valid = self._read("eval", columns, count) if self.learns_from_eval else None
        booster = self._boost(train, valid, columns.categories)
        if not booster.feature_importance().any():
            logger.warning("No tree found a split, so every row gets the same score. Are there enough rows?")
        (folder / _TREES).write_text(booster.model_to_string(), encoding="utf-8")
        columns.save(folder / _COLUMNS)

    def _learn_columns(self) -> tuple[TreeColumns, int]:
        """The columns, and the number of training rows."""
        parser = self.parser("predict")
        counts, rows = IdCounts(parser), 0
        least_width = counts.columns().width
        with closing(self.loader("train").batches()) as batches:
            for batch in batches:
                counts.add(batch)
                self._require_room(rows := rows + batch.size, least_width)
        return counts.columns(), rows

    def _require_room(self, rows: int, width: int) -> None:
        row_bytes = width * _BYTES_PER_CELL + self.create_targets()[0].loss.outputs * _BYTES_PER_OUTPUT
        if rows > (most := usable_memory() // 2 // row_bytes):
            raise RecError(
                f"{self.job.model.type} holds its rows in memory, and half of this machine's has room for "
                f"{most:,} rows of {width:,} columns, but there are at least {rows:,}",
                where="data.train",
                remedy="Use fewer rows or features, or a network such as deepfm, which streams its rows.",
            )

    def _read(self, rows: Rows, columns: TreeColumns, rows_held: int) -> _Examples:
        (target,), blocks, labels, weights = self.create_targets(), [], [], []
        with closing(self.loader(rows).batches()) as batches:
            for batch in batches:
                self._require_room(rows_held := rows_held + batch.size, columns.width)
                blocks.append(columns(batch))
                labels.append(target.labels(batch).float())
                weights += [] if (own := target.sample_weights(batch)) is None else [own]
        if not blocks:
            raise RecError("the source has no rows", where=f"data.{rows}", remedy="Point it at data.")
        if not weights:
            return _Examples(blocks, torch.cat(labels).numpy(), None)
        if not (mean := torch.cat(weights).mean()):
            remedy = "Give some rows a weight above 0."
            raise RecError("every sample weight is 0", where=f"data.{rows}", remedy=remedy)
        # The penalties and the least weight of a leaf suit weights around 1, whatever the column's unit.
        return _Examples(blocks, torch.cat(labels).numpy(), (torch.cat(weights) / mean).numpy())

    def _boost(self, train: _Examples, valid: _Examples | None, categories: list[int]) -> "lightgbm.Booster":
        import lightgbm

        config, objective = self.job.model, _OBJECTIVES[self.job.loss.type]
        has_soft_labels = objective == "binary" and not np.isin(train.labels, (0, 1)).all()
        options = config.model_dump(exclude={"type", "num_trees", "patience"}) | {
            "objective": "cross_entropy" if has_soft_labels else objective,
            "metric": _WATCHED[objective],
            "num_class": self.create_targets()[0].loss.outputs,
            "seed": self.job.seed % 2**31,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": torch.get_num_threads(),
            "verbosity": -1,
        }
        logger.info("Growing trees on %s rows.", f"{len(train.labels):,}")
        rows = lightgbm.Dataset(
            train.blocks, train.labels, weight=train.weights, categorical_feature=categories
        )
        watched = [rows.create_valid(valid.blocks, valid.labels, valid.weights)] if valid else []
        callbacks: list[Callable[..., None]] = [_log_progress]
        if valid:
            callbacks.append(lightgbm.early_stopping(config.patience, verbose=False))
        rounds = config.num_trees or (_TREES_WITH_EVAL if valid else _TREES_WITHOUT_EVAL)
        booster = lightgbm.train(options, rows, rounds, watched, callbacks=callbacks)
        if valid:
            logger.info("The loss on data.eval was lowest after round %d.", booster.best_iteration)
        return booster


def _log_progress(state: "lightgbm.callback.CallbackEnv") -> None:
    if (done := state.iteration + 1) % _TREES_BETWEEN_LINES == 0:
        losses = "".join(f"  eval loss {result[2]:.4f}" for result in state.evaluation_result_list or ())
        logger.info("round %d%s", done, losses)


class _Trees:
    """Saved trees, with the columns that they read."""

    def __init__(self, parser: DataParser, file: Callable[[str], Path]) -> None:
        import lightgbm

        self._columns = TreeColumns.load(parser, file(_COLUMNS))
        self._booster = lightgbm.Booster(model_str=file(_TREES).read_text(encoding="utf-8"))

    def scores(self, batch: Batch) -> Matrix:
        """[rows], or [rows, classes]."""
        scores = self._booster.predict(self._columns(batch), num_threads=torch.get_num_threads())
        return np.asarray(scores, np.float32)


class _TreeExport(ExportedModel):
    def __init__(self, task: BoostingTask, export: Export) -> None:
        super().__init__(task.job, export, task.fitted)
        parser, self.targets = task.parser("predict", export.input_tile), task.create_targets()
        has_classes = self.targets[0].loss.kind == "classes"
        self.schema = pa.schema([("score", pa.list_(pa.float32()) if has_classes else pa.float32())])
        self._trees, self._scoring = _Trees(parser, export.file), Query(parser, self.schema, self._score)
        self._tables = {spec.name: spec.embedding for spec in parser.specs if spec.embedding}

    def scoring(self) -> Query:
        return self._scoring

    def count_unknown(self, batch: Batch) -> dict[str, tuple[int, int]]:
        counts = {}
        for name, cells in cells_of(batch):
            if (table := self._tables.get(name)) and len(cells.values):
                unknown = batch.out_of_range.get(name, 0) + batch.unknown.get(name, 0)
                if not table.spare_rows:  # A spare row is also that of missing values.
                    unknown = max(unknown, int(np.count_nonzero(cells.values == table.unknown_row)))
                counts[name] = unknown, len(cells.values)
        return counts

    def _score(self, batch: Batch, columns: Any) -> Results:
        return None, pa.record_batch([to_arrow(self._trees.scores(batch))], self.schema)
