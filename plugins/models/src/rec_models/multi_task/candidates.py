"""Ranking in which a row lists several candidates, and has a label and a score for each."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from rec import (
    Batch,
    Embedded,
    LabelRange,
    Layout,
    MultiTaskRank,
    Outcome,
    RankingTask,
    RecError,
    TaskConfig,
)
from rec.nn import Jagged
from rec.task import Lists, Target, to_arrow


class CandidateTaskConfig(TaskConfig):
    """One of a model's tasks, whose label lists a value for each candidate."""

    bitmask: Annotated[int, Field(gt=0, lt=2**63)] | None = None
    """Makes the label 1 if its value has any bit in common with this mask, and 0 otherwise."""


class CandidateRank(MultiTaskRank):
    """Scores each of a row's candidates for several tasks. `predict` gives [candidates, outputs] for each."""

    class Config(MultiTaskRank.Config):
        candidates: list[str] = Field(min_length=1)
        """The sequence features that describe a row's candidates. The length of the first one is the number
        of candidates."""
        tasks: list[CandidateTaskConfig] = []  # type: ignore[assignment]
        """The tasks that the model predicts. By default, one for each of `data.label_fields`."""

    task = "candidate_ranking"

    @classmethod
    def reads(cls, config: Any) -> list[str]:
        return list(config.candidates)

    def __init__(self, config: Any, inputs: Layout, outputs: Mapping[str, int]) -> None:
        super().__init__(config, inputs, outputs)
        for name in (name for name in config.candidates if not inputs.specs[name].is_sequence):
            remedy = "Give it a sequence_delim. A cell with one value is then one candidate."
            raise RecError(f"{name!r} is not a sequence", where="candidates", remedy=remedy)

    def candidates(self, features: Embedded) -> Jagged:
        """The features of each candidate side by side. An unknown one is scored too."""
        return features.items(self.config.candidates)


@dataclass
class _ByCandidate(Batch):
    """The labels, weights and kept columns of a batch, with a row for each candidate."""

    owners: Tensor | None = None


@dataclass(frozen=True)
class CandidateTarget(Target):
    """The loss and the metrics count candidates. Each has the weight and the columns of its row."""

    has_one_score_per_row: ClassVar[bool] = False
    candidates: str = ""
    """The sequence that says how many candidates a row has."""
    bitmask: int | None = None

    @property
    def label_range(self) -> LabelRange:
        return LabelRange(0, whole=True) if self.bitmask else super().label_range

    @property
    def rule(self) -> str:
        return "each candidate is measured" + f", by the bitmask {self.bitmask}" * bool(self.bitmask)

    @property
    def score_type(self) -> pa.DataType:
        return pa.list_(super().score_type)

    def size(self, batch: Batch) -> int:
        return int(self._counts(batch.on_host or batch).sum())

    def to_column(self, scores: Tensor, batch: Batch) -> pa.Array:
        offsets = np.concatenate([[0], self._counts(batch).numpy().cumsum()]).astype(np.int32)
        return pa.ListArray.from_arrays(to_arrow(offsets), super().to_column(scores, batch))

    def from_column(self, column: pa.Array) -> NDArray[Any]:
        return super().from_column(column.flatten())

    def labels(self, batch: Batch) -> Tensor:
        return super().labels(self._by_candidate(batch))

    def row_weights(self, batch: Batch) -> Tensor | None:
        return super().row_weights(self._by_candidate(batch))

    def total_weight(self, batch: Batch) -> float:
        return super().total_weight(self._by_candidate(batch))

    def total_loss(self, outputs: Any, batch: Batch) -> Tensor:
        return super().total_loss(outputs, self._by_candidate(batch))

    def loss_summands(self, outputs: Any, batch: Batch) -> list[Tensor]:
        return super().loss_summands(outputs, self._by_candidate(batch))

    def outcome(self, scores: Tensor, batch: Batch) -> Outcome:
        batch = self._by_candidate(batch)
        assert batch.owners is not None
        found = super().outcome(scores, batch)
        rows = batch.owners.numpy()[found.rows]
        return Outcome(rows, found.predictions, found.labels, found.columns, found.weights)

    def _counts(self, batch: Batch) -> Tensor:
        """[rows]. A tiled user's candidates count in every row."""
        name = self.candidates
        lists = (batch.sequence_dense_features | batch.sequence_key_lengths).get(name)
        lists = lists or next(ids[name] for ids in batch.sparse_features.values() if name in ids.keys())  # noqa: SIM118
        return lists.lengths().long().expand(batch.size)

    def _by_candidate(self, batch: Batch) -> _ByCandidate:
        if isinstance(batch, _ByCandidate):
            return batch
        host = batch.on_host or batch
        counts = self._counts(host)
        owners = torch.repeat_interleave(counts)

        def spread(per_row: Tensor) -> Tensor:
            return per_row.index_select(0, owners.to(per_row.device, non_blocking=True))

        labels = {}
        for name in filter(None, [self.label, self.space]):
            lists = host.jagged_labels.get(name)
            # A space may be about whole rows. Text cannot tell a list of one label from a number.
            if lists is not None or name == self.label:
                self._require_one_each(name, lists, counts)
            labels[name] = spread(batch.labels[name]) if lists is None else batch.jagged_labels[name].values()
        if self.bitmask:
            labels[self.label] = (labels[self.label].long() & self.bitmask != 0).long()
        columns = batch.kept_columns
        return _ByCandidate(
            len(owners),
            labels=labels,
            sample_weights={name: spread(weights) for name, weights in batch.sample_weights.items()},
            kept_columns=columns.take(owners.numpy())
            if columns is not None and columns.num_columns
            else None,
            owners=owners,
        )

    def _require_one_each(self, column: str, labels: Lists | None, counts: Tensor) -> None:
        lengths = torch.ones_like(counts) if labels is None else labels.lengths()
        if len(unequal := (lengths != counts).nonzero()):
            row = int(unequal[0])
            raise RecError(
                f"a row has {lengths[row]} label(s) and {counts[row]} candidate(s) in {self.candidates!r}",
                where=f"column {column!r}",
                remedy="Give a list with a label for each candidate. In text, write it as [1, 0].",
            )


class CandidateRankingTask(RankingTask):
    """Scores each of a row's candidates, and learns from lists of labels."""

    def validate(self) -> None:
        super().validate()
        model = self.job.model
        if self.job.export.network:
            what = f"{model.type} has no portable network"
            raise RecError(what, where="export.network", remedy="Remove it.")
        for config in (feature.config for feature in self.parser("predict").features):
            if config.name in model.candidates and config.sequence_length:
                raise RecError(
                    f"with a sequence_length, a row's later candidates in {config.name!r} would get no score",
                    where="model.candidates",
                    remedy="Remove it. A sequence_delim alone makes the feature a sequence.",
                )
        for index, task in enumerate(model.tasks):
            if task.bitmask and task.space == (task.label or task.name):
                what = "a label that is read by a bitmask cannot be its task's space too"
                raise RecError(what, where=f"model.tasks.{index}", remedy="Name another column.")

    def create_targets(self) -> list[Target]:
        model = self.job.model
        return [
            CandidateTarget(
                **{field.name: getattr(target, field.name) for field in fields(target)},
                candidates=model.candidates[0],
                bitmask=task.bitmask,
            )
            for target, task in zip(super().create_targets(), model.tasks, strict=True)
        ]
