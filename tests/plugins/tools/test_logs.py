"""Reading a log into arrays, and its counters against a loop over events."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rec
from rec_tools.logs import Counter, CounterState, Events, LogConfig, default_counters, positives, read_log
from rec_tools.logs.counters import count_before_each


@pytest.fixture
def read(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(events, items=None, **options):
        for name, text in {"events": events, "items": items}.items():
            if text:
                (tmp_path / f"{name}.csv").write_text(text)
                options[name] = f"{name}.csv"
        return read_log(LogConfig(**options))

    return run


def test_a_log_is_indexed_joined_and_sorted_and_rows_with_no_user_are_counted(read):
    log = read(
        "user,item,timestamp,n\n17850.0,b,3,2\nNA,b,1,1\n,b,1,1\n17850,a,2,-1\n007,b,9,1.5\nnull,c,,1\n",
        "sku,price\nz,1.5\nb,2.5\n",
        item_key="sku",
        positive={"n": {"min": 1}},
        weight="n",
    )
    assert (log.without_user, log.clock.dated) == (3, False)
    assert log.users.to_pydict() == {"user": ["007", "17850"]}
    assert log.items.to_pydict() == {"item": ["a", "b", "z"], "price": [None, 2.5, 1.5]}
    assert log.item_codes("price").tolist() == [-1, 0, 1]
    assert {name: values.tolist() for name, values in vars(log.events).items()} == {
        "user": [0, 1, 1],
        "item": [1, 0, 1],
        "time": [9, 2, 3],
        "weight": [1.5, 0, 2],
        "positive": [True, False, True],
    }


def test_users_that_were_saved_as_floats_with_decimal_commas_are_whole_numbers(read):
    log = read("user;item;timestamp\n17850,0;a;1\nNA;a;2\n17850;b;3\n12,0;b;4\n")
    assert (log.user_ids.to_pylist(), log.events.user.tolist()) == (["12", "17850"], [0, 1, 1])


def test_ids_come_back_in_the_logs_type(read):
    times = pa.array([5, 6, 7], pa.timestamp("s", "Asia/Tokyo"))
    log = pa.table({"user": [2.0, np.nan, 10.0], "item": pa.array([1, 2, 3], pa.int16()), "timestamp": times})
    pq.write_table(log, "events.parquet")
    found = read_log(LogConfig(events="events.parquet"))
    assert (found.user_ids.to_pylist(), found.events.time.tolist()) == (["10", "2"], [7, 5])
    assert (found.users, found.items) == tuple(
        log.select([name]).take(rows) for name, rows in (("user", [2, 0]), ("item", [0, 2]))
    )


@pytest.mark.parametrize(
    ("first", "second", "pattern"),
    [
        ("2024-03-01T18:00:00Z", "2024-03-14 00:00:00,000 +0000 UTC", None),
        ("2024-03-01T19+01", "2024-03-14 00:00 GMT", None),
        ("2024-03-01 19:00+01:00", "2024-03-14 05:30:00 UTC+05:30", None),
        ("3/1/2024 18:00", "3/14/2024 0:00", None),
        ("01.03.24 18:00:00", "14.03.24 00:00:00", None),
        ("Mar 1, 2024 6:00 PM", "Mar 14, 2024 12:00 AM", None),
        ("20240301T180000", "20240314T000000", None),
        ("2024030118", "2024031400", None),
        ("1709316000000", "1710374400000.0", None),
        ("18h 01/03/2024", "00h 14/03/2024", "%Hh %d/%m/%Y"),
    ],
)
def test_every_spelling_of_a_time_gives_seconds_since_1970(read, first, second, pattern):
    log = read(f'user,item,timestamp\nu,a,"{first}"\nu,a,"{second}"\n', time_format=pattern)
    expected = [datetime(2024, 3, 1, 18, tzinfo=UTC), datetime(2024, 3, 14, tzinfo=UTC)]
    assert log.events.time.tolist() == [time.timestamp() for time in expected]
    assert log.clock.show(log.events.time[0]) == "2024-03-01 18:00:00"


@pytest.mark.parametrize(
    ("positive", "expected"),
    [
        ({"n": 5}, [0]),
        ({"n": {"above": 1, "max": 5}}, [0]),
        ({"n": {"below": 5}}, [1]),
        ({"type": ["buy", "x' OR 1"], "n": {"min": 0}}, [0]),
        ({"type": {"not": "buy"}}, [1]),
        ({"ok": True}, [0, 2]),
    ],
)
def test_a_condition_picks_the_positive_events(positive, expected):
    rows = pa.table({"n": ["5.0", " 1", "NA"], "type": ["buy", "view", ""], "ok": ["Yes", "no", "TRUE"]})
    config = LogConfig.model_validate(LogConfig(events="events.csv", positive=positive).model_dump())
    assert np.flatnonzero(positives(rows, config.positive)).tolist() == expected


GOOD = "user,item,timestamp,type\nu,1,1,buy\nu,2,2,view\n"


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        (GOOD, {"items": "item,x\n1,a\n1.0,b\n"}, "items.csv, column 'item': the id '1' is repeated"),
        (GOOD, {"items": "sku,x\n1,a\n"}, "there is no column 'item'"),
        (GOOD, {"items": "item,x\n01,a\n"}, "none of its ids is among the log's items"),
        (GOOD, {"positive": {"typ": "buy"}}, "Did you mean 'type'"),
        (GOOD, {"positive": {"type": "Buy"}}, "no event is positive by its 'type'"),
        (GOOD, {"weight": {"type": {"buy": 5}}}, "'view' has no weight"),
        (GOOD, {"time_format": "%Q"}, "is not a strptime pattern"),
        ("user,item,timestamp\nNA,a,1\n", {}, "no event has a user"),
        ("user,item,timestamp\nu,a,13/1/2024\nu,a,31/2/2024\n", {}, "'31/2/2024' is not a time of the form"),
    ],
)
def test_bad_input_is_named(read, events, options, message):
    with pytest.raises(rec.RecError) as refusal:
        read(events, **options)
    assert message in str(refusal.value)


USERS, ITEMS = 5, 8
SHELVES = {"shelf": np.array([0, 1, 0, 2, -1, 1, 0, -1], np.int32)}
COUNTERS = [
    *default_counters(8, ["shelf"], has_negatives=True, weighted=True),
    Counter(by=["shelf", "user", "item"], window=9, half_life=4, weighted=True),
    Counter(by=["shelf"], distinct="item", window=9, half_life=4, weighted=True, events="all"),
    Counter(by=["item"], distinct="time", window=5),
    Counter(by=["user", "shelf"], type="rate", window=12, smoothing=3),
]


def random_events(random, count, start=0, end=40):
    """Many share their time."""
    user, item, time = (random.integers(*span, count) for span in ((0, USERS), (0, ITEMS), (start, end)))
    weight, positive = random.random(count, np.float32), random.random(count) < 0.7
    return in_order(Events(user.astype(np.int32), item.astype(np.int32), time * 1.0, weight, positive))


def in_order(*parts):
    events = Events(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
    return events[np.lexsort((events.time, events.user))]


def naive(counter, events, user, item, now):
    def described(user, item):
        return {"user": user, "item": item, "shelf": SHELVES["shelf"][item] if item >= 0 else -1}

    def sharing(by):
        row = described(user, item)
        return [each for each in earlier if all(each[name] == row[name] >= 0 for name in by)]

    def total(found, distinct=None):
        if distinct:
            found = {tuple(each[name] for name in distinct): each for each in found}.values()
        return sum(
            (each["weight"] if counter.weighted else 1) * 0.5 ** (each["age"] / (counter.half_life or np.inf))
            for each in found
        )

    def share(found):
        if counter.type == "rate":
            return total([each for each in found if each["positive"]]), total(found)
        return total(found) - total(found, ["user", "item"]), total(found)

    earlier = [
        described(who, what) | {"time": time, "age": now - time, "weight": weight, "positive": positive}
        for who, what, time, weight, positive in sorted(events, key=lambda event: event[2])
        if 0 < now - time <= (counter.window or np.inf)
        and (positive or counter.events == "all" or counter.type == "rate")
    ]
    own = sharing(counter.by)
    if counter.type == "count":
        return total(own, counter.distinct and [counter.distinct])
    if counter.type in ("first", "last"):
        return (max if counter.type == "first" else min)((each["age"] for each in own), default=np.nan)
    (part, whole), (all_parts, all_wholes) = share(own), share(earlier)
    return (part + counter.smoothing * (all_parts + 1) / (all_wholes + 2)) / (whole + counter.smoothing)


def expected(events, rows):
    listed = list(zip(*(values.tolist() for values in vars(events).values()), strict=True))
    return pytest.approx(
        np.array([[naive(counter, listed, *row) for counter in COUNTERS] for row in rows]),
        rel=1e-5,
        abs=1e-6,
        nan_ok=True,
    )


def as_of(events, at):
    return CounterState.as_of(COUNTERS, events, at, items=ITEMS, attributes=SHELVES)


@pytest.mark.parametrize("seed", range(2))
def test_counters_for_rows_and_for_candidates_equal_a_loop_over_events(seed):
    random = np.random.default_rng(seed)
    events = random_events(random, 70)
    rows = zip(events.user, events.item, events.time, strict=True)
    assert count_before_each(COUNTERS, events, SHELVES) == expected(events, rows)
    users, items = random.integers(-1, USERS, 30), random.integers(-1, ITEMS, 30)
    assert as_of(events, 30).values(users, items) == expected(
        events, zip(users, items, [30] * 30, strict=True)
    )


@pytest.mark.parametrize("seed", range(10))
def test_events_at_a_rows_time_or_later_never_change_its_counters(seed):
    random = np.random.default_rng(seed)
    now = int(random.integers(5, 35))
    past, rows = random_events(random, 80, end=now), random_events(random, 5, now, now + 1)
    rows = replace(rows, weight=rows.weight + 1)
    found = []
    for count in (0, 60, 200):
        events = in_order(past, rows, random_events(random, count, start=now))
        of_rows = count_before_each(COUNTERS, events, SHELVES)[(events.time < now) | (events.weight >= 1)]
        found.append(np.concatenate([of_rows, as_of(events, now).values(rows.user, rows.item)]))
    for other in found[1:]:
        np.testing.assert_array_equal(other, found[0])


@pytest.mark.parametrize("user", [2, -1])
def test_a_saved_state_serves_what_it_trained_on_and_fresh_events_count_at_once(tmp_path, user):
    random = np.random.default_rng(0)
    state, items = as_of(events := random_events(random, 70), 40), np.arange(-1, ITEMS)
    np.savez(tmp_path / "state.npz", **state.arrays())
    counters = [Counter.model_validate(counter.model_dump(mode="json")) for counter in COUNTERS]
    served = CounterState.from_arrays(counters, dict(np.load(tmp_path / "state.npz")))
    stale = served.values_for(user, items)
    np.testing.assert_array_equal(stale, state.values(np.full_like(items, user), items))

    fresh = replace(random_events(random, 3), time=np.array([np.nan, 20, 99]))
    found = served.values_for(user, items, fresh)
    who = user if user >= 0 else USERS
    now = np.nextafter(40, 0)
    logged = replace(fresh, user=np.full(3, who, np.int32), time=np.array([now, 20, now]))
    retrained = as_of(in_order(events, logged), 40).values(np.full_like(items, who), items)
    personal = np.array(["user" in counter.by for counter in COUNTERS])
    # A rate also leans on the whole log's, which fresh events leave as it is.
    exact = personal & ["rate" not in counter.type for counter in COUNTERS]
    np.testing.assert_array_equal(found[:, exact], retrained[:, exact])
    np.testing.assert_array_equal(found[:, ~personal], stale[:, ~personal])
