"""Users' events, and how they are recovered from training rows whose histories overlap."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from rec import Ragged

Indices = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]

REACH = 20
"""How many steps apart two events may lie and still count as a pair."""
_FEWEST_TO_MERGE = 1 << 21
_USER, _ITEM, _PREVIOUS, _BEFORE = range(4)


@dataclass(frozen=True)
class Events:
    """Who had which item, and after which other event. Each array has an entry for each event."""

    item_count: int
    """The size of the catalogue."""
    users: Indices
    """Users are numbered from 0."""
    items: Indices
    """The position of each event's item in the catalogue."""
    weights: Floats
    """How much each event counts. An entry of weight 0 is only the past of other events."""
    previous: Indices
    """The position of the same user's event before, or -1 where none is known."""
    times: Floats
    """When each event happened, or NaN."""

    @classmethod
    def of_log(
        cls, item_count: int, users: Indices, items: Indices, times: Floats, weights: Floats | None = None
    ) -> Self:
        """The events of a log with a row for each. A user's events at one time are put in a random order."""
        shuffled = np.random.default_rng(0).permutation(len(users))
        order = shuffled[np.lexsort((times[shuffled], users[shuffled]))]
        users = users[order]
        previous = np.where(np.diff(users, prepend=-1) == 0, np.arange(len(order)) - 1, -1)
        weights = np.ones(len(order)) if weights is None else weights[order]
        return cls(item_count, users, items[order], weights, previous, times[order])

    @property
    def are_ordered(self) -> bool:
        return bool((self.previous >= 0).any())

    def counts(self) -> Floats:
        """The total weight of each item's events."""
        return np.bincount(self.items, self.weights, self.item_count).astype(np.float64)

    def pairs(self) -> sparse.csr_array:
        """Users by items, with a 1 where the user had the item, however often."""
        counted = self.weights > 0
        shape = (self.users.max(initial=-1) + 1, self.item_count)
        had = sparse.csr_array((counted[counted], (self.users[counted], self.items[counted])), shape)
        return had.astype(np.float32)


class EventCollector:
    """Takes training rows in any order, in memory that grows with the distinct events.

    A row's own item is an event. So is an item of its history, unless another row already accounts for it.
    Histories have no times, so an event in them is recognised by its *step*: the user, the item and the item
    before. A step that a user really repeats therefore counts once, unless each repeat has its own row.
    """

    def __init__(self, item_count: int) -> None:
        self._item_count = item_count
        self._rows = 0
        self._names = [pa.array([], pa.large_binary())]
        self._name_count = 0
        # Each of these has four lines: the user, the item, the previous item, and the item before that.
        self._own = [np.empty((4, 0), np.int32)]
        self._steps = [np.empty((4, 0), np.int32)]
        self._unmerged = 0
        self._weights: list[Floats] = [np.empty(0)]
        self._times: list[Floats] = [np.empty(0)]

    def add(
        self,
        users: pa.Array | None,
        items: Indices,
        histories: Ragged[Indices] | None = None,
        weights: Floats | None = None,
        times: Floats | None = None,
    ) -> None:
        """Add rows. Histories are newest first, and an item of -1 or a row of weight 0 is no event.

        `users` holds ids as bytes, which are empty for a row that has none. By default, `times` counts the
        rows.
        """
        rows = np.arange(len(items))
        weights = np.ones(len(rows)) if weights is None else weights
        times = (self._rows + rows).astype(np.float64) if times is None else times
        is_event = (items >= 0) & (weights > 0)
        numbers = self._numbered(users, len(rows))
        if histories is None:
            histories = Ragged(items[:0], np.zeros(len(rows), np.int32))
        histories = histories.keep(histories.values >= 0)

        # A window is a row's history, oldest first, and then its item. Rows without a user cannot be matched
        # with each other, so only the part that is within reach of their item is kept.
        lengths = np.where(numbers < 0, histories.lengths.clip(max=REACH), histories.lengths) + is_event
        ends, row = lengths.cumsum(), rows.repeat(lengths)
        age = ends[row] - 1 - np.arange(len(row)) - is_event[row]
        steps = np.full((4, len(row)), -1, np.int32)
        steps[_USER] = numbers[row]
        steps[_ITEM, age >= 0] = histories.values[(histories.offsets[row] + age)[age >= 0]]
        steps[_ITEM, age < 0] = items[is_event]
        follows = row[1:] == row[:-1]
        steps[_PREVIOUS, 1:] = np.where(follows, steps[_ITEM, :-1], -1)
        steps[_BEFORE, 1:] = np.where(follows, steps[_PREVIOUS, :-1], -1)

        self._own.append(steps[:, age < 0])
        self._steps.append(steps)
        self._weights.append(weights[is_event])
        self._times.append(times[is_event])
        self._rows += len(rows)
        self._unmerged += len(row)
        if self._unmerged > max(self._steps[0].shape[1], _FEWEST_TO_MERGE):
            self._merge()

    def events(self, *, positive_histories: bool = True) -> Events:
        """Without `positive_histories`, histories only say what came before each row's own item."""
        self._merge()
        own, steps = self._own[0], self._steps[0]
        previous, is_duplicate = _link(steps, own)
        counts = ~is_duplicate & ~_have_rows(steps, own) & (steps[_USER] >= 0) & positive_histories
        users, items = np.hstack([steps[:2], own[:2]]).astype(np.int64)
        return Events(
            self._item_count,
            np.where(users < 0, self._name_count - 1 - users, users),
            items,
            np.concatenate([counts, *self._weights]),
            previous,
            np.concatenate([np.full(len(counts), np.nan), *self._times]),
        )

    def _numbered(self, users: pa.Array | None, size: int) -> Indices:
        """Each user's position in `_names`. A row without a user gets a negative number of its own."""
        nobody = -1 - self._rows - np.arange(size)
        if users is None:
            return nobody
        names = users.cast(pa.large_binary()).dictionary_encode()
        numbers = self._name_count + np.asarray(names.indices, np.int64)
        self._names.append(names.dictionary)
        self._name_count += len(names.dictionary)
        return np.where(np.asarray(pc.binary_length(users)) > 0, numbers, nobody)

    def _merge(self) -> None:
        """Give each user one number, and keep the first occurrence of each step."""
        names = pa.concat_arrays(self._names).dictionary_encode()
        own, steps = np.hstack(self._own), np.hstack(self._steps)
        for users in (own[_USER], steps[_USER]):
            users[users >= 0] = np.asarray(names.indices)[users[users >= 0]]
        codes = np.asarray(pa.array(_keys(*steps[:3])).dictionary_encode().indices)
        # Arrow numbers the keys as they first appear.
        is_first = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
        self._own, self._steps, self._unmerged = [own], [steps[:, is_first]], 0
        self._names, self._name_count = [names.dictionary], len(names.dictionary)


def _link(steps: NDArray[np.int32], own: NDArray[np.int32]) -> tuple[Indices, NDArray[np.bool_]]:
    """The step before each step and each row's item, and which steps are only the cut end of a history.

    The oldest item of a cut history looks like a user's first event. It is joined to the step that leads to
    the same item in another row, unless a row shows that the user did start with it.
    """
    keys = _keys(*steps[:3])
    previous = _find(_keys(*np.hstack([steps, own])[[_USER, _PREVIOUS, _BEFORE]]), keys)
    is_start = steps[_PREVIOUS] < 0
    starts, others = np.flatnonzero(is_start & (_find(keys, _keys(*own[:3])) < 0)), np.flatnonzero(~is_start)
    found = _find(_keys(*steps[:2, starts]), _keys(*steps[:2, others]))
    starts, twins = starts[found >= 0], others[found[found >= 0]]

    # A twin that itself follows from the start is a later repeat of the item, and would close a circle.
    sources, targets = np.concatenate([others, starts]), np.concatenate([previous[others], twins])
    graph = sparse.csr_array((np.ones(len(sources), np.bool_), (sources, targets)), (len(keys), len(keys)))
    circles = connected_components(graph, connection="strong")[1] if len(starts) else keys
    joins = circles[starts] != circles[twins]
    same = np.arange(len(keys))
    same[starts[joins]] = twins[joins]
    return np.where(previous < 0, -1, same[previous]), same != np.arange(len(keys))


def _have_rows(steps: NDArray[np.int32], own: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Which steps lead to an event that is some row's own item.

    Rows of one time share a history, but later histories list them one after another. Their steps differ
    there, so they are recognised by the user and the item alone.
    """
    _, moments, sizes = np.unique(
        _keys(*own[[_USER, _PREVIOUS, _BEFORE]]), return_inverse=True, return_counts=True
    )
    tied = own[:2, sizes[moments] > 1]
    return (_find(_keys(*steps[:3]), _keys(*own[:3])) >= 0) | (_find(_keys(*steps[:2]), _keys(*tied)) >= 0)


def _keys(*columns: NDArray[np.int32]) -> NDArray[np.uint64]:
    """A 64-bit hash of each position's values."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        keys += column.astype(np.uint64)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            keys *= np.uint64(multiplier)
            keys ^= keys >> np.uint64(31)
    return keys


def _find(keys: NDArray[np.uint64], among: NDArray[np.uint64]) -> Indices:
    """The first position of each key, or -1."""
    return np.asarray(pc.index_in(keys, pa.array(among)).fill_null(-1), np.int64)
