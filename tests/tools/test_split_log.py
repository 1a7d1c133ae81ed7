"""`rec split-log`, against a loop over events."""

import csv
from collections import defaultdict
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rec
from rec_tools.logs import events, histories

PARTS = ("train", "valid", "test")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, tmp_path):
    """Histories must reach across batches."""
    monkeypatch.setattr(events, "_BATCH", 16)
    monkeypatch.setattr(histories, "_ITEMS_AT_A_TIME", 9)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def split(cli):
    def run(log, *options, parts=PARTS):
        status, printed = cli("split-log", log, *(f"--{part}={part}.parquet" for part in parts), *options)
        assert status == 0, printed
        return [pq.read_table(f"{part}.parquet").to_pylist() for part in parts]

    return run


def random_log():
    """Unsorted, with tied times, and users of one event and of two."""
    random = np.random.default_rng(0)
    users = [*random.integers(0, 12, 200).tolist(), 50, 51, 51]
    return [
        {
            "user": user,
            "item": f"i{random.integers(30)}",
            "timestamp": int(random.integers(5, 120)),
            "tags": [n],
        }
        for n, user in enumerate(users)
    ]


def in_order_with_histories(log, length):
    seen = defaultdict(list)
    for event in sorted(log, key=lambda event: event["timestamp"]):
        yield event | {"history": ";".join(seen[event["user"]][::-1][:length])}
        seen[event["user"]].append(event["item"])


@pytest.mark.parametrize("parts", [PARTS, PARTS[:2]])
@pytest.mark.parametrize("length", [1, 4, 50])
def test_leave_one_out_takes_each_users_last_events(split, parts, length):
    pq.write_table(pa.Table.from_pylist(log := random_log()), "log.parquet")
    rows, expected = list(in_order_with_histories(log, length)), [[] for _ in parts]
    for row in rows:
        own = [other for other in rows if other["user"] == row["user"]]
        last = own[-len(parts) :] if len(own) >= len(parts) else []
        expected[last.index(row) if row in last else 0].append(row)
    assert split("log.parquet", "--history-length", length, "--memory", 0.2, parts=parts) == expected


def test_no_training_row_is_later_than_the_cut(split):
    pq.write_table(pa.Table.from_pylist(log := random_log()), "log.parquet")
    rows = list(in_order_with_histories(log, 50))
    expected = [
        [row for row in rows if low <= row["timestamp"] < high]
        for low, high in [(0, 80), (80, 100), (100, 200)]
    ]
    assert split("log.parquet", "--valid-from", 80, "--test-from", 100) == expected


@pytest.mark.parametrize(
    ("times", "cut"),
    [
        (["100", "9", "20.5"], "100"),
        (["1700000000000000003", "1700000000000000001", "1700000000000000002"], "1700000000000000003"),
        (["2024-03-02", "2024-03-02T01:00:00+08:00", "2024-03-01 18:00:00"], "2024-03-02"),
    ],
)
def test_a_csv_keeps_its_text_and_its_times_are_compared_as_times(split, tmp_path, times, cut):
    names = ['who"; --', "What", "when"]
    rows = [names, *zip(["7", "7.0", "7"], ["a;b", "00123", "5.0"], times, strict=True)]
    with (tmp_path / "log.txt").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    columns = [
        "--user",
        names[0],
        "--item",
        "What",
        "--time",
        "when",
        "--history",
        "seen",
        "--delimiter",
        "|",
    ]
    train, valid = split(
        '{uri: log.txt, type: csv, delimiter: "\\t"}', *columns, "--valid-from", cut, parts=PARTS[:2]
    )
    assert [(row["What"], row["when"], row["seen"]) for row in train + valid] == [
        ("00123", times[1], ""),
        ("5.0", times[2], "00123"),
        ("a;b", times[0], "5|00123"),
    ]
    assert len(valid) == 1


def test_typed_times_pass_through_and_the_rows_feed_a_sequence_feature(split):
    times = pa.array(
        [datetime(2024, 3, day, tzinfo=UTC) for day in (3, 1, 2)], pa.timestamp("ms", "Asia/Tokyo")
    )
    log = pa.table({"user": [1, 1, 1], "item": [7.0, 8.0, 9.0], "timestamp": times})
    pq.write_table(log, "log.parquet")
    split("log.parquet", "--valid-from", "2024-03-03", parts=PARTS[:2])
    valid = pq.read_table("valid.parquet")
    assert valid.drop_columns("history") == log.slice(0, 1)
    parser = rec.DataParser.from_config(
        [{"name": "history", "type": "id", "num_buckets": 10, "sequence_length": 5}]
    )
    assert parser.parse(valid)["history.values"].tolist() == [9, 8]


GOOD = "user,item,timestamp\nu,a,1\nu,b,2\n"


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (GOOD + ",c,3\n", [], "event 3, column 'user': it is empty"),
        (GOOD + "u,c,\n", [], "event 3, column 'timestamp': it is empty"),
        (GOOD + "u,c,2024-01-01\n", [], "'2024-01-01' is not a number"),
        ("user,item,timestamp\nu,a,01/02/2024\n", [], "'01/02/2024' is not an ISO 8601 date"),
        (GOOD + "u,c;d,3\n", [], "the item 'c;d' holds the delimiter"),
        (GOOD, ["--item", "itme"], "Did you mean 'item'"),
        (GOOD, ["--history", "item"], "already has a column 'item'"),
        (GOOD, ["--delimiter", ""], "is not one character"),
        (GOOD, ["--valid-from", 9], "the valid part would be empty"),
        (GOOD, ["--valid-from", "2024-01-01"], "the time '2024-01-01' is not a number"),
        (GOOD, ["--test", "test.csv"], "No user has 3 events"),
        (GOOD, ["--test", "test.csv", "--valid-from", 2], "--test-from exactly when"),
        (GOOD, ["--test", "test.csv", "--valid-from", 2, "--test-from", 1], "later than --valid-from"),
        (GOOD, ["--test", "log.csv"], "would replace the input"),
        (GOOD, ["--test", "valid.csv"], "the same output"),
        (GOOD, ["--test", "./valid.csv"], "the same output"),
        ("user,item,timestamp\n", [], "the log has no rows"),
    ],
)
def test_bad_input_is_named_and_leaves_no_output(cli, tmp_path, log, options, message):
    (tmp_path / "log.csv").write_text(log)
    status, printed = cli("split-log", "log.csv", "--train", "train.csv", "--valid", "valid.csv", *options)
    assert status == 2
    assert message in printed
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("log.csv", log)]
