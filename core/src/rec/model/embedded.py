"""A batch after its look-ups, arranged in the model's groups."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rec.embedding.tables import Block, Table
from rec.errors import RecError
from rec.model.histories import aligned_with, needs_aligning
from rec.model.layout import GroupKind, Layout
from rec.model.number_vectors import layer_name
from rec.nn.jagged import Jagged
from rec.parsing.batch import Batch
from rec.parsing.containers import KeyedVectors, Lists

if TYPE_CHECKING:
    from rec.model.base import BaseModel


class _Span(NamedTuple):
    """Where a feature lies: `block[:, start:stop]`, of a block [rows, n, width]."""

    block: Tensor
    start: int
    stop: int


class Embedded:
    """The embedded features of a batch, as a model receives them.

    `features["deep"]` is the tensor of the group `deep`, in the shape that its `GroupKind` gives.
    Neighbouring features of one shape are kept as one block, because splitting and joining them feature by
    feature would take a large part of a step.
    """

    def __init__(
        self, layout: Layout, batch: Batch, looked_up: Sequence[Any], model: "BaseModel | None" = None
    ) -> None:
        """`model` has the layers that encode histories, give numbers vectors and drop features."""
        self._dropouts = {each.group: each for each in model.group_dropouts.values()} if model else {}
        self._dropped: dict[str, Tensor] = {}
        self._layout = layout
        self._batch = batch
        self._shows_labels = False
        self._given_groups: Mapping[str, Tensor] = {}
        self._row_weights: Tensor | None = None
        self._tables = {spec.name: table for table in layout.tables for spec in table.features}
        self._vectors: dict[str, _Span] = {}
        self._first_order: dict[str, _Span] = {}
        self._sequences = {
            name: Jagged(self._with_flags([name], items.values(), name), items.lengths())
            for name, items in batch.sequence_dense_features.items()
        }
        for group, dense in batch.dense_features.items():
            numbers = self._with_flags(dense.keys(), dense.values(), group)
            self._add_numbers(dense.keys(), numbers, model.number_vectors if model else {})
        for result in looked_up:
            if isinstance(result, dict):
                self._add_items(result)
            elif isinstance(result, Block):
                self._add_gathered(result)
            else:
                self._add_sums(result)
        if host := batch.on_host:
            item_lists = host.sequence_dense_features | host.sequence_key_lengths
            for name, items in self._sequences.items():
                lists = item_lists.get(name) or _ids_in(host, name)
                items.host_lengths = lists.lengths()[: len(items.lengths)]
        encoders = model.sequence_encoders if model else ()
        for (name, sequence), encoder in zip(layout.sequences.items(), encoders, strict=True):
            if sequence.history[0] not in self._sequences:
                continue  # It is the other tower's.
            encoded = encoder(
                self.flat(sequence.query), self.history(sequence.history).head(sequence.max_length)
            )
            self._vectors[name] = _Span(encoded.unsqueeze(1), 0, 1)

    def __getitem__(self, group: str) -> Tensor:
        if group in self._given_groups:
            return self._given_groups[group]
        if group not in self._dropouts:
            return self._group(group)
        if group not in self._dropped:  # A model that reads a group twice must miss the same features.
            self._dropped[group] = self._dropouts[group](self._group(group))
        return self._dropped[group]

    def flat(self, features: Sequence[str]) -> Tensor:
        """Concatenate these features to [rows, width]. A sequence contributes the mean of its items."""
        if not features:
            return self.tensors()[0].new_zeros(self._batch.size, 0)
        spans = (self._vectors.get(name) or self._mean_of(name) for name in features)
        return _join([part.flatten(1) for part in _slices(spans)])

    def history(self, features: Sequence[str]) -> Jagged:
        """Join parallel sequences into one history, with each item's vectors concatenated.

        Unknown items are left out.
        """
        return self._without_unknown(features, self.items(features, self._layout.lead_of(features)))

    def items(self, features: Sequence[str], lead: str | None = None) -> Jagged:
        """Like `history`, but with unknown items too.

        The sequence `lead`, or else the first, defines the items.
        """
        first = self._items_of(lead := lead or features[0])
        parts = [
            first.values if name == lead else self._beside(first, lead, name, self._sequences[name])
            for name in features
        ]
        return first.with_values(_join(parts))

    def history_ids(self, features: Sequence[str]) -> Jagged:
        """The id of each item of `history`, [items, 1], taken from the first feature that has ids."""
        ids = self._item_ids(self._layout.lead_of(features), self._batch)
        return self._without_unknown(features, self._in_each_row(ids))

    def ids(self, feature: str) -> Jagged:
        """Each row's ids in this feature, as rows of its table: [ids, 1]. A row may have none, or several."""
        if not any(feature in ids.keys() for ids in self._batch.sparse_features.values()):  # noqa: SIM118
            raise RecError(
                f"the model asks for the ids of {feature!r}, and its batch has none",
                where="model",
                remedy="Name a feature that has a table, and that is in one of the model's groups.",
            )
        ids = self._ids(feature)
        values, lengths = ids.values().unsqueeze(1), ids.lengths()
        if (per_item := self._batch.sequence_key_lengths.get(feature)) is not None:
            lengths = Jagged(per_item.values().unsqueeze(1), per_item.lengths()).sum()[:, 0].to(lengths.dtype)
        if lengths.shape[0] > (rows := self._batch.size):  # Sampled items follow the rows' own.
            count = _ids_in(self._batch.on_host or self._batch, feature).lengths()[:rows].sum()
            values, lengths = values[: int(count)], lengths[:rows]
        return self._in_each_row(Jagged(values, lengths))

    @property
    def labels(self) -> Mapping[str, Tensor]:
        """[rows] for each of `data.label_fields`. Only a model's `loss_terms` may read them."""
        return self._labelled_batch().labels

    @property
    def sample_weights(self) -> Mapping[str, Tensor]:
        """[rows] for each of `data.sample_weight_fields`. Only a model's `loss_terms` may read them."""
        return self._labelled_batch().sample_weights

    @property
    def row_weights(self) -> Tensor:
        """[rows]: how much each row counts in a retrieval job's loss, and otherwise 1. For `loss_terms`."""
        rows = self._labelled_batch().size
        return self.tensors()[0].new_ones(rows) if self._row_weights is None else self._row_weights

    def with_labels(self, row_weights: Tensor | None = None, /, **groups: Tensor) -> "Embedded":
        """The same features as `loss_terms` is given them. `groups` are any that were embedded apart."""
        labelled = copy.copy(self)
        labelled._shows_labels, labelled._given_groups, labelled._row_weights = True, groups, row_weights
        return labelled

    def tensors(self) -> list[Tensor]:
        """The distinct tensors that hold the features' vectors."""
        blocks = {id(span.block): span.block for span in self._vectors.values()}
        return [*blocks.values(), *(items.values for items in self._sequences.values())]

    def _group(self, group: str) -> Tensor:
        names = self._layout.groups[group]
        match self._layout.kinds[group]:
            case GroupKind.FIELDS:
                return _join(_slices(self._vectors[name] for name in names))
            case GroupKind.FIRST_ORDER:
                return _join(_slices(self._first_order[name] for name in names))
            case _:
                return self.flat(names)

    def _labelled_batch(self) -> Batch:
        if not self._shows_labels:
            raise RecError(
                "the model reads its batch's labels or weights while it predicts, when they are not known",
                where="model",
                remedy="Read them in the model's loss_terms.",
            )
        return self._batch

    def _without_unknown(self, features: Sequence[str], items: Jagged) -> Jagged:
        """An item is named by the first feature with ids, and by the one with the largest table."""
        specs, lead = self._layout.specs, self._layout.lead_of(features)
        tables = {name: embedding for name in features if (embedding := specs[name].embedding)}
        largest = max(tables, key=lambda name: tables[name].rows, default=lead)
        if largest in tables and tables[largest].spare_rows:  # There a missing value looks unknown too.
            largest = lead
        # The items that are kept decide shapes, so they are found on the host.
        marks, host = [], self._batch.on_host or self._batch
        for name in (name for name in dict.fromkeys([lead, largest]) if specs[name].skips_unknown):
            ids = self._item_ids(name, host)
            if tables[name].zch:  # Its ids become rows only on the device.
                ids = ids.with_values(self._ids(name).values().unsqueeze(1).cpu())
            known = Jagged(ids.values.ne(tables[name].unknown_row or 0).float(), ids.lengths)
            if (ids_per_item := host.sequence_key_lengths.get(name)) is not None:
                known = Jagged(Jagged(known.values, ids_per_item.values()).sum(), ids_per_item.lengths())
            unknown = Jagged((known.values == 0).float(), known.lengths)
            marks.append(self._beside(items.on_host(), lead, name, unknown)[:, 0])
        if not marks:
            return items
        is_known = torch.stack(marks).sum(0) == 0
        return items if not torch.compiler.is_exporting() and is_known.all() else items.keep(is_known)

    def _item_ids(self, sequence: str, batch: Batch) -> Jagged:
        ids, rows = _ids_in(batch, sequence), self._sequences[sequence].lengths.shape[0]
        host_lengths = _ids_in(batch.on_host, sequence).lengths()[:rows] if batch.on_host else None
        return Jagged(ids.values().unsqueeze(1), ids.lengths()[:rows], host_lengths)

    def _beside(self, first: Jagged, first_name: str, name: str, items: Jagged) -> Tensor:
        """A vector of `items` for each item of `first`."""
        items = self._in_each_row(items)
        if name == first_name or not needs_aligning(first, items, (first_name, name)):
            return items.values
        return aligned_with(first, items, is_flagged=self._layout.specs[name].marks_missing)

    def _items_of(self, feature: str) -> Jagged:
        return self._in_each_row(self._sequences[feature])

    def _in_each_row(self, items: Jagged) -> Jagged:
        """A tiled user's one history, repeated."""
        if items.lengths.shape[0] == (rows := self._batch.size):
            return items
        host_lengths = None if items.host_lengths is None else items.host_lengths.expand(rows)
        return Jagged(items.values.repeat(rows, 1), items.lengths.expand(rows), host_lengths)

    def _mean_of(self, sequence: str) -> _Span:
        return _Span(self.history([sequence]).mean().unsqueeze(1), 0, 1)

    def _with_flags(self, names: Sequence[str], values: Tensor, key: str) -> Tensor:
        """Dense features' numbers, and after those of each that `marks_missing`, 1 where it is missing."""
        specs, width = [self._layout.specs[name] for name in names], values.shape[1]
        if not any(spec.marks_missing for spec in specs):
            return values
        columns: list[int] = []
        for spec, start in zip(specs, accumulate((x.value_dim for x in specs), initial=0), strict=False):
            columns += [*range(start, start + spec.value_dim), *[width + start] * spec.marks_missing]
        if torch.compiler.is_exporting():  # A portable network takes the parser's NaN.
            missing = values.isnan()
            both = torch.cat([values.masked_fill(missing, 0), missing.to(values.dtype)], dim=1)
        elif key in self._batch.missing:
            both = torch.cat([values, self._batch.missing[key].to(values.dtype)], dim=1)
        else:
            both = functional.pad(values, (0, width))
        return both.index_select(1, torch.tensor(columns).to(values.device, non_blocking=True))

    def _for_each_row(self, block: Tensor) -> Tensor:
        """A tiled user's one row, seen as many."""
        return block if block.shape[0] == self._batch.size else block.expand(self._batch.size, -1, -1)

    def _add_numbers(self, names: Sequence[str], numbers: Tensor, layers: Any) -> None:
        block, start = self._for_each_row(numbers.unsqueeze(2)), 0
        for spec in (self._layout.specs[name] for name in names):
            stop = start + spec.dense_width
            if spec.number_vector and (key := layer_name(spec.name)) in layers:
                vectors = layers[key](numbers[:, start:stop]).float()
                self._vectors[spec.name] = _Span(self._for_each_row(vectors.unsqueeze(1)), 0, 1)
            else:
                self._vectors[spec.name] = _Span(block, start, stop)
            start = stop

    def _add_sums(self, sums: KeyedVectors) -> None:
        def shape(name: str) -> tuple[int, int, bool]:
            return self._tables[name].dim, self._tables[name].first_order, self._takes_mean(name)

        runs = [list(run) for _, run in groupby(sums.keys(), shape)]
        widths = [len(names) * self._tables[names[0]].width for names in runs]
        parts = sums.values().split(widths, dim=1) if len(runs) > 1 else [sums.values()]
        for names, part in zip(runs, parts, strict=True):
            block = part.unflatten(1, (len(names), -1))
            if self._takes_mean(names[0]):
                block = block / self._divisors(names)
            self._add_block(names, block, self._tables[names[0]])

    def _add_gathered(self, block: Block) -> None:
        parts = [block.vectors, block.first_order]
        if self._takes_mean(block.names[0]):
            divisors = self._divisors(block.names)
            parts = [part / divisors for part in parts]
        self._add_spans(block.names, *parts)

    def _divisors(self, names: Sequence[str]) -> Tensor:
        """[rows, features, 1]: what the mean of each bag divides by."""
        return torch.stack([self._divisor(name) for name in names], dim=1).unsqueeze(2)

    def _divisor(self, feature: str) -> Tensor:
        ids, spec = self._ids(feature), self._layout.specs[feature]
        if spec.is_weighted and spec.embedding and spec.embedding.pooling == "weighted_mean":
            # The small term is TorchRec's, and keeps an empty bag at zero.
            return Jagged(ids.weights().unsqueeze(1), ids.lengths()).sum()[:, 0] + 1e-6
        return ids.lengths().clamp(min=1)

    def _add_items(self, by_feature: Mapping[str, Lists]) -> None:
        for name, looked_up in by_feature.items():
            table, spec = self._tables[name], self._layout.specs[name]
            ids = Jagged(looked_up.values(), looked_up.lengths())
            if not spec.is_sequence:
                block = ids.sum(self._ids(name).weights() if spec.is_weighted else None).unsqueeze(1)
                self._add_block(
                    [name], block / self._divisors([name]) if self._takes_mean(name) else block, table
                )
                continue
            pool = Jagged.mean if self._takes_mean(name) else Jagged.sum
            vectors = ids.values[:, : table.dim]
            if (ids_per_item := self._batch.sequence_key_lengths.get(name)) is None:
                self._sequences[name] = Jagged(vectors, ids.lengths)
            else:
                items = pool(Jagged(vectors, ids_per_item.values()))
                self._sequences[name] = Jagged(items, ids_per_item.lengths())

    def _add_block(self, names: Sequence[str], block: Tensor, table: Table) -> None:
        vectors = first_order = block
        if table.width > table.dim:
            padding = table.width - table.dim - table.first_order
            vectors, first_order, _ = block.split([table.dim, table.first_order, padding], dim=2)
            vectors = vectors.contiguous()
        self._add_spans(names, vectors, first_order)

    def _add_spans(self, names: Sequence[str], vectors: Tensor, first_order: Tensor) -> None:
        vectors, first_order = self._for_each_row(vectors), self._for_each_row(first_order)
        for index, name in enumerate(names):
            self._vectors[name] = _Span(vectors, index, index + 1)
            self._first_order[name] = _Span(first_order, index, index + 1)

    def _takes_mean(self, feature: str) -> bool:
        embedding = self._layout.specs[feature].embedding
        return embedding is not None and embedding.pooling != "sum"

    def _ids(self, feature: str) -> Lists:
        return _ids_in(self._batch, feature)


def _ids_in(batch: Batch, feature: str) -> Lists:
    return next(ids[feature] for ids in batch.sparse_features.values() if feature in ids.keys())  # noqa: SIM118


def _slices(spans: Iterable[_Span]) -> list[Tensor]:
    merged: list[_Span] = []
    for span in spans:
        if merged and merged[-1].block is span.block and merged[-1].stop == span.start:
            merged[-1] = _Span(span.block, merged[-1].start, span.stop)
        else:
            merged.append(span)
    return [
        block if stop - start == block.shape[1] else block[:, start:stop] for block, start, stop in merged
    ]


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
