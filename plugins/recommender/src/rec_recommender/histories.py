"""What some users did before a moment, and what they did in the period after it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rec import Ragged
from rec.task import Int64s
from rec_models.counts.ranking import spread
from rec_recommender.dataset import Mask, event_arrays
from rec_recommender.profile import Profile
from rec_tools.logs import Events

_LONGEST_HISTORY = 1000
_USERS_AT_A_TIME = 512


def pair_keys(rows: NDArray[np.integer[Any]], items: NDArray[np.integer[Any]]) -> Int64s:
    """One number for each pair of a row and an item, which sorts by the row and then by the item."""
    return np.asarray(rows.astype(np.int64) << 32 | items, np.int64)


def is_among(keys: Int64s, ordered: Int64s) -> Mask:
    if not len(ordered):
        return np.zeros(len(keys), np.bool_)
    return np.asarray(ordered[np.searchsorted(ordered, keys).clip(max=len(ordered) - 1)] == keys)


def events_of(events: Events, users: Int64s) -> Events:
    """The events of each of these users, in which `user` is the position among them."""
    wanted = users.astype(events.user.dtype)  # Otherwise NumPy would convert the whole log.
    starts = np.searchsorted(events.user, wanted)
    rows, steps = spread(np.searchsorted(events.user, wanted, "right") - starts)
    return replace(events[starts[rows] + steps], user=rows.astype(np.int32))


def shows_interest(events: Events, profile: Profile) -> Mask:
    """Which events the sources learn from."""
    return events.positive | (profile.leads_show_interest & (events.weight > 0))


@dataclass(frozen=True)
class Histories:
    """A batch of users, each in a row."""

    users: Int64s
    """Each row's user index, or -1."""
    events: Events
    """Their events, by row and then by time. `user` is the row."""
    fresh: Events | None
    """Those of the events that came with the request."""
    profile: Profile

    @classmethod
    def of(cls, log: Events, users: Int64s, profile: Profile, fresh: Events | None = None) -> Self:
        events = events_of(log, users)
        if fresh is not None:
            more = event_arrays(fresh)
            events = Events(**{name: np.append(x, more[name]) for name, x in event_arrays(events).items()})
            events = events[np.lexsort((events.time, events.user))]
        return cls(users, events, fresh, profile)

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def items(self) -> Ragged[Int64s]:
        """The distinct items that each user has shown interest in, newest first."""
        return self._distinct(shows_interest(self.events, self.profile)).head(_LONGEST_HISTORY)

    @cached_property
    def seen(self) -> Ragged[Int64s]:
        """The items that `exclude_seen` leaves out. Where views lead to purchases, a viewed item stays."""
        return self._distinct(self.events.positive | (not self.profile.has_leads))

    def _distinct(self, chosen: Mask) -> Ragged[Int64s]:
        rows, items = self.events.user[chosen][::-1], self.events.item[chosen][::-1].astype(np.int64)
        newest = np.unique(pair_keys(rows, items), return_index=True)[1]
        newest = newest[np.lexsort((newest, rows[newest]))]
        return Ragged(items[newest], np.bincount(rows[newest], minlength=len(self)).astype(np.int32))


@dataclass(frozen=True)
class Period:
    """Some of the users who had a positive event in a period, and the items of those events."""

    users: Int64s
    keys: Int64s
    """The distinct `pair_keys` of a position in `users` and an item, in order."""

    @classmethod
    def of(cls, log: Events, start: float, end: float, most_users: int, seed: int) -> Self:
        """The users come in a random order, so that any run of them is a fair sample."""
        events = log[log.positive & (log.time >= start) & (log.time < end)]
        users = np.random.default_rng(seed).permutation(np.unique(events.user))[:most_users].astype(np.int64)
        events = events_of(events, users)
        return cls(users, np.unique(pair_keys(events.user, events.item)))

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, run: slice) -> "Period":
        start, stop, _ = run.indices(len(self))
        first, end = np.searchsorted(self.keys, [start << 32, stop << 32])
        return Period(self.users[run], self.keys[first:end] - (start << 32))

    def batches(self) -> Iterator["Period"]:
        return (self[at : at + _USERS_AT_A_TIME] for at in range(0, len(self), _USERS_AT_A_TIME))

    @property
    def counts(self) -> Int64s:
        """How many items each user had."""
        return np.bincount(self.keys >> 32, minlength=len(self))

    def had(self, rows: Int64s, items: Int64s) -> Mask:
        return is_among(pair_keys(rows, items), self.keys)

    def hits(self, lists: Int64s) -> Mask:
        """Which entries of each user's list, [users, k], the user had."""
        return self.had(np.arange(len(lists)).repeat(lists.shape[1]), lists.ravel()).reshape(lists.shape)
