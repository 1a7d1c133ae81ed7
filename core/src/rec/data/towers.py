"""Parsers for the two towers of a retrieval model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from rec.config.base import ComponentConfig
from rec.features.engine.sides import Side, Sides
from rec.parsing.batch import BASE_DATA_GROUP, CROSS_NEG_DATA_GROUP, NEG_DATA_GROUP, Batch
from rec.parsing.blank import blank_batch
from rec.parsing.parser import Columns, DataParser

DATA_GROUPS: dict[Side, str] = {
    "user": BASE_DATA_GROUP,
    "item": NEG_DATA_GROUP,
    "cross": CROSS_NEG_DATA_GROUP,
}
_OF_ROWS = ("label_fields", "label_ranges", "sample_weight_fields")


class SideParser(DataParser):
    """Some of a job's features, from only the columns that they need."""

    def __init__(self, sides: Sides, names: Sequence[str], side: Side, **options: Any) -> None:
        super().__init__([feature.config for feature in sides.needed_by(names)], **options)
        # A feature of another side may be among those that these read.
        self._hidden = tuple(f"{spec.name}." for spec in self.specs if spec.name not in names)
        self.specs = [spec for spec in self.specs if spec.name in names]
        self._collator = self._collator.narrowed(self.specs, DATA_GROUPS[side])
        self._absent: Batch | None = None

    def stand_in_for(self, blank: Batch) -> None:
        """Add the other tower's blank ids to each batch, as sharded tables must be sent every feature."""
        self._absent = blank

    def parse(self, columns: Columns) -> dict[str, torch.Tensor]:
        return {
            key: value for key, value in super().parse(columns).items() if not key.startswith(self._hidden)
        }

    def to_batch(self, tensors: Mapping[str, torch.Tensor]) -> Batch:
        batch = super().to_batch(tensors)
        if self._absent:
            batch.sparse_features = self._absent.sparse_features | batch.sparse_features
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
        names = {side: [name for name in side_of if side_of[name] == side] for side in DATA_GROUPS}
        self.users = SideParser(self.sides, names["user"], "user", **options)
        self.items = SideParser(self.sides, names["item"], "item", **unlabelled)
        self.pairs = SideParser(self.sides, names["cross"], "cross", **unlabelled) if names["cross"] else None
        """Of the features that cross user and item."""
        self.item_columns = list(
            dict.fromkeys([*self.items.columns, *self.sides.columns(names["cross"], "item")])
        )
        blank_user = blank_batch(SideParser(self.sides, names["user"], "user", **unlabelled))
        blank_item = blank_batch(self.items)
        self.blank = side_by_side(blank_user, blank_item)
        self.users.stand_in_for(blank_item)
        self.items.stand_in_for(blank_user)


def side_by_side(rows: Batch, other: Batch, group: str = NEG_DATA_GROUP) -> Batch:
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
