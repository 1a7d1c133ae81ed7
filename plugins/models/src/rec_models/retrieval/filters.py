"""Which items a list may hold: the options `only`, `exclude`, `where` and `cap`, and their effect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, PositiveInt

from rec import Config, Plugins, RecError
from rec.task import Int64s, Kernel, validate
from rec_models.retrieval.conditions import as_ids, checked_condition, checked_values, meeting
from rec_models.retrieval.item_table import ItemTable, Mask
from rec_models.retrieval.samplers.kernels import FlagsOut, Ints, IntsOut

__all__ = ["Found", "ItemFilter", "ItemTable", "Mask", "Search", "Selection", "deepened"]

Found = tuple[Int64s, NDArray[np.float32]]
"""Item indices and their scores, both [rows, k] and best first. A short list ends in -1 and -inf."""
Search = Callable[[Int64s, int], Found]
"""From the positions of some rows, and a depth, to that many best items for each."""

_Ids = Annotated[list[Any], BeforeValidator(lambda given: checked_values(given))]
_RESULTS_AT_A_TIME = 1 << 21
_GROWTH = 4


class ItemFilter(Config):
    """The options that narrow what is recommended."""

    only: _Ids | None = None
    """Recommend only the items with these ids."""
    exclude: _Ids | None = None
    """Never recommend the items with these ids."""
    where: dict[str, Annotated[Any, BeforeValidator(checked_condition)]] | None = None
    """Recommend only the items whose columns meet these conditions, as in
    `{in_stock: true, category: [a, b], price: {max: 20}}`."""
    cap: dict[str, PositiveInt] | None = None
    """Limits how many recommended items in one list may have the same value in a column, as in
    `{category: 2}`."""

    @property
    def is_filtered(self) -> bool:
        return self.only is not None or bool(self.exclude or self.where or self.cap)


@dataclass(frozen=True)
class Selection:
    """The items that qualify, and the caps on a list of them."""

    table: ItemTable
    allowed: Mask | None = None
    """Which items qualify. None stands for all."""
    caps: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, table: ItemTable, wanted: ItemFilter | None = None) -> "Selection":
        """The items that a job's filter allows."""
        offered = table.offered
        return cls(table, None if offered.all() else offered).within(wanted)

    @property
    def is_capped(self) -> bool:
        return bool(self.caps)

    @cached_property
    def count(self) -> int:
        """How many items qualify."""
        return len(self.table) if self.allowed is None else int(np.count_nonzero(self.allowed))

    def narrowed(
        self, only: Any = None, exclude: Any = None, where: Any = None, cap: Any = None
    ) -> "Selection":
        """What a caller's options leave of this selection. They are checked here."""
        options = {"only": only, "exclude": exclude, "where": where, "cap": cap}
        if all(value is None for value in options.values()):
            return self
        return self.within(validate(ItemFilter, options, Plugins()))

    def within(self, wanted: ItemFilter | None) -> "Selection":
        if wanted is None or not wanted.is_filtered:
            return self
        table, caps = self.table, dict(self.caps)
        allowed = np.ones(len(table), np.bool_) if self.allowed is None else self.allowed.copy()
        if wanted.only is not None:
            allowed &= self._named(wanted.only)
        if wanted.exclude:
            allowed &= ~self._named(wanted.exclude)
        try:
            for name, condition in (wanted.where or {}).items():
                key = f"where.{name[:80]}"
                allowed &= meeting(condition, table.values(name), len(table))
            for name, most in (wanted.cap or {}).items():
                key = f"cap.{name[:80]}"
                table.values(name)
                caps[name] = min(most, caps.get(name, len(table)))
        except RecError as error:
            raise error.within(key) from None
        return Selection(table, None if allowed.all() else allowed, caps)

    def kept(self, item_index: Int64s) -> Mask:
        """Which entries of ranked lists, [rows, depth], qualify and fit within the caps."""
        kept = item_index >= 0 if self.allowed is None else (item_index >= 0) & self.allowed[item_index]
        if self.caps and kept.size:
            kept, (starts, groups, room) = np.ascontiguousarray(kept), self._groups
            lists = np.ascontiguousarray(item_index, np.int64).ravel()
            _apply_caps(lists, item_index.shape[1], starts, groups, room.copy(), kept.ravel())
        return kept

    def best(self, search: Search, rows: int, k: int) -> Found:
        """Each row's k best items that qualify. It is fastest if `search` gives only `allowed` items."""
        if self.allowed is None and not self.caps:
            return search(np.arange(rows), k)
        depth = _GROWTH * k if self.caps else k
        return deepened(search, self.kept, rows, k, depth, len(self.table), enough=self._longest_list)

    @cached_property
    def _longest_list(self) -> int:
        """No list can be longer, so a search that has found this many items need go no deeper."""
        lengths = [self.count]
        for name, most in self.caps.items():
            column = self.table.values(name)
            own = slice(None) if self.allowed is None else self.allowed[column.items]
            without_value = self.count - np.count_nonzero(np.diff(column.items[own], prepend=-1))
            lengths.append(int(without_value + np.bincount(column.codes[own]).clip(max=most).sum()))
        return min(lengths)

    @cached_property
    def _groups(self) -> tuple[Int64s, Int64s, Int64s]:
        """Each value of a capped column is a group: where an item's groups start, those, and their caps."""
        columns = [self.table.values(name) for name in self.caps]
        sizes = [len(column.words) for column in columns]
        items = np.concatenate([column.items for column in columns])
        groups = np.concatenate(
            [x.codes + first for x, first in zip(columns, np.cumsum([0, *sizes]), strict=False)]
        )
        starts = np.append(0, np.bincount(items, minlength=len(self.table)).cumsum())
        return starts, groups[np.argsort(items, kind="stable")], np.repeat(list(self.caps.values()), sizes)

    def _named(self, ids: list[Any]) -> Mask:
        named, found = np.zeros(len(self.table), np.bool_), self.table.index.find(as_ids(ids))
        named[found[found >= 0]] = True
        return named


def deepened(
    search: Search, keep: Callable[[Int64s], Mask], rows: int, k: int, depth: int, items: int, enough: int
) -> Found:
    """The first k entries of each list that `keep` marks, among so many `items`.

    A row with fewer than k, and fewer than `enough`, is searched again, deeper, until its list runs out.
    """
    best, best_scores = np.full((rows, k), -1, np.int64), np.full((rows, k), -np.inf, np.float32)
    short = np.arange(rows if enough else 0)
    while len(short):
        depth, again = min(depth, items), []
        step = max(1, _RESULTS_AT_A_TIME // depth)
        for some in np.split(short, range(step, len(short), step)):
            item_index, scores = search(some, depth)
            kept = keep(item_index)
            counts = kept.cumsum(axis=1)
            row, _ = at = np.nonzero(kept & (counts <= k))
            best[some[row], counts[at] - 1], best_scores[some[row], counts[at] - 1] = (
                item_index[at],
                scores[at],
            )
            has_more = item_index.shape[1] == depth < items
            again.append(some[(counts[:, -1] < min(k, enough)) & (item_index[:, -1] >= 0) & has_more])
        short, depth = np.concatenate(again), depth * _GROWTH
    return best, best_scores


@Kernel
def _apply_caps(lists: Ints, depth: int, starts: Ints, groups: Ints, room: IntsOut, kept: FlagsOut) -> None:
    """Go down each list, and unmark the items that belong to a group without room."""
    for first in range(0, len(lists), depth):
        for at in range(first, first + depth):
            if kept[at]:
                own = groups[starts[lists[at]] : starts[lists[at] + 1]]
                for group in own:
                    kept[at] &= room[group] > 0
                for group in own:
                    room[group] -= kept[at]
        for at in range(first, first + depth):
            if kept[at]:
                for group in groups[starts[lists[at]] : starts[lists[at] + 1]]:
                    room[group] += 1
