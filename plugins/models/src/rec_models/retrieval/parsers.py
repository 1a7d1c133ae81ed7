"""The parsers of the two towers, and that of training rows, which adds each row's negatives."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from rec import (
    BASE_DATA_GROUP,
    CROSS_NEG_DATA_GROUP,
    NEG_DATA_GROUP,
    BaseSampler,
    Batch,
    Catalogue,
    ComponentConfig,
    DataParser,
    Negatives,
    RecError,
)
from rec.task import (
    SAMPLE_MASK,
    SAMPLE_SEED,
    Candidates,
    Columns,
    Int64s,
    PartialParser,
    Side,
    Sides,
    blank_batch,
)
from rec_models.retrieval.config import RetrievalConfig
from rec_models.retrieval.several_items import item_by_item

logger = logging.getLogger(__name__)


_DATA_GROUPS: dict[Side, str] = {
    "user": BASE_DATA_GROUP,
    "item": NEG_DATA_GROUP,
    "cross": CROSS_NEG_DATA_GROUP,
}
_OF_ROWS = ("label_fields", "label_ranges", "sample_weight_fields")


class SideParser(PartialParser):
    """Parses the features of one tower."""

    other_tower: Batch | None = None
    """The other tower's blank ids. Each batch gets them, as sharded tables must be sent every feature."""

    def to_batch(self, tensors: Mapping[str, torch.Tensor]) -> Batch:
        batch = super().to_batch(tensors)
        if self.other_tower:
            batch.sparse_features = self.other_tower.sparse_features | batch.sparse_features
        return batch


class TowerParser(DataParser):
    """Parses rows that hold a user and an item. `users` and `items` each parse one of them alone."""

    def __init__(
        self, features: Sequence[ComponentConfig], side_of: Mapping[str, Side], **options: Any
    ) -> None:
        super().__init__(features, **options)
        self.sides = Sides(self.features, self.engine.fg_mode)
        options.pop("input_tile", None)
        unlabelled = {key: value for key, value in options.items() if key not in _OF_ROWS}
        names = {side: [name for name in side_of if side_of[name] == side] for side in _DATA_GROUPS}

        def parser_of(side: Side, options: dict[str, Any]) -> SideParser:
            return SideParser(self.sides, names[side], _DATA_GROUPS[side], **options)

        self.users, self.items = parser_of("user", options), parser_of("item", unlabelled)
        self.pairs = parser_of("cross", unlabelled) if names["cross"] else None
        """The parser of the features that cross user and item."""
        self.item_columns = list(
            dict.fromkeys([*self.items.columns, *self.sides.columns(names["cross"], "item")])
        )
        has_labels = self.label_fields or self.sample_weight_fields
        blank_user = blank_batch(parser_of("user", unlabelled) if has_labels else self.users)
        blank_item = blank_batch(self.items)
        self.blank = _with_group(blank_user, blank_item)
        self.users.other_tower, self.items.other_tower = blank_item, blank_user


class SamplingParser(TowerParser):
    """Parses training rows. Items' features come from the catalogue, by default those of a row's item too.

    Otherwise the model could tell a row's item from its negatives by where the features came from.
    """

    takes_seed = True

    def __init__(
        self,
        features: Sequence[ComponentConfig],
        side_of: Mapping[str, Side],
        config: RetrievalConfig,
        catalogue: Catalogue,
        sampler: BaseSampler | None,
        *,
        learns_history: bool,
        warns: bool,
        **options: Any,
    ) -> None:
        """It `warns` of the first row whose item is unknown, unless such rows have been counted already."""
        super().__init__(features, side_of, **options)
        self._config, self._catalogue = config, catalogue
        self._sampler, self._learns_history = sampler, learns_history
        # The shares are counted here, before workers are forked.
        is_corrected = config.softmax == "in_batch" and config.log_q
        self._shares = catalogue.counts.clip(min=1) / max(1, catalogue.counts.sum()) if is_corrected else None
        self._user_field = config.user_id_field if config.sampler and config.sampler.needs_user else None
        self._paired = [name for name in (self.pairs or self.items).columns if name not in self.item_columns]
        self._own_columns = self.item_columns if config.own_item_features == "row" else []
        ids = [config.item_id_field, *filter(None, [self._user_field]), *self._paired, *self._own_columns]
        self.columns = list(dict.fromkeys([*self.users.columns, *ids]))
        self.text_columns = {*self.users.text_columns, *ids}
        keys = {config.item_id_field, self._user_field, *(self._own_columns if config.several_items else ())}
        self.number_columns = self.number_columns.intersection(self.columns) - keys
        self._has_warned = not warns

    def parse(self, columns: Columns) -> dict[str, torch.Tensor]:
        rows, has_items = self._with_one_item_each(pa.table(columns).combine_chunks())
        names = rows.column_names
        rng = np.random.default_rng(rows[SAMPLE_SEED][0].as_py() if SAMPLE_SEED in names else None)
        own = self._find(rows[self._config.item_id_field])
        drawn = self._draw(own, rows[self._user_field].chunk(0) if self._user_field else None, rng)
        hard, hard_rows = (np.empty(0, np.int64) if x is None else x for x in (drawn.hard, drawn.hard_rows))
        item_index = np.concatenate([own, drawn.shared, hard])
        items = self._catalogue.take(item_index)
        if SAMPLE_MASK in names or self._config.negative_sample_mask_prob:
            mask = rng.random(len(item_index)) < self._config.negative_sample_mask_prob
            mask[: len(own)] = rows[SAMPLE_MASK] if SAMPLE_MASK in names else False
            items = items.append_column(SAMPLE_MASK, pa.array(mask))

        tensors = self.users.parse(rows) | self._parse_items(rows, items)
        if self.pairs:
            of_user, of_item = _pairs(len(own), len(drawn.shared), hard_rows)
            users = {name: rows[name].take(of_user) for name in self._paired}
            tensors |= self.pairs.parse(
                {name: items[name].take(of_item) for name in items.column_names} | users
            )
        arrays = {
            "item_index": self._identities(item_index, len(own)),
            "log_q": self._log_q(own, drawn.shared),
            "excluded": drawn.excluded,
        }
        if not has_items:
            arrays["item_index"] = item_index
        if drawn.hard is not None:
            ranks = np.arange(len(hard_rows)) - np.searchsorted(hard_rows, hard_rows)
            arrays["hard"] = np.stack([hard_rows, ranks], axis=1)
        return tensors | {f"__{key}__": torch.from_numpy(x) for key, x in arrays.items() if x is not None}

    def to_batch(self, tensors: Mapping[str, torch.Tensor]) -> Batch:
        batch = _with_group(self.users.to_batch(tensors), self.items.to_batch(tensors))
        if self.pairs:
            batch = _with_group(batch, self.pairs.to_batch(tensors), CROSS_NEG_DATA_GROUP)
        hard = batch.hard_neg_indices = tensors.get("__hard__")
        batch.candidates = Candidates(
            tensors["__item_index__"],
            tensors["__log_q__"],
            tensors.get("__excluded__"),
            self._learns_history,
            most_hard=int(hard[:, 1].max()) + 1 if hard is not None and len(hard) else 0,
        )
        return batch

    def _parse_items(self, rows: pa.Table, items: pa.RecordBatch) -> dict[str, torch.Tensor]:
        """`items` begins with the rows' own. Rows and catalogue may give one column different types."""
        if not self._own_columns:
            return self.items.parse(items)
        own = self.items.parse(rows)
        return _end_to_end(own, self.items.parse(items.slice(len(rows)))) if len(items) > len(rows) else own

    def _identities(self, item_index: Int64s, rows: int) -> Int64s:
        """Equal numbers mask a negative, and -1 leaves a row out. So an item may get a number of its own."""
        is_apart = np.arange(len(item_index)) < rows
        is_known = (item_index >= 0) | bool(self._own_columns)
        is_apart &= is_known & ((item_index < 0) | (not self._config.mask_own_item))
        return np.where(is_apart, len(self._catalogue) + np.arange(len(item_index)), item_index)

    def _with_one_item_each(self, rows: pa.Table) -> tuple[pa.Table, bool]:
        """Also whether they list any item. A batch needs a row, so otherwise one has its item missing."""
        if not (self._config.several_items and len(rows)):
            return rows, True
        if len(singles := item_by_item(rows.to_batches()[0], self._config, self._own_columns)):
            return pa.table(singles), True
        missing = dict.fromkeys([self._config.item_id_field, *self._own_columns], pa.nulls(1, pa.string()))
        return pa.table({name: rows[name][:1] for name in rows.column_names} | missing), False

    def _find(self, ids: pa.ChunkedArray) -> Int64s:
        field = self._config.item_id_field
        if pa.types.is_nested(ids.type):
            remedy = "Give each training row one item, or set retrieval.several_items."
            raise RecError("it holds lists", where=f"column {field!r}", remedy=remedy)
        item_index: Int64s = self._catalogue.index.find(ids)
        if not (self._has_warned or self._own_columns) and item_index.min(initial=0) < 0:
            self._has_warned = True
            logger.warning(
                "Training rows whose %s is not in the catalogue, such as %r, are left out of the loss.",
                field,
                ids[int(item_index.argmin())].as_py(),
            )
        return item_index

    def _draw(self, own: Int64s, users: pa.Array | None, rng: np.random.Generator) -> Negatives:
        if self._sampler:
            return self._sampler.sample(own, users, rng)
        return Negatives(np.arange(len(self._catalogue) if self._config.softmax == "full" else 0))

    def _log_q(self, own: Int64s, shared: Int64s) -> NDArray[np.float32]:
        negatives = np.concatenate([own, shared]) if self._config.softmax == "in_batch" else shared
        known, expected = negatives.clip(min=0), np.ones(len(negatives))
        if self._config.log_q and self._config.softmax != "full":
            expected = self._sampler.expected_counts(known) if self._sampler else np.zeros(len(known))
            if self._shares is not None:
                expected = expected + len(own) * self._shares[known]
        # An item that only its row describes is a negative once.
        return np.where(negatives < 0, 0 if self._own_columns else np.inf, np.log(expected)).astype(
            np.float32
        )


def _end_to_end(*parts: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors of several parses as those of one."""
    joined = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        found = [part[key] for part in parts if key in part]
        if key.endswith(".weights"):  # Where no weight is given, each is 1.
            values = f"{key.removesuffix('.weights')}.values"
            found = [part.get(key, torch.ones(len(part[values]))) for part in parts]
        joined[key] = (
            torch.cat(found) if found[0].ndim else torch.stack(found).sum()
        )  # One number is a count.
    return joined


def _pairs(rows: int, shared: int, hard_rows: Int64s) -> tuple[Int64s, Int64s]:
    """Each row with its own item, then each row with all shared negatives, then the hard pairs."""
    each, after = np.arange(rows), np.arange(rows, rows + shared + len(hard_rows))
    return (
        np.concatenate([each, each.repeat(shared), hard_rows]),
        np.concatenate([each, np.tile(after[:shared], rows), after[shared:]]),
    )


def _with_group(rows: Batch, other: Batch, group: str = NEG_DATA_GROUP) -> Batch:
    """`rows`, with one data group from `other`."""

    def of_group(parts: Mapping[str, Any]) -> dict[str, Any]:
        return {group: parts[group]} if group in parts else {}

    return replace(
        rows,
        dense_features=rows.dense_features | of_group(other.dense_features),
        sparse_features=rows.sparse_features | of_group(other.sparse_features),
        sequence_names=rows.sequence_names | of_group(other.sequence_names),
        sequence_dense_features=rows.sequence_dense_features | other.sequence_dense_features,
        sequence_key_lengths=rows.sequence_key_lengths | other.sequence_key_lengths,
        out_of_range=rows.out_of_range | other.out_of_range,
        missing=rows.missing | other.missing,
        unknown=rows.unknown | other.unknown,
    )
