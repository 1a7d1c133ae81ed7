"""The jobs that a recommender writes and runs for sources and rankers which are not fitted in its process.

Their users and items are indices. Each job has a folder in the run's `parts`, so it resumes by itself.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import rec
from rec.task import Int64s, validate
from rec_models.counts.ranking import spread
from rec_recommender.config import HISTORY
from rec_recommender.dataset import Dataset
from rec_tools.logs import Events

_HISTORY_LENGTH = 50
_MOST_ROWS = 500_000
_STEPS_WANTED, _FEWEST_EPOCHS, _MOST_EPOCHS = 1500, 2, 20
_MOST_RANKER_EPOCHS = 3
_SOURCE_BATCH, _RANKER_BATCH = 256, 1024
_SOURCE_WIDTH, _RANKER_WIDTH = 64, 8
_MOST_WEIGHTS_FOR_ADAM = 2_000_000
"""On a CPU, each of Adam's steps visits the whole table of items."""
_LAZY_RATE_FACTOR = 2
"""Adam's momentum moves a rare item for many steps after its batch. A higher rate makes up for that."""
_ROWS_AT_A_TIME = 65_536
_ID: dict[str, Any] = {"type": "id", "vocab": {"min_count": 1}}


@dataclass(frozen=True)
class PartJob:
    """One model's job at one stage of a recommender's run."""

    parent: rec.Job
    model: Any
    name: str

    def check(self) -> None:
        """Refuse a mistake in the options now, since a run whose job has changed cannot resume."""
        is_source = "ranking" in self.model.component.kinds
        with self._naming_the_model():
            self._job(self._source_options(1, 1) if is_source else self._ranker_options(1, 1, [False]))

    def train_source(self, dataset: Dataset, events: Events, items: Int64s, folder: Path) -> None:
        """Learn to recommend these `items` from the events, and leave the export in `folder`."""
        # A sequential model learns every step of a history, so one row for each window is enough.
        every = _HISTORY_LENGTH if issubclass(self.model.component, rec.SequentialModel) else 1
        rows = _rows_with_histories(events, every, self.parent.seed)
        columns = dict.fromkeys(name for each in self._members for name in getattr(each, "item_columns", ()))
        self._write("train", rows)
        self._write("items", pa.table({"item": items} | {x: dataset.items[x].take(items) for x in columns}))
        self._run(self._source_options(len(rows), len(items)), folder)

    def train_ranker(self, rows: pa.Table, are_categories: list[bool], folder: Path) -> None:
        """Learn the `label` of rows that `ranker_rows` made, and leave the export in `folder`."""
        self._write("train", rows)
        self._run(self._ranker_options(len(rows), len(rows["item"].unique()), are_categories), folder)

    def clear(self) -> None:
        """Remove the job's rows and checkpoints, once the recommender has saved its export."""
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _members(self) -> list[Any]:
        """The models of a blend, or else the model itself."""
        return list(getattr(self.model, "models", [self.model]))

    @property
    def _folder(self) -> Path:
        return Path(self.parent.model_dir, "parts", self.name)

    def _path(self, name: str) -> str:
        return str(self._folder / "data" / f"{name}.parquet")

    def _source_options(self, rows: int, items: int) -> dict[str, Any]:
        columns = {"item_id_field": "item", "user_id_field": "user", "seen_field": HISTORY}
        options: dict[str, Any] = {"retrieval": columns | {"items": self._path("items")}}
        if towers := [each for each in self._members if issubclass(each.component, rec.MatchModel)]:
            options["retrieval"]["sampler"] = {
                "type": "negative",
                "num_sample": min(items, 512),
                "power": 0.5,
            }
            options["features"] = _item_features(_SOURCE_WIDTH, in_order=hasattr(towers[0], HISTORY))
            options |= self._training(rows, items * _SOURCE_WIDTH, _SOURCE_BATCH, 0.003, _MOST_EPOCHS)
        if len(self._members) > 1 and self.model.weights is None:  # This job has no rows to choose them on.
            options["model"] = {"weights": [1] * len(self._members)}
        return options

    def _ranker_options(self, rows: int, items: int, are_categories: list[bool]) -> dict[str, Any]:
        number = {"type": "raw", "boundaries": {"quantiles": 32}}
        features: list[dict[str, Any]] = [
            {"name": f"f{at}", "embedding_dim": 8, **(_ID if is_category else number)}
            for at, is_category in enumerate(are_categories)
        ]
        features += _item_features(_RANKER_WIDTH, in_order=bool(getattr(self.model, "sequences", ())))
        has_loop = issubclass(self.model.component, rec.BaseModel)
        weights = items * _RANKER_WIDTH
        loop = self._training(rows, weights, _RANKER_BATCH, 0.002, _MOST_RANKER_EPOCHS) if has_loop else {}
        return _merged({"data": {"label_fields": ["label"]}, "features": features}, loop)

    def _training(
        self, rows: int, weights: int, batch_size: int, rate: float, most_epochs: int
    ) -> dict[str, Any]:
        """`weights` is the size of the table of items."""
        epochs = int(np.clip(_STEPS_WANTED * batch_size // rows, _FEWEST_EPOCHS, most_epochs))
        dense = sparse = {"type": "adam", "lr": rate}
        # The user's own keys were checked against adam, and must mean the same for any number of items.
        own = self.parent.model.jobs.get(self.model.type, {}).get("train")
        is_users_choice = isinstance(own, Mapping) and own.keys() & {"sparse_optimizer", "sharding"}
        if weights > _MOST_WEIGHTS_FOR_ADAM and not is_users_choice:
            sparse = {"type": "lazy_adam", "lr": rate * _LAZY_RATE_FACTOR}
        train = {"num_epochs": epochs, "dense_optimizer": dense, "sparse_optimizer": sparse}
        return {"data": {"batch_size": batch_size}, "train": train}

    def _job(self, options: Mapping[str, Any]) -> rec.Job:
        parent = self.parent
        shared = {
            "model_dir": str(self._folder / "run"),
            "plugins": parent.plugins,
            "seed": parent.seed,
            "data": {"train": self._path("train")},
            "model": self.model.model_dump(by_alias=True),
            "train": {"report": False},
        }
        given = parent.model.jobs.get(self.model.type, {})
        job: rec.Job = validate(rec.Job, _merged(_merged(shared, options), given), parent.registry)
        return job

    def _write(self, name: str, rows: pa.Table) -> None:
        path = Path(self._path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with rec.open_writer(str(path), rows.schema) as writer:
            for batch in rows.to_batches(_ROWS_AT_A_TIME):
                writer.write(batch)

    def _run(self, options: Mapping[str, Any], folder: Path) -> None:
        with self._naming_the_model():
            result = rec.run(self._job(options))
        assert result.export_dir
        shutil.copytree(result.export_dir, folder, dirs_exist_ok=True)

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except rec.RecError as error:
            raise rec.RecError(f"the job of {self.model.type} failed: {error}", where="model") from None


def ranker_rows(features: Any, items: Int64s, histories: rec.Ragged[Int64s], rows: Int64s) -> pa.Table:
    """A row for each candidate. A missing number is given a value below all the others."""
    recent = histories.head(_HISTORY_LENGTH // 5)
    columns = {f"f{at}": np.nan_to_num(column, nan=-1e9) for at, column in enumerate(features.T)}
    lists = pa.LargeListArray.from_arrays(recent.offsets, recent.values)
    return pa.table({**columns, "item": items, HISTORY: lists.take(rows)})


def _item_features(width: int, *, in_order: bool) -> list[dict[str, Any]]:
    """The item, and the user's earlier items, which share its table."""
    item = _ID | {"name": "item", "expression": "item:item", "embedding_name": "item", "embedding_dim": width}
    shape = {"sequence_length": _HISTORY_LENGTH} if in_order else {"pooling": "mean"}
    return [item, item | shape | {"name": HISTORY, "expression": f"user:{HISTORY}"}]


def _rows_with_histories(events: Events, every: int, seed: int) -> pa.Table:
    """A row for each user's last event and every so many before it, with the earlier items, newest first."""
    counts = np.bincount(events.user)
    earlier = spread(counts)[1]
    chosen = np.flatnonzero((counts[events.user] - 1 - earlier) % every == 0)
    newest = chosen[np.argsort(events.time[chosen], kind="stable")[-_MOST_ROWS:]]
    chosen = np.random.default_rng(seed).permutation(newest)
    lengths = earlier[chosen].clip(max=_HISTORY_LENGTH)
    rows, steps = spread(lengths)
    items = events.item.astype(np.int64)
    histories = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), items[chosen[rows] - 1 - steps])
    return pa.table({"user": events.user[chosen].astype(np.int64), "item": items[chosen], HISTORY: histories})


def _merged(options: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `others` over the options, block by block. A block that names its `type` is taken whole."""
    merged = dict(options)
    for key, value in others.items():
        is_block = isinstance(value, Mapping) and "type" not in value and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if is_block else value
    return merged
