"""Counters as of a moment. One loop computes them for training rows, for candidates and for requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numba
import numpy as np
from numpy.typing import NDArray

import rec
from rec_tools.logs.config import Counter
from rec_tools.logs.log import Events

Indices = NDArray[np.integer[Any]]
Floats = NDArray[np.float64]
Attributes = Mapping[str, NDArray[np.int32]]
"""For each column of the item table that a counter names, the code of each item's value, or -1."""

_TOTAL, _FIRST, _LAST = range(3)


@dataclass(frozen=True)
class _Tally:
    """One pass over the events. A count or an age is one tally, and a rate is made of four."""

    by: tuple[str, ...]
    measure: int = _TOTAL
    only_positive: bool = True
    window: float = np.inf
    half_life: float = np.inf
    distinct: str | None = None
    weighted: bool = False


def _tallies(counter: Counter) -> list[_Tally]:
    """For a rate, these are its part and its whole, and then the same two over the whole log."""
    tally = _Tally(
        tuple(counter.by),
        {"first": _FIRST, "last": _LAST}.get(counter.type, _TOTAL),
        counter.events == "positive",
        counter.window or np.inf,
        counter.half_life or np.inf,
        counter.distinct,
        counter.weighted,
    )
    if counter.type == "rate":
        pair = [tally, replace(tally, only_positive=False)]
    elif counter.type == "repeat_rate":
        pair = [replace(tally, distinct="pair"), tally]
    else:
        return [tally]
    return [*pair, *(replace(each, by=()) for each in pair)]


class _Counters:
    """Counters, the distinct tallies that they need, and how to combine those."""

    def __init__(self, counters: Sequence[Counter], attributes: Attributes) -> None:
        self.names = [counter.column for counter in counters]
        for counter in counters:
            if self.names.count(counter.column) > 1:
                raise rec.RecError(f"two counters are named {counter.column!r}", remedy="Give one a name.")
            for name in set(counter.by) - {"user", "item", *attributes}:
                remedy = "Count by user, item, or columns of the item table."
                raise rec.RecError(f"a counter is by {name!r}, which is unknown", remedy=remedy)
        self.parts = [(counter, _tallies(counter)) for counter in counters]
        self.tallies = list(dict.fromkeys(tally for _, tallies in self.parts for tally in tallies))

    def combine(self, found: Mapping[_Tally, NDArray[np.float32]], count: int) -> NDArray[np.float32]:
        values = np.empty((count, len(self.parts)), np.float32)
        for column, (counter, tallies) in enumerate(self.parts):
            if len(tallies) == 1:
                values[:, column] = found[tallies[0]]
                continue
            part, whole, all_parts, all_wholes = (found[tally] for tally in tallies)
            usual = (all_parts + 1) / (all_wholes + 2)
            rate = (part + counter.smoothing * usual) / (whole + counter.smoothing)
            values[:, column] = 1 - rate if counter.type == "repeat_rate" else rate
        return values


def count_before_each(
    counters: Sequence[Counter], events: Events, attributes: Attributes
) -> NDArray[np.float32]:
    """A row for each event and a column for each counter, from the events that are strictly earlier."""
    plan = _Counters(counters, attributes)
    return plan.combine(
        _count(plan.tallies, events, attributes, events.user, events.item, events.time), len(events)
    )


class CounterState:
    """Counters as of the moment `at`, for any user and item. The index -1 stands for an unknown one.

    What does not depend on the user is counted once for each item. The rest is counted on demand from the
    user's own events, which is why fresh ones count at once.
    """

    def __init__(
        self,
        counters: Sequence[Counter],
        events: Events,
        at: float,
        attributes: Attributes,
        by_item: NDArray[np.float32],
    ) -> None:
        self._counters = _Counters(counters, attributes)
        self._personal = [tally for tally in self._counters.tallies if "user" in tally.by]
        self._shared = [tally for tally in self._counters.tallies if "user" not in tally.by]
        self._attributes, self._by_item = attributes, by_item
        self.names, self.events, self.at = self._counters.names, events, at

    @classmethod
    def as_of(
        cls,
        counters: Sequence[Counter],
        events: Events,
        at: float,
        *,
        items: int,
        attributes: Attributes | None = None,
    ) -> Self:
        """Count the events that are strictly before `at`, in a log with this many `items`."""
        state = cls(counters, events.before(at), at, attributes or {}, np.empty(0, np.float32))
        every = np.append(np.arange(items), -1)
        found = _count(state._shared, state.events, state._attributes, every, every, np.full(items + 1, at))
        state._by_item = np.array([found[tally] for tally in state._shared], np.float32).reshape(
            -1, items + 1
        )
        return state

    def values(self, users: Indices, items: Indices) -> NDArray[np.float32]:
        """A row for each pair of a user and an item, and a column for each of `names`."""
        return self._values(self.events[np.isin(self.events.user, users)], users, items)

    def values_for(self, user: int, items: Indices, fresh: Events | None = None) -> NDArray[np.float32]:
        """As `values`, for one user. The `fresh` events count in every counter by user.

        One whose time is NaN, or not before `at`, counts as having happened just before `at`.
        """
        own = self.events.of_user(user)
        if fresh is not None and len(fresh):
            fresh = replace(fresh, time=np.fmin(fresh.time, np.nextafter(self.at, -np.inf)))
            own = Events(
                **{
                    name: np.concatenate([old, getattr(fresh, name)], dtype=old.dtype, casting="unsafe")
                    for name, old in vars(own).items()
                }
            )
            own = own[np.argsort(own.time, kind="stable")]
        own = replace(own, user=np.zeros(len(own), np.int32))
        return self._values(own, np.zeros(len(items), np.int32), items)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """All that `from_arrays` needs beside the counters. It holds every user's events."""
        return {
            "at": np.array([self.at], np.float64),
            "by_item": self._by_item,
            **{f"events.{name}": values for name, values in vars(self.events).items()},
            **{f"attributes.{name}": codes for name, codes in self._attributes.items()},
        }

    @classmethod
    def from_arrays(cls, counters: Sequence[Counter], arrays: Mapping[str, NDArray[Any]]) -> Self:
        events, attributes = (
            {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
            for prefix in ("events.", "attributes.")
        )
        return cls(counters, Events(**events), float(arrays["at"][0]), attributes, arrays["by_item"])

    def _values(self, events: Events, users: Indices, items: Indices) -> NDArray[np.float32]:
        # An item that came after the log has no events and no attributes, as an unknown one has none.
        known = self._by_item.shape[1] - 1
        items = np.where(np.asarray(items) < known, items, -1).astype(np.int32)
        if (events.item >= known).any():
            events = replace(events, item=np.where(events.item < known, events.item, -1))
        times = np.full(len(items), self.at, np.float64)
        found = _count(self._personal, events, self._attributes, np.asarray(users), items, times)
        found |= zip(self._shared, self._by_item[:, items], strict=True)
        return self._counters.combine(found, len(items))


def _count(
    tallies: Sequence[_Tally],
    events: Events,
    attributes: Attributes,
    users: Indices,
    items: Indices,
    times: Floats,
) -> dict[_Tally, NDArray[np.float32]]:
    """Each tally for each row of `users`, `items` and `times`, from the events before that time."""
    found = {}
    # The sorts by key are stable, so each key's events stay in time order. They are already so for a user.
    in_time = _in_time(events.time) if any("user" not in tally.by for tally in tallies) else None
    for by in dict.fromkeys(tally.by for tally in tallies):
        event_keys, keys = _keys(by, attributes, (events.user, users), (events.item, items))
        order: Indices
        if "user" in by or in_time is None:
            order = _order_by(event_keys)
        else:
            order = in_time[_order_by(event_keys[in_time])]
        event_keys, ordered = event_keys[order], events[order]
        del order
        asked = np.lexsort((times, keys))
        keys, when = keys[asked], times[asked]
        for tally in (each for each in tallies if each.by == by):
            results = np.empty(len(keys), np.float32)
            _sweep(
                event_keys,
                ordered.time,
                ordered.positive if tally.only_positive else np.ones(len(ordered), np.bool_),
                ordered.weight if tally.weighted else np.ones(len(ordered), np.float32),
                _identities(ordered, tally),
                keys,
                when,
                tally.measure,
                float(tally.window),
                float(tally.half_life),
                results,
            )
            found[tally] = np.empty_like(results)
            found[tally][asked] = results
    return found


def _keys(
    by: Sequence[str], attributes: Attributes, users: Sequence[Indices], items: Sequence[Indices]
) -> list[NDArray[np.int64]]:
    """For the events and then for the rows, a number that is equal where all of `by` are, or else -1."""
    keys = np.zeros(len(users[0]) + len(users[1]), np.int64)
    for position, name in enumerate(by):
        codes = np.concatenate(users if name == "user" else items)
        if name not in ("user", "item"):
            codes = np.where(codes < 0, -1, attributes[name][codes])
        if position >= 2:  # A third code might not fit in 64 bits.
            keys = np.where(keys < 0, -1, np.unique(keys, return_inverse=True)[1])
        is_unknown = (keys < 0) | (codes < 0)
        keys *= int(codes.max(initial=0)) + 1
        keys += codes
        keys[is_unknown] = -1
    return [keys[: len(users[0])], keys[len(users[0]) :]]


def _in_time(times: Floats) -> NDArray[np.int32]:
    """A stable `argsort`, so that no sum depends on how a sort happened to order the events of one time."""
    order = np.argsort(times)
    moments = np.cumsum(np.diff(times[order], prepend=-np.inf) > 0)
    return (np.sort(moments << 32 | order) & 0xFFFFFFFF).astype(np.int32)


def _order_by(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """A stable `argsort`. Where a key and its position fit in one number, sorting those is much quicker."""
    if keys.max(initial=0) >= 2**31:
        return np.argsort(keys, kind="stable")
    return np.sort(keys << 32 | np.arange(len(keys))) & 0xFFFFFFFF


def _identities(events: Events, tally: _Tally) -> NDArray[np.int32]:
    """Numbers from 0 that are equal for the events of a key that count once. Empty if each counts."""
    distinct = tally.distinct
    if distinct == "pair" and {"user", "item"} & set(tally.by):
        distinct = "item" if "user" in tally.by else "user"
    if distinct is None:
        return np.empty(0, np.int32)
    if distinct in ("user", "item"):
        return (events.user if distinct == "user" else events.item) + np.int32(1)
    if distinct == "time":
        return np.cumsum(np.diff(events.time, prepend=-np.inf) != 0, dtype=np.int32)
    pairs = events.user.astype(np.int64) << 32 | events.item
    order = np.argsort(pairs)
    numbers = np.empty(len(pairs), np.int32)
    numbers[order] = np.cumsum(np.diff(pairs[order], prepend=-1) != 0, dtype=np.int32)
    return numbers


@numba.njit(nogil=True, cache=True)
def _sweep(
    event_keys: NDArray[np.int64],
    event_times: Floats,
    counts: NDArray[np.bool_],
    amounts: NDArray[np.float32],
    identities: NDArray[np.int32],
    keys: NDArray[np.int64],
    times: Floats,
    measure: int,
    window: float,
    half_life: float,
    results: NDArray[np.float32],
) -> None:
    """Walk the events and the rows together. Both are sorted by key and then by time.

    The events from `oldest` up to `end` are in the row's window. `total` is their sum as of `clock`, and
    `members` is how many of them count. `latest` holds 1 more than the last event of each identity.
    """
    latest = np.zeros(identities.max() + 1 if len(identities) else 0, np.int32)
    decay = np.log(2.0) / half_life
    oldest = end = members = 0
    total, clock, first, last = 0.0, 0.0, np.nan, np.nan
    for row in range(len(keys)):
        key, now = keys[row], times[row]
        if row == 0 or key != keys[row - 1]:
            while end < len(event_keys) and event_keys[end] < key:
                end += 1
            oldest, members, total, first, last = end, 0, 0.0, np.nan, np.nan
        while key >= 0 and end < len(event_keys) and event_keys[end] == key and event_times[end] < now:
            if counts[end]:
                last = event_times[end]
                first = last if np.isnan(first) else first
                total = amounts[end] + (total * _left(last - clock, decay) if members else 0.0)
                clock, members = last, members + 1
                if len(identities):
                    earlier = latest[identities[end]] - 1
                    latest[identities[end]] = end + 1
                    if earlier >= oldest:
                        total -= amounts[earlier] * _left(clock - event_times[earlier], decay)
                        members -= 1
            end += 1
        while oldest < end and event_times[oldest] < now - window:
            if counts[oldest] and (not len(identities) or latest[identities[oldest]] == oldest + 1):
                total -= amounts[oldest] * _left(clock - event_times[oldest], decay)
                members -= 1
            oldest += 1
        if measure == _TOTAL:
            results[row] = max(total, 0.0) * _left(now - clock, decay) if members else 0.0
        else:
            results[row] = now - (first if measure == _FIRST else last)


@numba.njit(inline="always")
def _left(age: float, decay: float) -> float:
    """What is left of an event of this age."""
    return np.exp(-age * decay) if decay else 1.0
