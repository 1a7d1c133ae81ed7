"""The columns of the items that filters read, which a fresh table may replace."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec import Catalogue, Export, ReaderConfig, RecError, as_text
from rec.task import (
    Column,
    Conventions,
    Floats,
    Int64s,
    ItemIndex,
    id_keys,
    in_one_chunk,
    is_plain,
    read_table,
    suggest,
)

Mask = NDArray[np.bool_]

ITEM_TABLE = "item_table.arrow"

_STATE = "__state__"
_UNLISTED, _LISTED, _WITHDRAWN = range(3)
_NO_NUMBER = pa.array(["na", "n/a", "#n/a", "nan", "null", "none", "-", ""], pa.large_string())


@dataclass(frozen=True)
class ItemValues:
    """One column, as pairs of an item and one of its values. Values are spelt as ids are."""

    items: Int64s
    """The item of each pair, in ascending order."""
    codes: Int64s
    """The value of each pair, as its position in `words`."""
    words: pa.Array

    @cached_property
    def index(self) -> ItemIndex:
        return ItemIndex(self.words)

    @cached_property
    def has_decimal_commas(self) -> bool:
        """Whether the words are numbers such as `2,99`. A comma as in `1,299` might mark thousands."""
        words = self._present()
        are_numbers = not pc.match_substring_regex(words, r"^[+-]?\d+(,\d+)?$").false_count
        return are_numbers and bool(pc.match_substring_regex(words, r",(\d\d?|\d{4,})$").true_count)

    @cached_property
    def numbers(self) -> Floats:
        """Each word as a number, or NaN if it stands for a missing one."""
        words = self._present()
        words = pc.replace_substring(words, ",", ".") if self.has_decimal_commas else words
        return np.asarray(_cast(words, pa.float64(), "number"))

    @cached_property
    def times(self) -> NDArray[np.datetime64]:
        return np.asarray(_cast(self._present(), pa.timestamp("us"), "time without a zone"))

    def _present(self) -> pa.Array:
        """The words, with null for those that stand for a missing value."""
        words = pc.utf8_trim_whitespace(self.words)
        return pc.if_else(pc.is_in(pc.utf8_lower(words), _NO_NUMBER), None, words)


def _cast(words: pa.Array, kind: pa.DataType, noun: str) -> pa.Array:
    try:
        return words.cast(kind)
    except pa.ArrowInvalid as error:
        remedy = "Correct it in the table of items, or list the values that qualify."
        raise RecError(f"one of its values is no {noun} ({error})", remedy=remedy) from None


class ItemTable:
    """A row for each item, in the order of a model's item indices. The first column is the id."""

    def __init__(
        self,
        rows: pa.Table,
        index: ItemIndex | None = None,
        conventions: Conventions = "rec",
        *,
        is_listed: bool = False,
    ) -> None:
        """If the items come from a table, `is_listed` says so, and a later one can withdraw them."""
        self.rows = in_one_chunk(rows)
        self.ids: pa.Array = self.rows.column(0).chunk(0)
        self.id_field: str = rows.column_names[0]
        self.conventions: Conventions = index.conventions if index else conventions
        self._states = np.full(len(rows), _LISTED if is_listed else _UNLISTED, np.int8)
        self._values: dict[str, ItemValues] = {}
        if index:
            self.index = index

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def index(self) -> ItemIndex:
        return ItemIndex(self.ids, self.conventions)

    @staticmethod
    def read(source: ReaderConfig, id_field: str) -> pa.Table:
        """The columns of a table of items that filters can read. CSV gives them as text."""
        return read_table(source, [id_field])

    @classmethod
    def load(cls, export: Export, conventions: Conventions = "rec") -> "ItemTable":
        rows = pa.ipc.open_file(pa.memory_map(str(export.file(ITEM_TABLE)))).read_all()
        table = cls(rows.drop_columns(_STATE), None, conventions)
        table._states = np.asarray(rows[_STATE])
        return table

    def save(self, folder: Path) -> None:
        """Write its file into an export. Vectors and other columns that no filter can read are left out."""
        rows = self.rows.select([field.name for field in self.rows.schema if is_plain(field.type)])
        rows = rows.append_column(_STATE, pa.array(self._states))
        with pa.ipc.new_file(str(folder / ITEM_TABLE), rows.schema) as writer:
            writer.write(rows)

    def joined(self, table: pa.Table, *, add_new: bool = False) -> "ItemTable":
        """The same items, with the columns of `table` in place of their own. `add_new` appends its others.

        An item that an earlier table listed, and that this one lacks, is withdrawn.
        """
        name = self.id_field
        if name not in table.column_names:
            raise RecError(f"the items have no column {name!r}", remedy=suggest(name, table.column_names))
        fresh = Catalogue(name, table, origin="the table of items", conventions=self.conventions)
        at, new = fresh.index.find(self.ids), np.flatnonzero(self.index.find(table[name]) < 0)
        if len(new) == len(fresh):
            remedy = f"Check that {name!r} holds ids such as {self.ids[0].as_py()!r}."
            raise RecError("the table has none of the model's items", remedy=remedy)
        new = new if add_new else new[:0]
        rows = pa.concat_tables([self.rows, self.rows.take(pa.nulls(len(new), pa.int64()))])
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        taken = fresh.take(np.append(at, new))
        columns |= dict(zip(taken.column_names, taken.columns, strict=True))
        columns[name] = self._ids_with(taken[name][len(self) :]) if len(new) else self.ids
        joined = ItemTable(
            pa.table(columns), None if len(new) else self.index, self.conventions, is_listed=True
        )
        gone = np.flatnonzero(at < 0)
        joined._states[gone] = np.where(self._states[gone] == _UNLISTED, _UNLISTED, _WITHDRAWN)
        return joined

    @property
    def offered(self) -> Mask:
        """Which items have not been withdrawn."""
        return np.not_equal(self._states, _WITHDRAWN)

    def values(self, name: str) -> ItemValues:
        if name not in self._values:
            names = self.rows.column_names
            if name not in names:
                remedy = suggest(name, names) if len(names) > 1 else "Give a table of items that has it."
                raise RecError(f"the items have no column {name!r}", remedy=remedy)
            cells = Column.read(self.rows[name]).cells(None)
            words = as_text(cells.values, "rec").to_arrow().view(pa.large_string()).dictionary_encode()
            items = np.arange(len(self)).repeat(cells.lengths)
            self._values[name] = ItemValues(items, np.asarray(words.indices, np.int64), words.dictionary)
        return self._values[name]

    def _ids_with(self, new: pa.Array) -> pa.Array:
        """The ids keep their type if the new ones fit it, and else become text."""
        keys = id_keys(new, self.conventions)
        try:
            if id_keys(typed := new.cast(self.ids.type), self.conventions).equals(keys):
                return pa.concat_arrays([self.ids, typed])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
        return pa.concat_arrays([id_keys(self.ids, self.conventions), keys]).cast(pa.string())
