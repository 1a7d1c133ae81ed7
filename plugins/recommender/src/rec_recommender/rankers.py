"""The second stage: what scores candidates, and how it learns from those of a period."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from rec import ExportedModel
from rec.task import Floats, Int64s
from rec_recommender.dataset import Mask
from rec_recommender.histories import Histories, Period
from rec_recommender.jobs import PartJob, ranker_rows
from rec_recommender.measures import K, is_clearly_better, ndcg
from rec_recommender.stage import NEW, POPULAR, Candidates, Matrix, Stage

TREES, WEIGHTS, NETWORK = "trees.txt", "weights.npy", "network"

_RANK_OFFSET = 5
_WEIGHTS_TRIED = (0.001, 0.25, 1.0, 4.0)
_TREES_IF_UNSET = 200
_ROWS_FOR_A_THREAD = 400_000


@dataclass(frozen=True)
class Examples:
    """A batch of users with their candidates at the start of a period, and what they had in it."""

    users: Histories
    candidates: Candidates
    features: Matrix
    period: Period

    @classmethod
    def of(cls, stage: Stage, period: Period, candidates: int) -> Iterator["Examples"]:
        for batch in period.batches():
            users = stage.histories(batch.users)
            found = stage.candidates(users, candidates, stage.excluded(users), stage.existing)
            yield cls(users, found, stage.features(users, found), batch)

    @property
    def labels(self) -> Mask:
        return self.period.had(self.candidates.rows, self.candidates.items)

    def thinned(self, negatives: float, random: np.random.Generator) -> "Examples":
        """Keep the users who had a candidate, since only they show an order, and sample the `negatives`."""
        rows, labels = self.candidates.rows, self.labels
        kept = np.isin(rows, rows[labels])
        kept &= labels | (random.random(len(rows)) * kept.sum() < negatives * len(self.users))
        return replace(self, candidates=self.candidates[kept], features=self.features[kept])

    def lists(self, stage: Stage, scores: NDArray[Any]) -> Int64s:
        """Each user's list, from the scores of the candidates."""
        shape, excluded = (len(self.users), K), stage.excluded(self.users)
        return stage.lists(self.candidates, scores, shape, excluded, stage.existing)[0]

    def lists_of_source(self, stage: Stage, number: int) -> Int64s:
        return stage.lists_of_source(self.users, self.candidates, number, K, stage.existing)

    def quality(self, lists: Int64s) -> Floats:
        return ndcg(self.period.hits(lists), self.period.counts)


class Ranker(ABC):
    reads_features = True

    @abstractmethod
    def score(self, users: Histories, candidates: Candidates, features: Matrix) -> NDArray[Any]:
        """A score for each candidate. Higher is better."""

    def quality(self, stage: Stage, examples: Sequence[Examples]) -> Floats:
        """The NDCG of each user's list."""
        lists = (x.lists(stage, self.score(x.users, x.candidates, x.features)) for x in examples)
        return np.concatenate([x.quality(own) for x, own in zip(examples, lists, strict=True)])


@dataclass(frozen=True)
class Fusion(Ranker):
    """Adds up weight / (5 + rank) over the sources that proposed an item."""

    weights: Floats
    reads_features = False

    @classmethod
    def fit(cls, stage: Stage, examples: Sequence[Examples]) -> "Fusion":
        """Begin with one source far ahead of the rest: `popular`, unless another is clearly better."""
        weights = np.where(np.eye(len(stage.sources)), 1.0, _WEIGHTS_TRIED[0])
        starts = dict(zip(stage.sources, map(cls, weights), strict=True))
        quality = {name: start.quality(stage, examples) for name, start in starts.items() if name != NEW}
        best = max(quality, key=lambda name: quality[name].mean())
        if POPULAR in quality and not is_clearly_better(quality[best], quality[POPULAR]):
            best = POPULAR
        return starts[best].improved(stage, examples)

    def improved(self, stage: Stage, examples: Sequence[Examples]) -> "Fusion":
        """Try one weight at a time, and change it only for a clear gain."""
        best, quality = self, self.quality(stage, examples)
        for own in np.eye(len(self.weights)):
            for weight in _WEIGHTS_TRIED:
                tried = Fusion(np.where(own, weight, best.weights))
                if is_clearly_better(reached := tried.quality(stage, examples), quality):
                    best, quality = tried, reached
        return best

    def score(self, users: Histories, candidates: Candidates, features: Matrix) -> NDArray[Any]:
        return np.asarray(np.nansum(self.weights / (_RANK_OFFSET + candidates.ranks), axis=1))


class Trees(Ranker):
    """LightGBM's lambdarank, which learns the order of each user's candidates."""

    def __init__(self, path: Path) -> None:
        import lightgbm

        self._booster = lightgbm.Booster(model_file=path)

    @property
    def count(self) -> int:
        return self._booster.current_iteration()

    @staticmethod
    def fit(
        config: Any,
        examples: Sequence[Examples],
        validation: Sequence[Examples],
        are_categories: list[bool],
        count: int | None,
        seed: int,
        path: Path,
    ) -> None:
        """Grow `count` trees, or the options' number. With a `patience`, `validation` may stop them."""
        import lightgbm

        def dataset(batches: Sequence[Examples], **options: Any) -> lightgbm.Dataset:
            sizes = np.concatenate([np.bincount(each.candidates.rows) for each in batches])
            labels = np.concatenate([each.labels for each in batches])
            blocks = [each.features for each in batches if len(each.features)]
            return lightgbm.Dataset(blocks, labels, group=sizes[sizes > 0], **options)

        parameters = config.model_dump(exclude={"type", "num_trees", "patience"}) | {
            "objective": "lambdarank",
            "metric": "ndcg",
            "eval_at": [2 * K],
            "max_bin": 127,
            "seed": seed,
            "deterministic": True,
            "force_row_wise": True,
            "num_threads": _threads(sum(len(each.features) for each in examples) // _ROWS_FOR_A_THREAD),
            "verbosity": -1,
        }
        train = dataset(examples, categorical_feature=np.flatnonzero(are_categories).tolist())
        stops = not count and config.patience and any(each.labels.any() for each in validation)
        booster = lightgbm.train(
            parameters,
            train,
            count or config.num_trees or _TREES_IF_UNSET,
            valid_sets=[dataset(validation, reference=train)] if stops else None,
            callbacks=[lightgbm.early_stopping(config.patience, verbose=False)] if stops else None,
        )
        booster.save_model(path)

    def score(self, users: Histories, candidates: Candidates, features: Matrix) -> NDArray[Any]:
        if not len(features):
            return np.empty(0)
        return np.asarray(self._booster.predict(features, num_threads=_threads(len(users))))


@dataclass(frozen=True)
class Network(Ranker):
    """Any other ranking model, which a job of its own teaches whether a candidate was had."""

    model: ExportedModel

    @staticmethod
    def fit(job: PartJob, examples: Sequence[Examples], are_categories: list[bool], folder: Path) -> None:
        random, tables = np.random.default_rng(job.parent.seed), []
        for each in examples:
            rows = ranker_rows(each.features, each.candidates.items, each.users.items, each.candidates.rows)
            tables.append(rows.append_column("label", pa.array(each.labels.astype(np.int8))))
        rows = pa.concat_tables(tables)
        job.train_ranker(rows.take(random.permutation(len(rows))), are_categories, folder)

    def score(self, users: Histories, candidates: Candidates, features: Matrix) -> NDArray[Any]:
        rows = ranker_rows(features, candidates.items, users.items, candidates.rows)
        return np.asarray(self.model.predict(rows).column(0))


def _threads(useful: int) -> int:
    """On little work, threads spend longer waiting for each other than they save."""
    return max(1, min(useful, torch.get_num_threads()))
