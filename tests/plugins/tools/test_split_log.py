"""`rec split-log`, against a loop over events."""

import csv
from collections import Counter, defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rec
from rec_tools.logs import database, histories

PARTS = ("train", "valid", "test")
ACADEMIC = ["--leave-one-out", "--ties", "order"]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, tmp_path):
    """Histories must reach across batches."""
    monkeypatch.setattr(database.Database, "batch_size", 16)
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


def in_order_with_histories(log, length, orders_ties=False):
    seen = defaultdict(list)
    for event in sorted(log, key=lambda event: event["timestamp"]):
        earlier = [
            other["item"]
            for other in seen[event["user"]]
            if (orders_ties or other["timestamp"] < event["timestamp"]) and other.get("clicked", 1)
        ]
        yield event | {"history": ";".join(earlier[::-1][:length])}
        seen[event["user"]].append(event)


@pytest.mark.parametrize("parts", [PARTS, PARTS[:2]])
def test_each_later_part_takes_a_tenth_in_time_by_default(split, parts):
    log = [event | {"timestamp": 7 * n % 200 // 4} for n, event in enumerate(random_log()[:200])]
    pq.write_table(pa.Table.from_pylist(log), "log.parquet")
    rows = list(in_order_with_histories(log, 3))
    expected = [rows[:160], rows[160:180], rows[180:]] if "test" in parts else [rows[:180], rows[180:]]
    assert split("log.parquet", "--history-length", 3, parts=parts) == expected


def test_a_last_time_with_most_of_the_events_is_not_cut(split):
    pq.write_table(
        pa.table({"user": [1] * 9, "item": list("abcdefghi"), "timestamp": [1, 2, *[3] * 7]}), "log.parquet"
    )
    assert [[row["history"] for row in part] for part in split("log.parquet")] == [[""], ["a"], ["b;a"] * 7]


def test_only_clicks_enter_histories_with_a_label(split):
    log = [event | {"clicked": n % 3 == 0} for n, event in enumerate(random_log())]
    pq.write_table(pa.Table.from_pylist(log), "log.parquet")
    train, valid, test = split("log.parquet", "--label", "clicked", "--history-length", 2)
    assert train + valid + test == list(in_order_with_histories(log, 2))
    fewer, *_ = split("log.parquet", "--label", "clicked", "--history-length", 2, "--train-every", 2)
    clicks = [row for row in train if row["clicked"]]
    assert all(row in clicks for row in fewer)
    assert 0.5 <= len(fewer) / len(clicks) < 0.7


@pytest.mark.parametrize("parts", [PARTS, PARTS[:2]])
@pytest.mark.parametrize("length", [1, 4, 50])
def test_leave_one_out_takes_each_users_last_events(split, parts, length):
    pq.write_table(pa.Table.from_pylist(log := random_log()), "log.parquet")
    rows, expected = list(in_order_with_histories(log, length, orders_ties=True)), [[] for _ in parts]
    for row in rows:
        own = [other for other in rows if other["user"] == row["user"]]
        last = own[-len(parts) :] if len(own) >= len(parts) else []
        expected[last.index(row) if row in last else 0].append(row)
    assert (
        split("log.parquet", "--history-length", length, "--memory", 0.2, *ACADEMIC, parts=parts) == expected
    )


def test_no_training_row_is_later_than_the_cut(split):
    """For any user. Events at a cut belong to the later part, and no history holds a later event."""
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
        *(
            ([str(time * 10**n) for time in (1709337600, 1709251200, 1709337599)], "2024-03-02")
            for n in (0, 3, 6, 9)
        ),
        (["20240302", "20231231", "20240301"], "2024-03-02"),
        (["2024030200", "2023123100", "2024030123"], "2024-03-02"),
        (["2024-03-02", "2024-03-02T01:00:00+08:00", "2024-03-01 18:00:00"], "2024-03-02"),
        (["2024/03/02 0:00 UTC", " 2024-03-02 01:00:00 +0800", "2024-03-01T18:00Z"], "2024-03-02"),
        ([f"2024-03-01T10:00:00.123456{n}Z" for n in ("9", "001", "5")], "2024-03-01 10:00:00.1234569"),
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


CUTS = [[], ["--leave-one-out"], ["--valid-from", 80, "--test-from", 100]]


@pytest.mark.parametrize("cuts", CUTS)
def test_train_every_history_length_trains_each_transition_once(split, cuts):
    log = [event | {"item": f"i{n}"} for n, event in enumerate(random_log())]
    pq.write_table(pa.Table.from_pylist(log), "log.parquet")
    cuts = [*cuts, "--ties", "order"]
    every, *later = split("log.parquet", "--history-length", 4, *cuts)
    train, *same = split("log.parquet", "--history-length", 4, "--train-every", 4, *cuts)
    own = defaultdict(list)
    for row in every:
        own[row["user"]].append(row)
    assert train == [row for row in every if row in own[row["user"]][::-4]]
    assert same == later
    windows = ([row["item"], *filter(None, row["history"].split(";"))][::-1] for row in train)
    assert Counter(step for window in windows for step in pairwise(window)) == Counter(
        (one["item"], next_one["item"]) for rows in own.values() for one, next_one in pairwise(rows)
    )


def test_train_every_loses_no_event_that_shares_its_time(split):
    log = [
        event | {"item": f"i{n}", "timestamp": event["timestamp"] // 10}
        for n, event in enumerate(random_log())
    ]
    pq.write_table(pa.Table.from_pylist(log), "log.parquet")
    every, train = (split("log.parquet", "--history-length", 4, "--train-every", n)[0] for n in (1, 4))
    assert len(train) < len(every)
    trained = {item for row in train for item in (row["item"], *row["history"].split(";"))}
    assert trained - {""} == {row["item"] for row in every}


@pytest.mark.parametrize("cuts", CUTS)
def test_whole_histories_are_for_evaluation_and_a_feature_takes_their_newest(split, cuts):
    pq.write_table(pa.Table.from_pylist(log := random_log()), "log.parquet")
    cut = split("log.parquet", "--history-length", 2, *cuts)
    train, *later = split(
        "log.parquet", "--history-length", 2, "--whole-histories", "--train-every", 3, *cuts
    )
    assert all(row in cut[0] for row in train)
    whole = {row["tags"][0]: row for row in in_order_with_histories(log, len(log))}
    assert later == [[whole[row["tags"][0]] for row in part] for part in cut[1:]]
    parser = rec.DataParser.from_config(
        [{"name": "history", "type": "id", "hash_bucket_size": 1000, "sequence_length": 2}]
    )
    long, short = (parser.parse(pa.Table.from_pylist(rows)) for rows in (later[0], cut[1]))
    assert long["history.values"].tolist() == short["history.values"].tolist()


@pytest.mark.parametrize(
    ("cells", "ids"),
    [
        (["007", "007.0", "7.0", "7", 'x"y'], ["007", "007.0", "7", "7", 'x"y']),
        ([1e17, 2.5, 3.0], ["100000000000000000", "2.5", "3"]),
        (["é".encode(), b"a"], ["é", "a"]),
        (pa.array([2**64 - 1, 1], pa.uint64()), ["18446744073709551615", "1"]),
        (pa.array(["b", "a"]).dictionary_encode(), ["b", "a"]),
        ([True, False], ["1", "0"]),
    ],
)
def test_histories_and_the_items_of_every_part_follow_the_rule_for_ids(split, cells, ids):
    log = pa.table({"user": ["u"] * len(ids), "sku": cells, "timestamp": range(len(ids))})
    pq.write_table(log, "log.parquet")
    _, valid = split("log.parquet", "--item=sku", "--delimiter=;", "--items=items.parquet", parts=PARTS[:2])
    assert valid[0]["history"] == ";".join(ids[-2::-1])
    items = pq.read_table("items.parquet")["sku"]
    assert (items.type, len(items)) == (
        rec.open_reader("log.parquet").schema.field("sku").type,
        len(set(ids)),
    )
    parser = rec.DataParser.from_config([{"name": "sku", "type": "id", "hash_bucket_size": 10**9}])
    written, logged = (
        set(parser.parse({"sku": each})["sku.values"].tolist()) for each in (items, log["sku"])
    )
    assert written == logged


def test_ids_keep_their_type_and_are_joined_only_where_there_are_no_lists(cli, split, tmp_path):
    log = pa.table({"user": [1, 1, 1], "item": pa.array([9, 8, 7], pa.int32()), "timestamp": [1, 2, 3]})
    pq.write_table(log, "log.parquet")
    split("log.parquet", "--items", "items.parquet", parts=PARTS[:2])
    history = pa.array([[8, 9]], pa.list_(pa.int32()))
    assert pq.read_table("valid.parquet") == log.slice(2).append_column("history", history)
    assert pq.read_table("items.parquet") == log.select(["item"]).sort_by("item")
    cli("split-log", "log.parquet", "--train", "train.csv", "--valid", "valid.csv")
    assert (tmp_path / "valid.csv").read_text().split()[1] == "1,7,3,8;9"


def test_uuids_stay_uuids(split):
    items = [UUID(int=number) for number in (3, 2, 1)]
    cells = pa.array([item.bytes for item in items], pa.uuid())
    pq.write_table(pa.table({"user": [1, 1, 1], "item": cells, "timestamp": [1, 2, 3]}), "log.parquet")
    _, (row,) = split("log.parquet", "--items", "items.parquet", parts=PARTS[:2])
    assert [row["item"], *row["history"]] == items[::-1] == pq.read_table("items.parquet")["item"].to_pylist()


def test_ids_that_look_like_formulas_stay_as_they_are(cli, tmp_path):
    (tmp_path / "log.csv").write_text("user,item,timestamp\nu,=a,1\nu,=b,2\n")
    cli("split-log", "log.csv", "--train", "train.csv", "--valid", "valid.csv")
    assert (tmp_path / "valid.csv").read_text().split()[1] == "u,=b,2,=a"


def test_columns_of_any_type_pass_through_and_a_float_at_the_cut_is_not_before_it(split):
    halves = pa.array(np.array([0.1, 2], np.float16))
    log = pa.table(
        {
            "user": ["007", "007.0"],
            "item": [1, 2],
            "timestamp": [1700000000.0, 1700000000.1],
            "vector": pa.FixedSizeListArray.from_arrays(halves, 1),
            "watched": pa.array([1, None], pa.duration("ns")),
            "price": pa.array([Decimal(10**45), None], pa.decimal256(50)),
        }
    )
    pq.write_table(log, "log.parquet")
    split("log.parquet", "--valid-from", "1700000000.1", parts=PARTS[:2])
    empty = pa.array([[], []], pa.list_(pa.int64()))
    assert pq.read_table(["train.parquet", "valid.parquet"]) == log.append_column("history", empty)


@pytest.mark.parametrize(("items", "message"), [([[1], [2]], "not single ids"), ([1.0, np.nan], "is empty")])
def test_a_cell_that_is_no_id_is_refused(cli, items, message):
    pq.write_table(pa.table({"user": [1, 1], "item": items, "timestamp": [1, 2]}), "log.parquet")
    status, printed = cli("split-log", "log.parquet", "--train", "train.csv", "--valid", "valid.csv")
    assert status == 2
    assert message in printed


def test_ties_are_reported_and_earlier_outputs_are_replaced_only_by_a_run_that_succeeds(cli, tmp_path):
    (tmp_path / "log.csv").write_text("user,item,timestamp\nu,b,1\nu,a,1\nv,a,1\nu,a,1\n")
    (train := tmp_path / "train.csv").write_text("earlier")
    command = ["split-log", "log.csv", "--train", "train.csv", "--valid", "valid.csv"]
    assert cli(*command, "--valid-from", 9)[0] == 2
    assert train.read_text() == "earlier"
    _, printed = cli(*command, *ACADEMIC)
    assert "time of an earlier row: 2." in printed
    assert "its item too: 1." in printed
    assert [row["history"] for row in csv.DictReader(train.read_text().splitlines())] == ["", "b", ""]


SHOP = """user,item,timestamp,type,paid
7.0,a,13/01/2024 10:00,buy,5
NA,a,13/01/2024 11:00,buy,5
7,b,14/01/2024 10:00,view,
8,a,14/01/2024 10:00,cart,
7,c,01/02/2024 10:00,buy,2.5
9,c,02/02/2024 10:00,view,
"""
JANUARY_13, DAY = datetime(2024, 1, 13, 10, tzinfo=UTC).timestamp(), 86_400


def test_tables_weights_histories_and_counters_become_columns(cli, tmp_path):
    (tmp_path / "log.csv").write_text(SHOP)
    (tmp_path / "users.csv").write_text("id,age\n8,30\n7,41\n")
    (tmp_path / "skus.csv").write_text("item,shelf\nc,toys\na,toys\nz,food\n")
    status, printed = cli(
        *("split-log", "log.csv", "--train=train.csv", "--valid=valid.csv", "--valid-from=01/02/2024 00:00"),
        *("--user-table=users.csv", "--user-key=id", "--item-table=skus.csv"),
        *("--positive={type: [cart, buy]}", "--weight={type: {view: 1, cart: 2, buy: 5}}"),
        *("--history-times", "--history-column=paid", "--history-column=shelf"),
        *("--counter={by: shelf, window: 18d}", "--counter={by: user, weighted: true, name: spent}"),
        *("--counter={by: [user, shelf], type: last}", "--items=items.csv", "--latest=latest.csv"),
    )
    assert status == 0, printed
    assert "no user: 1." in printed
    train, valid, items, latest = (
        (tmp_path / f"{name}.csv").read_text().splitlines() for name in ("train", "valid", "items", "latest")
    )
    first, second = f"{JANUARY_13:.0f}", f"{JANUARY_13 + 19 * DAY:.0f}"
    histories = "history,history_times,history_paid,history_shelf"
    assert train == [
        f"user,item,timestamp,type,paid,age,shelf,is_positive,event_weight,{histories}"
        ",shelf_count_18d,spent,user_shelf_last",
        "7.0,a,13/01/2024 10:00,buy,5,41,toys,1,5,,,,,0,0,",
        f"7,b,14/01/2024 10:00,view,,41,,0,1,a,{first},5,toys,0,5,",
        "8,a,14/01/2024 10:00,cart,,30,toys,1,2,,,,,1,0,",
    ]
    assert valid[1] == f"7,c,01/02/2024 10:00,buy,2.5,41,toys,1,5,a,{first},5,toys,1,5,{19 * DAY}"
    assert items == ["item,shelf", "a,toys", "b,", "c,toys"]
    assert latest == [
        f"user,timestamp,age,{histories},spent",
        f"7,02/02/2024 10:00,41,c;a,{second};{first},2.5;5,toys;toys,10",
        f"8,02/02/2024 10:00,30,a,{JANUARY_13 + DAY:.0f},,toys,2",
        "9,02/02/2024 10:00,,,,,,0",
    ]


def test_the_latest_state_holds_every_click_however_short_the_histories(cli):
    log = [event | {"item": n, "clicked": n % 3 > 0} for n, event in enumerate(random_log())]
    pq.write_table(pa.Table.from_pylist(log), "log.parquet")
    options = ["--label=clicked", "--history-length=2", "--history-times", "--history-column=tags"]
    assert cli("split-log", "log.parquet", "--latest=latest.parquet", *options)[0] == 0
    newest_first = sorted(log, key=lambda event: event["timestamp"])[::-1]
    expected = []
    for user in sorted({event["user"] for event in log}, key=str):
        own = [event for event in newest_first if event["user"] == user and event["clicked"]]
        columns = {"history": "item", "history_times": "timestamp", "history_tags": "tags"}
        histories = {name: [event[column] for event in own] for name, column in columns.items()}
        expected.append({"user": user, "timestamp": newest_first[0]["timestamp"], **histories})
    assert pq.read_table("latest.parquet").to_pylist() == expected


def test_counters_stay_with_their_rows_and_hold_only_earlier_events(split):
    pq.write_table(pa.Table.from_pylist(log := random_log()), "log.parquet")
    parts = split("log.parquet", "--counter={by: item, window: 30}", "--train-every=2", *ACADEMIC)
    for row in (row for part in parts for row in part):
        ages = [row["timestamp"] - event["timestamp"] for event in log if event["item"] == row["item"]]
        assert row["item_count_30"] == sum(0 < age <= 30 for age in ages)


def test_a_joined_table_is_never_replaced_and_shares_no_column_with_the_log(cli, tmp_path):
    (tmp_path / "log.csv").write_text(SHOP)
    (tmp_path / "skus.csv").write_text("item,type\na,toy\n")
    command = ["split-log", "log.csv", "--item-table=skus.csv"]
    assert "would replace the input --item-table" in cli(*command, "--latest=skus.csv")[1]
    assert "the log already has a column 'type'" in cli(*command, "--latest=latest.csv")[1]


GOOD = "user,item,timestamp\nu,a,1\nu,b,2\n"


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (GOOD + ",c,3\nu,,4\n", [], "event 4, column 'item': it is empty"),
        (GOOD + "u,c,\n", [], "event 3, column 'timestamp': it is empty"),
        (GOOD + "u,c,2024-01-01\n", [], "'2024-01-01' is not a number"),
        ("user,item,timestamp\nu,a,01/02/2024\n", [], "(--time-format) to '%d/%m/%Y' or '%m/%d/%Y'"),
        ("user,item,timestamp\nu,a,01/02/24\n", [], "times such as '01/02/24' could be swapped"),
        *(
            (f"user,item,timestamp\nu,a,{time}\n", [], f"'{time}' is not an ISO 8601 date")
            for time in ["24-03-01", "infinity", "2024-02-30", "2024-03-01 10:00:00 IST"]
        ),
        (GOOD + "u,c,\nu,d,soon\n", [], "event 3, column 'timestamp': it is empty (the first of 2 bad"),
        (GOOD + "u,c;d,3\n", [], "event 3, column 'item': 'c;d' holds the delimiter"),
        (GOOD, ["--time-format", "%Y-%m-%d"], "'1' is not a time of the form %Y-%m-%d"),
        (GOOD, ["--positive", "item"], "is not a mapping"),
        (GOOD, ["--positive", "{item: {mni: 1}}"], "Did you mean 'min'"),
        (GOOD, ["--history-column", "price"], "has a column 'price'"),
        (GOOD, ["--counter", "{by: item, window: 7d}"], "its numbers are not dates"),
        (GOOD, ["--counter", "{by: item, type: last, window: 7}"], "takes no window"),
        (GOOD, ["--counter", "{by: shelf}"], "the items have no column 'shelf'"),
        (GOOD, ["--item", "user"], "three different columns"),
        (GOOD, ["--items", "log.csv"], "would replace the input"),
        (GOOD, ["--items", "{uri: valid.csv, with_header: false}"], "the same output"),
        (GOOD, ["--items", "{uri: "], "neither a URI nor valid YAML"),
        (GOOD, ["--item", "itme"], "Did you mean 'item'"),
        (GOOD, ["--history", "item"], "already has a column 'item'"),
        (GOOD, ["--delimiter", ""], "is not one character"),
        (GOOD, ["--valid-from", 9], "the valid part would be empty"),
        (GOOD, ["--valid-from", "2024-01-01"], "the time '2024-01-01' is not a number"),
        (GOOD, ["--test", "test.csv", "--leave-one-out"], "No user has 3 events"),
        (GOOD, ["--test", "test.csv"], "fewer than 3 different times"),
        (GOOD, ["--leave-one-out", "--valid-from", 2], "splits at no time"),
        (GOOD, ["--label", "item"], "a column of numbers"),
        ("user,item,timestamp,y\nu,a,1,\n", ["--label", "y"], "event 1, column 'y': it is empty"),
        (GOOD, ["--items", "file://HERE/valid.csv"], "the same output"),
        (GOOD, ["--items", "file://HERE/log.csv"], "would replace the input"),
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
    options = [str(option).replace("HERE", str(tmp_path)) for option in options]
    status, printed = cli("split-log", "log.csv", "--train", "train.csv", "--valid", "valid.csv", *options)
    assert status == 2
    assert message in printed
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("log.csv", log)]
