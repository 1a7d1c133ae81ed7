"""A retrieval model's tables and layers together: from a batch to vectors, and from those to the loss."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from rec import (
    BASE_DATA_GROUP,
    NEG_DATA_GROUP,
    Batch,
    DataParser,
    Embedded,
    MatchModel,
    RecError,
    SequentialModel,
)
from rec.nn import Jagged
from rec.task import Block, Head, KeyedVectors, Lists, Network, Outputs, Target
from rec_models.retrieval.softmax import Masks, Softmax, log_partition

_ITEMS_AT_A_TIME = 16384


@dataclass(frozen=True)
class Comparison:
    """A training batch's queries, each with its own item and its negatives. A query is a user at one time."""

    queries: Tensor
    """[queries, dim], divided by the temperature."""
    own: Tensor
    """[queries]: the logit of each one's own item."""
    hard: Tensor | None
    """[queries, n]: the logits of its hard negatives, padded with -inf."""
    negatives: Tensor
    """[negatives, dim]: the vectors of those that all queries share."""
    log_q: Tensor
    masks: Masks

    def logits(self) -> Tensor:
        """[queries, 1 + negatives], with the own item first."""
        shared = torch.addmm(-self.log_q, self.queries, self.negatives.T)
        self.masks.apply(shared, slice(None))
        return torch.cat([self.own.unsqueeze(1), *([] if self.hard is None else [self.hard]), shared], dim=1)

    def softmax_loss(self, weights: Tensor) -> Tensor:
        """The weighted sum of `Softmax.per_row`, in a fraction of the time and memory."""
        own = (
            self.own
            if self.hard is None
            else torch.cat([self.own.unsqueeze(1), self.hard], dim=1).logsumexp(1)
        )
        return (
            log_partition(self.queries, self.negatives, self.log_q, own, weights, self.masks)
            - weights @ self.own
        )


@dataclass(frozen=True)
class MatchTarget(Target):
    """A row's own item. The label is optional, and a row whose label is 0 or less counts for nothing."""

    history: str | None = None
    """The sequence whose items a sequential model may predict too."""
    is_sampled: bool = False

    @property
    def default_metrics(self) -> tuple[str, ...]:
        return self.loss.default_metrics or Softmax.default_metrics

    def qualify(self, name: str) -> str:
        return f"sampled_{name}" if self.is_sampled and name != "score" else name

    def total_weight(self, batch: Batch) -> float:
        weights = self.row_weights(batch)
        if self.history and batch.candidates and batch.candidates.learns_history:
            # A row with an empty history still has its own item to predict.
            weights = weights * batch.sparse_features[BASE_DATA_GROUP][self.history].lengths().clamp(min=1)
        return float(weights.sum())

    def total_loss(self, outputs: Comparison, batch: Batch) -> Tensor:
        weights = self.row_weights(batch)[outputs.masks.rows]
        if type(self.loss) is Softmax:
            return outputs.softmax_loss(weights)
        losses = self.loss.per_row(outputs.logits(), torch.zeros_like(outputs.masks.rows))
        if losses.shape != weights.shape:
            raise RecError(
                f"per_row gave shape {list(losses.shape)} for {len(weights)} queries",
                where=type(self.loss).__name__,
                remedy="Return one number for each row of the logits, which are [queries, 1 + negatives].",
            )
        return weights @ losses

    def row_weights(self, batch: Batch) -> Tensor:
        assert batch.candidates is not None
        weights, is_known = super().row_weights(batch), batch.candidates.item_index[: batch.size] >= 0
        return is_known.to(torch.float32) if weights is None else weights * is_known


class MatchHead(Head):
    """Runs both towers. Its output for a training batch is a `Comparison`."""

    model: MatchModel

    def forward(self, batch: Batch, pending: Sequence[Any]) -> Outputs:
        looked_up, model, candidates = self.arrived(pending), self.model, batch.candidates
        users = self.side(batch, looked_up, BASE_DATA_GROUP, batch.size)
        count = len(candidates.item_index) if candidates else batch.size
        with self.in_training_precision():
            item_inputs = model.item_inputs(self.side(batch, looked_up, NEG_DATA_GROUP, count))
            items = self.item_vectors(item_inputs)
            rows, step_ids = torch.arange(batch.size, device=items.device), None
            if isinstance(model, SequentialModel) and candidates and candidates.learns_history:
                history, step_ids = model.steps(users), model.step_ids(users)
                queries, rows = self._finished(model.states(history)), history.owners
                is_newest = history.positions == 0
                newer = self.item_vectors(history.values).roll(1, 0)
                targets = torch.where(is_newest.unsqueeze(1), items[rows], newer)
                per_row = Jagged(queries, history.lengths).first() if model.has_loss_terms else None
            else:
                interests, targets = self.user_vectors(users), items[: batch.size]
                is_newest = torch.ones_like(rows, dtype=torch.bool)
                queries = self.queries(users, interests, targets)
                per_row = interests.squeeze(1)
        self._require_one_width(queries, items)
        own = item_inputs[: batch.size].split([self.layout.width(name) for name in model.item_groups], dim=1)
        weights = self.targets[0].row_weights(batch) if candidates and model.has_loss_terms else None
        features = users.with_labels(weights, **dict(zip(model.item_groups, own, strict=True)))
        vectors = per_row, items[: batch.size]
        if not candidates:  # A blank batch needs only something that depends on both towers.
            return Outputs([queries.sum() + items.sum()], features, vectors)
        queries = queries.float() / model.temperature
        comparison = self._compare(batch, queries, targets, items, rows, is_newest, step_ids)
        return Outputs([comparison], features, vectors)

    def user_vectors(self, features: Embedded) -> Tensor:
        vectors = self._finished(self.model.user_vectors(features))
        return vectors if vectors.ndim == 3 else vectors.unsqueeze(1)

    def item_vectors(self, items: Tensor) -> Tensor:
        return self._finished(self.model.item_vectors(items))

    def queries(self, features: Embedded, interests: Tensor, items: Tensor) -> Tensor:
        return interests[:, 0] if interests.shape[1] == 1 else self.model.queries(features, interests, items)

    def side(self, batch: Batch, looked_up: Sequence[Any], group: str, rows: int) -> Embedded:
        """One data group's features, less the rows that padded it to the other's size."""
        own = replace(
            batch,
            size=rows,
            dense_features={key: part for key, part in batch.dense_features.items() if key == group},
            sequence_dense_features=batch.dense_sequences(group),
        )
        names = set(ids.keys()) if (ids := batch.sparse_features.get(group)) is not None else set()
        parts = [_narrowed(result, names, rows) for result in looked_up]
        return Embedded(self.layout, own, parts, self.model)

    def _finished(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors.float(), dim=-1) if self.model.is_cosine else vectors.float()

    def _compare(
        self,
        batch: Batch,
        queries: Tensor,
        targets: Tensor,
        items: Tensor,
        rows: Tensor,
        is_newest: Tensor,
        step_ids: Tensor | None,
    ) -> Comparison:
        candidates, hard = batch.candidates, batch.hard_neg_indices
        assert candidates is not None
        first_hard = len(items) - (0 if hard is None else len(hard))
        shared = slice(first_hard - len(candidates.log_q), first_hard)
        logits = None
        if hard is not None and len(hard):
            # Hard negatives go with a row's own item, not with those of its history.
            newest = queries.new_zeros(batch.size, queries.shape[1]).index_add(
                0, rows, queries * is_newest.unsqueeze(1)
            )
            logits = queries.new_full((batch.size, candidates.most_hard), -torch.inf)
            logits[hard[:, 0], hard[:, 1]] = (newest[hard[:, 0]] * items[first_hard:]).sum(1)
            logits = logits[rows].masked_fill(~is_newest.unsqueeze(1), -torch.inf)
        of_items, of_targets = candidates.item_index, candidates.item_index[rows]
        if step_ids is not None:
            # A history's items are known only by their rows in the table.
            of_items = _first_ids(batch.sparse_features[NEG_DATA_GROUP][self.layout.groups["item"][0]])
            of_targets = torch.where(is_newest, of_items[rows], step_ids.roll(1))
        masks = Masks(of_targets, of_items[shared], candidates.excluded, rows)
        return Comparison(queries, (queries * targets).sum(1), logits, items[shared], candidates.log_q, masks)

    def _require_one_width(self, users: Tensor, items: Tensor) -> None:
        if users.shape[-1] != items.shape[-1]:
            raise RecError(
                f"a user's vector has {users.shape[-1]} numbers, and an item's has {items.shape[-1]}",
                where=type(self.model).__name__,
                remedy="End both towers in the same width.",
            )


class MatchNetwork(Network):
    """Vectors are such that a score is their dot product, or with several interests the largest."""

    head_class = MatchHead
    head: MatchHead

    def user_vectors(self, batch: Batch) -> Tensor:
        """[rows, interests, dim], for a batch of `TowerParser.users`."""
        return self.head.user_vectors(self._side(batch, BASE_DATA_GROUP))

    def item_vectors(self, batch: Batch) -> Tensor:
        """[rows, dim], for a batch of `TowerParser.items`."""
        return self.head.item_vectors(self.head.model.item_inputs(self._side(batch, NEG_DATA_GROUP)))

    def for_metrics(self, batch: Batch) -> list[Tensor]:
        return [self.user_vectors(batch)]

    def predictions(self, batch: Batch) -> list[Tensor]:
        """The score of each row's user and item."""
        head, batch = self.head, self.id_maps.remap(batch)
        features = Embedded(head.layout, batch, head.arrived(self.lookups(batch)), head.model)
        items = head.item_vectors(head.model.item_inputs(features))
        return [(head.queries(features, head.user_vectors(features), items) * items).sum(1)]

    def _side(self, batch: Batch, group: str) -> Embedded:
        batch = self.id_maps.remap(batch)
        return self.head.side(batch, self.head.arrived(self.lookups(batch)), group, batch.size)


def _narrowed(result: Any, names: Collection[str], rows: int) -> Any:
    if isinstance(result, Block):  # It holds features of one data group, and no padding.
        return result if result.names[0] in names else {}
    keys = [key for key in result.keys() if key in names]  # noqa: SIM118
    if not isinstance(result, dict) and keys:
        parts = result.to_dict()
        sums = [parts[key][:rows] for key in keys]
        return KeyedVectors(keys, [part.shape[1] for part in sums], torch.cat(sums, dim=1))
    return {key: Lists(result[key].values(), lengths=result[key].lengths()[:rows]) for key in keys}


def _first_ids(ids: Lists) -> Tensor:
    """Of each row, or -1."""
    return functional.pad(ids.values(), (0, 1))[ids.offsets()[:-1]].masked_fill(ids.lengths() == 0, -1)


@torch.no_grad()
def catalogue_vectors(
    network: MatchNetwork, parser: DataParser, items: pa.Table, device: torch.device
) -> Tensor:
    """[items, dim]. With sharded tables, every rank must call this."""
    vectors = torch.empty(0)
    for start in range(0, len(items), _ITEMS_AT_A_TIME):
        try:
            batch = parser.to_batch(parser.parse(items.slice(start, _ITEMS_AT_A_TIME)))
        except RecError as error:
            raise error.within("retrieval.items") from None
        part = network.item_vectors(batch.to(device))
        vectors = vectors if start else part.new_empty(len(items), part.shape[1])
        vectors[start : start + len(part)] = part
    return vectors
