"""Training rows of every shape give back the events that they were made from."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import rec
from rec_models.counts import events as events_module
from rec_models.counts.events import EventCollector, Events

ITEMS = 40


def distinct_sequences():
    rng = np.random.default_rng(0)
    return {f"u{user}": rng.permutation(ITEMS)[: rng.integers(2, 30)].tolist() for user in range(25)}


def windows(sequences, length, every=1, first=0):
    """Each user's rows, in time order."""
    return [
        (user, items[at], items[max(at - length, 0) : at][::-1])
        for user, items in sequences.items()
        for at in sorted(range(len(items) - 1, first - 1, -every))
    ]


def collected(rows, batch=7, weights=None, **options):
    collector = EventCollector(ITEMS)
    for start in range(0, len(rows), batch):
        users, items, histories = zip(*rows[start : start + batch], strict=True)
        values = np.array([item for history in histories for item in history], np.int64)
        collector.add(
            pa.array(users),
            np.array(items),
            rec.Ragged(values, np.array([len(history) for history in histories], np.int32)),
            None if weights is None else np.array(weights[start : start + batch], float),
        )
    return collector.events(**options)


def pasts(events):
    """Each event that counts, as all that led to it and then its item."""
    found = Counter()
    for event in np.flatnonzero(events.weights):
        past, at = [], event
        while at >= 0:
            assert events.users[at] == events.users[event]
            assert len(past) < len(events.items)
            past.insert(0, int(events.items[at]))
            at = events.previous[at]
        found[tuple(past)] += events.weights[event]
    return found


def prefixes(sequences):
    return Counter(tuple(items[: at + 1]) for items in sequences.values() for at in range(len(items)))


@pytest.mark.parametrize("order", ["oldest first", "newest first", "shuffled"])
@pytest.mark.parametrize(
    ("length", "every", "first"),
    [(99, 1, 0), (99, 1, 1), (99, 99, 1), (5, 1, 0), (5, 5, 1), (5, 3, 1), (1, 1, 0)],
)
def test_overlapping_histories_give_each_event_once_with_its_whole_past(
    length, every, first, order, monkeypatch
):
    monkeypatch.setattr(events_module, "_FEWEST_TO_MERGE", 50)
    sequences = distinct_sequences()
    rows = windows(sequences, length, every, first)
    if order == "newest first":
        rows.reverse()
    if order == "shuffled":
        rows = [rows[at] for at in np.random.default_rng(1).permutation(len(rows))]
    assert pasts(collected(rows)) == prefixes(sequences)


@pytest.mark.parametrize(("length", "every"), [(99, 1), (99, 99), (3, 1), (3, 3)])
def test_an_item_that_a_user_has_again_is_another_event(length, every):
    sequences = {"u": [0, 1, 0, 2, 2, 3, 1, 4, 0], "v": [5, 6, 5]}
    events = collected(windows(sequences, length, every))
    assert events.counts()[:7].tolist() == [3, 2, 2, 1, 1, 2, 1]
    assert {past[-2:] for past in pasts(events)} == {past[-2:] for past in prefixes(sequences)}
    assert events.pairs().sum(axis=0)[:7].tolist() == [1] * 7


@pytest.mark.parametrize("step", [1, -1])
def test_heavy_repeats_are_counted_exactly_where_each_has_its_row(step):
    rng = np.random.default_rng(2)
    sequences = {f"u{user}": rng.integers(3, size=40).tolist() for user in range(10)}
    events = collected(windows(sequences, 6)[::step])
    assert events.counts()[:3].tolist() == np.bincount(np.concatenate([*sequences.values()])).tolist()
    assert pasts(events).total() == 400


def test_events_at_one_time_share_their_past_and_count_once():
    rows = [("u", 0, []), ("u", 1, []), ("u", 2, [1, 0]), ("u", 3, [1, 0]), ("u", 4, [3, 2, 1, 0])]
    assert pasts(collected(rows)) == Counter([(0,), (1,), (0, 1, 2), (0, 1, 3), (0, 1, 2, 3, 4)])


def test_rows_without_a_user_count_only_their_own_items():
    rows = [("", 1, [0]), ("", 2, [1, 0]), ("", 1, [0])]
    events = collected(rows)
    assert pasts(events) == {(0, 1): 2, (0, 1, 2): 1}
    assert events.pairs().sum(axis=1).max() == 1


def test_rows_without_histories_have_no_order():
    collector = EventCollector(3)
    collector.add(pa.array(["a", "b", "a", "a"]), np.array([2, 2, 0, 2]))
    events = collector.events()
    assert not events.are_ordered
    assert events.counts().tolist() == [1, 0, 3]
    assert events.pairs().toarray().tolist() == [[1, 0, 1], [0, 0, 1]]


def test_rows_of_weight_zero_and_unknown_items_are_no_events():
    rows = [("u", 1, [0]), ("u", 2, [1, -1, 0]), ("u", -1, [2, 1, 0])]
    assert pasts(collected(rows, weights=[0, 2, 1], positive_histories=False)) == {(0, 1, 2): 2}
    assert pasts(collected([("u", 1, [0]), ("u", 2, [0])], weights=[0, 1])) == {(0,): 1, (0, 2): 1}


def test_memory_follows_the_events_and_not_the_length_of_histories():
    sequences = distinct_sequences()
    assert len(collected(windows(sequences, 99)).items) == 2 * prefixes(sequences).total()


def test_a_log_is_ordered_by_time_and_its_ties_by_chance():
    events = Events.of_log(9, np.array([1, 0, 1, 0]), np.array([5, 6, 7, 8]), np.array([9.0, 2, 3, 4]))
    assert pasts(events) == Counter([(6,), (6, 8), (7,), (7, 5)])
    tied = Events.of_log(2, np.arange(200).repeat(2), np.tile([0, 1], 200), np.zeros(400))
    assert 70 < pasts(tied)[0, 1] < 130
