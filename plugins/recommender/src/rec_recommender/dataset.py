"""A log's users, items and settings, which a run works out once and its export keeps."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec import Catalogue, Config, RecError
from rec.task import Int64s, id_keys, in_one_chunk, suggest
from rec_models.retrieval.filters import ItemTable
from rec_recommender.config import Recommender
from rec_recommender.profile import Profile, as_numbers, describing_columns, is_text, period_starts, profile
from rec_tools.logs import Clock, Condition, Counter, Events, Log, LogConfig, default_counters

Mask = NDArray[np.bool_]

_SETTINGS = "settings.json"
_MOST_CATEGORIES = 250
_MOST_COUNTED_ATTRIBUTES = 2


class Settings(Config):
    """What the job says of the log, and what was chosen where it says nothing."""

    time: str
    time_format: str | None = None
    """The pattern of the log's times, if they needed one. A few later events may not tell it."""
    item_key: str | None
    positive: dict[str, Condition]
    weight: str | dict[str, dict[str, float]] | None
    clock: Clock
    profile: Profile
    exclude_seen: bool
    text_fields: list[str]
    attribute_fields: list[str]
    counters: list[Counter]
    moments: dict[str, float]
    """For each stage of the run, the time before which its events lie."""


@dataclass(frozen=True)
class Dataset:
    """The tables have a row for each index of a user or an item, and the id in their first column."""

    users: pa.Table
    items: pa.Table
    settings: Settings

    @classmethod
    def of(cls, log: Log, source: LogConfig, options: Recommender.Config) -> Self:
        events, found = log.events, profile(log, options.period)
        texts, attributes = describing_columns(log.items)
        if options.text_fields is not None:
            texts = options.text_fields
        if options.attribute_fields is not None:
            attributes = options.attribute_fields
        elif options.text_fields is not None:
            attributes = [name for name in attributes if name not in texts]
        check_item_columns(options, log.items.column_names)
        counted = [name for name in attributes if not pa.types.is_nested(log.items[name].type)]
        counted = [name for name in counted if name not in ("user", "item")][:_MOST_COUNTED_ATTRIBUTES]
        early, later = period_starts(events.time[events.positive].max(), found.period)
        settings = Settings(
            time=source.time,
            time_format=log.time_format,
            item_key=source.item_key,
            positive=source.positive,
            weight=source.weight,
            clock=log.clock,
            profile=found,
            exclude_seen=found.exclude_seen if options.exclude_seen is None else options.exclude_seen,
            text_fields=texts,
            attribute_fields=attributes,
            counters=default_counters(
                found.period, counted, has_negatives=not events.positive.all(), weighted=bool(source.weight)
            ),
            moments={"early": early, "later": later, "final": float(np.nextafter(events.time.max(), np.inf))},
        )
        return cls(in_one_chunk(log.users), in_one_chunk(log.items), settings)

    @classmethod
    def load(cls, folder: Path) -> Self:
        users, items = (
            pa.ipc.open_file(pa.memory_map(str(folder / f"{name}.arrow"))).read_all()
            for name in ("users", "items")
        )
        return cls(users, items, Settings.model_validate_json((folder / _SETTINGS).read_bytes()))

    def save(self, folder: Path) -> None:
        for name, table in (("users", self.users), ("items", self.items)):
            with pa.ipc.new_file(str(folder / f"{name}.arrow"), table.schema) as writer:
                writer.write(table)
        (folder / _SETTINGS).write_text(self.settings.model_dump_json(indent=2, by_alias=True), "utf-8")

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.items.column_names[0], self.items)

    @cached_property
    def listed(self) -> Mask:
        """Which items the table of items describes. Those exist before their first event."""
        listed = np.zeros(len(self.items), np.bool_)
        for column in self.items.columns[1:]:
            listed |= np.asarray(column.is_valid())
        return listed

    def item_table(self) -> ItemTable:
        """The items as filters read them."""
        if not self.listed.any():
            return ItemTable(self.items, self.catalogue.index)
        return ItemTable(self.items.select([0]), self.catalogue.index).joined(self.items.filter(self.listed))

    @cached_property
    def attribute_codes(self) -> dict[str, NDArray[np.int32]]:
        """For each column that a counter counts by, a code for each item's value, or -1."""
        names = {name for counter in self.settings.counters for name in counter.by} - {"user", "item"}
        return {name: _codes(self.items[name]) for name in sorted(names)}

    @cached_property
    def user_columns(self) -> "Columns":
        return Columns.of(self.users)

    @cached_property
    def item_columns(self) -> "Columns":
        return Columns.of(self.items)


@dataclass(frozen=True)
class Columns:
    """The columns of a joined table that a ranker can read: its numbers, and its categories as codes."""

    values: NDArray[np.float32]
    """A row for each index, and a last one of NaN for an index that the table does not know."""
    are_categories: list[bool]

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        columns, are_categories = [np.empty((len(table), 0), np.float32)], []
        for column in table.columns[1:]:
            if (numbers := as_numbers(column)) is not None:
                columns.append(numbers)
                are_categories.append(False)
            elif is_text(column) and 2 * (codes := _codes(column)).max() < np.count_nonzero(codes >= 0):
                columns.append(np.where((codes < 0) | (codes >= _MOST_CATEGORIES), np.nan, codes))
                are_categories.append(True)
        values = np.column_stack(columns).astype(np.float32)
        return cls(np.pad(values, ((0, 1), (0, 0)), constant_values=np.nan), are_categories)

    def take(self, indices: Int64s) -> NDArray[np.float32]:
        return np.asarray(self.values[indices.clip(max=len(self.values) - 1)])


def check_item_columns(options: Recommender.Config, names: list[str]) -> None:
    """Refuse an option that names a column which the items lack."""
    named = {key: getattr(options, key) or () for key in ("text_fields", "attribute_fields", "where", "cap")}
    named |= {f"sources.{at}": getattr(each, "item_columns", ()) for at, each in enumerate(options.sources)}
    for key, columns in named.items():
        for name in (name for name in columns if name not in names):
            remedy = suggest(name, names) if len(names) > 1 else "Set log.items to a table that has it."
            raise RecError(f"the items have no column {name!r}", where=f"model.{key}", remedy=remedy)


def save_arrays(folder: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """The files are numbered, because a name may come from a user's column."""
    folder.mkdir(exist_ok=True)
    (folder / "names.json").write_text(json.dumps(list(arrays)))
    for number, array in enumerate(arrays.values()):
        np.save(folder / f"{number}.npy", array, allow_pickle=False)


def load_arrays(folder: Path) -> dict[str, NDArray[Any]]:
    names = json.loads((folder / "names.json").read_text())
    return {name: np.asarray(np.load(folder / f"{at}.npy", mmap_mode="r")) for at, name in enumerate(names)}


def event_arrays(events: Events) -> dict[str, NDArray[Any]]:
    return {field.name: getattr(events, field.name) for field in fields(Events)}


def _codes(column: pa.ChunkedArray) -> NDArray[np.int32]:
    """Number a column's values from the commonest on. A missing value is -1."""
    keys = id_keys(column)
    codes = pc.if_else(pc.equal(pc.binary_length(keys), 0), None, keys).dictionary_encode().indices
    codes = np.asarray(codes.fill_null(-1))
    ranks = np.argsort(np.argsort(-np.bincount(codes[codes >= 0]), kind="stable"))
    return np.asarray(np.append(ranks, -1)[codes], np.int32)
