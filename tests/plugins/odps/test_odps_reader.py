import json
import time
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from commands import wait_until
from odps.config import option_context
from plugins.odps.tables import ids, numbers, read, reader

from rec import RecError, World
from rec.io.stream.sharing import parts_wanted, share_of
from rec_odps import keeper

TABLE = "odps://shop/tables/clicks"


def saved_after(source, batches, **options):
    stream = source.to_batches(64, **options)
    taken = ids(next(stream) for _ in range(batches))
    stream.close()
    return taken, json.loads(json.dumps(source.state_dict()))


def test_every_type_is_read_as_stored(warehouse, route):
    values = {
        pa.bool_(): True,
        pa.int8(): -8,
        pa.int16(): 16,
        pa.int32(): 32,
        pa.int64(): 2**63 - 1,
        pa.float32(): 0.5,
        pa.float64(): 0.1,
        pa.string(): "商品",
        pa.binary(): b"\xff\0",
        pa.date32(): date(2026, 1, 31),
        pa.timestamp("ms"): datetime(2026, 1, 31, 23, 59),
        pa.timestamp("ns"): datetime(2026, 1, 31, 23, 59, 1, 2),
        pa.decimal128(10, 0): Decimal(7),
        pa.decimal128(12, 2): Decimal("7.25"),
        pa.list_(pa.int64()): [1, None],
        pa.list_(pa.list_(pa.float32())): [[1.5], []],
        pa.map_(pa.string(), pa.float64()): [("a", 1.0)],
        pa.struct({"x": pa.int32()}): {"x": 1},
    }
    rows = pa.table(
        {f"c{at}": pa.array([value, None], kind) for at, (kind, value) in enumerate(values.items())}
    )
    with option_context({"local_timezone": "Asia/Shanghai"}):
        assert read(warehouse.put("types", rows), route).sort_by("c1") == rows


def test_text_types_are_text_and_an_unreadable_one_matters_only_if_used(service, route):
    rows = pa.table({"a": ["x"], "b": ['{"k": 1}'], "c": [1]})
    service.put(TABLE, rows).declared = {"a": "varchar(9)", "b": "json", "c": "interval_year_month"}
    readable = ["a", "b"] if route == "odps_tunnel" else ["a"]
    assert read(TABLE, route, readable) == rows.select(readable)
    with pytest.raises(RecError, match="column 'c': the type interval_year_month cannot be read"):
        read(TABLE, route, ["a", "c"])


@pytest.mark.parametrize(
    ("kind", "column", "what"),
    [
        ("MANAGED_TABLE", "json", "column 'text': the Storage API cannot read JSON"),
        ("MANAGED_TABLE", "array<struct<a:json>>", "column 'text': the Storage API cannot read JSON"),
        ("VIRTUAL_VIEW", "string", "cannot read a view"),
        ("EXTERNAL_TABLE", "string", "cannot read an external table"),
    ],
)
def test_what_the_storage_api_excludes_is_refused_by_name(service, kind, column, what):
    table = service.put(TABLE, numbers(0, 3))
    table.kind, table.declared = kind, {"text": column}
    with pytest.raises(RecError, match=f"(?s){what}.*type: odps_tunnel"):
        read(TABLE)
    assert not service.asked("open")


@pytest.mark.parametrize("status", [400, 403, 409, 500])
def test_a_refused_refresh_of_a_live_session_does_not_stop_a_resume(service, status):
    service.put(TABLE, numbers(0, 100))
    taken, state = saved_after(reader(TABLE), 1)
    service.fail("session", None, status)  # The look-up is answered, and the refresh after it is not.
    resumed = reader(TABLE)
    resumed.load_state_dict(state)
    assert taken + ids(resumed.to_batches(64)) == list(range(100))


@pytest.mark.parametrize(("status", "lines"), [(400, 0), (500, 1)])
def test_failing_refreshes_do_not_fill_the_log(service, monkeypatch, status, lines):
    service.put(TABLE, numbers(0, 100))
    monkeypatch.setattr(keeper, "REFRESH_SECONDS", 0.005)
    monkeypatch.setattr(keeper.logger, "warning", lambda *line: logged.append(line))
    source, logged = reader(TABLE), []
    service.fail("session", None, *[status] * 5)
    source.plan_splits(1)
    wait_until(lambda: not service.faults["session"], 10)
    assert len(logged) == lines


def test_only_the_selected_columns_travel(service, route):
    rows = numbers(0, 120).append_column("other", pa.arange(500, 620))
    service.put(TABLE, rows)
    assert read(TABLE, route, ["other", "n"]) == rows.select(["other", "n"])
    assert [request.rows.column_names for request in service.asked("read")] == [["n", "other"]]


@pytest.mark.parametrize("compression", ["lz4", "zstd", "none"])
def test_compression_and_quota_reach_the_service(service, route, compression):
    service.put(TABLE, numbers(0, 9000))
    assert read(TABLE, route, compression=compression, quota_name="night") == numbers(0, 9000)
    [request] = service.asked("read")
    encoding = request.headers.get("accept-encoding", "").lower()
    assert [name for name in ("lz4", "zstd") if name in encoding] == [compression] * (compression != "none")
    assert request.query["quotaName"] == service.asked("tunnel")[0].query["quotaName"] == "night"


def test_tables_and_partitions_come_in_the_order_named_and_once(service, route):
    for name, start in [("a/dt=1", 0), ("a/dt=2", 10), ("a/dt=3", 90), ("east.a/dt=1", 20), ("b/dt=1", 30)]:
        service.put(f"odps://shop/tables/{name}", numbers(start, start + 10))
    uris = ["odps://shop/tables/a/dt=2&dt=1, odps://shop/tables/east.a/dt=1", "odps://shop/tables/B"]
    rows = read([*uris, "odps://shop/tables/a/dt=1"], route)
    assert rows["n"].to_pylist() == [*range(10, 20), *range(10), *range(20, 40)]
    assert rows["dt"].to_pylist() == ["2"] * 10 + ["1"] * 30


def test_a_leading_part_of_the_keys_covers_all_partitions_below(warehouse, route):
    for spec, start in [("dt=1/hh=10", 2), ("dt=1/hh=9", 0), ("dt=2/hh=0", 4)]:
        warehouse.put(f"log/{spec}", numbers(start, start + 2))
    assert read(warehouse.uri("log/dt=1"), route, ["hh"])["hh"].to_pylist() == ["9", "9", "10", "10"]
    assert sorted(read(warehouse.uri("log"), route)["n"].to_pylist()) == list(range(6))


def test_an_integer_partition_key_is_an_integer(service, route):
    service.put(f"{TABLE}/hh=7", numbers(0, 1)).keys = {"hh": "bigint"}
    assert read(TABLE, route).to_pylist() == [{"n": 0, "text": "row 0", "hh": 7}]


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("odps://shop/clicks", "not the URI of a MaxCompute table"),
        ("odps://shop/tables/a`b", "not the URI of a MaxCompute table"),
        (f"{TABLE}/dt=it's", "must be key=value"),
        (f"{TABLE}/dt=1&", "must be key=value"),
        (f"{TABLE}/day=1", "partitioned by dt"),
        (f"{TABLE}/dt=9", "no (such )?partition"),
        ("odps://shop/tables/plain/dt=1", "has no partitions"),
        ("odps://shop/tables/absent", "Table not found"),
        (f"{TABLE},odps://shop/tables/plain", "plain, column 'n': it is double here, but int64"),
        (f"{TABLE},odps://shop/tables/narrow", "narrow, column 'n': the column is missing"),
    ],
)
def test_mistakes_are_refused_before_a_row_is_read(service, route, uri, message):
    service.put(f"{TABLE}/dt=1", numbers(0, 3))
    service.put("odps://shop/tables/plain", pa.table({"n": [1.0]}))
    service.put("odps://shop/tables/narrow", pa.table({"m": [1]}))
    with pytest.raises(RecError, match=message):
        read(uri, route, ["n"])
    assert not service.asked("read")


def test_a_declared_type_reconciles_tables(service, route):
    service.put(TABLE, pa.table({"n": pa.array([1], pa.int32())}))
    service.put(f"{TABLE}2", pa.table({"n": [2**40]}))
    rows = read([TABLE, f"{TABLE}2"], route, input_fields=[{"name": "n", "type": "int64"}])
    assert rows["n"].to_pylist() == [1, 2**40]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ordered_gives_every_rank_an_equal_part_of_each_partition_in_turn(service, ranks):
    sizes = {"dt=1": 1000, "dt=2": 7, "dt=3": 0, "dt=4": 1001, "dt=5": 30}
    for spec, size in sizes.items():
        service.put(f"{TABLE}/{spec}", numbers(0, size))

    def worst_gap(ordered):
        splits = reader(TABLE, ordered=ordered).plan_splits(parts_wanted(World(0, ranks)))
        shares = [[splits[at] for at in share_of(splits, World(rank, ranks), None)] for rank in range(ranks)]
        gaps = []
        for spec, size in sizes.items():
            counts = [sum(split.rows for split in share if split.origin.endswith(spec)) for share in shares]
            assert sum(counts) == size
            gaps.append(max(counts) - min(counts))
        assert all([split.origin for split in share] == sorted(s.origin for s in share) for share in shares)
        return max(gaps)

    assert worst_gap(ordered=True) == 1 < worst_gap(ordered=False)


def test_what_would_break_order_or_exactness_is_refused(service):
    service.put(TABLE, numbers(0, 9))
    with pytest.raises(RecError, match="cannot share its rows exactly"):
        reader(TABLE).to_batches(4, world=World(0, 2))
    with pytest.raises(RecError, match="an ordered source cannot be shuffled"):
        next(reader(TABLE, ordered=True).to_batches(4, shuffle=True))


def test_faults_cost_no_row_and_repeat_none(service, route, caplog):
    service.put(TABLE, numbers(0, 9000))
    for action in ("describe", "tunnel", "open", "session"):
        service.fail(action, 429, 500, "lost")
    service.fail("read", "short", 429, "cut", 500, "lost", 503, 408, "short", "cut")
    assert read(TABLE, route, compression="none") == numbers(0, 9000)
    assert not any(service.faults.values())
    assert "the stream ended 4,500 rows early" in caplog.text
    assert len(service.asked("read")[-1].rows) <= 2250


def test_a_compressed_stream_that_is_cut_is_read_again(service, route):
    service.put(TABLE, numbers(0, 9000))
    service.fail("read", "cut", "cut")
    assert read(TABLE, route) == numbers(0, 9000)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([429] * 99, "still fails after 0.05 s of retries.*429"),
        ([403], "refused: .*403"),
        (["long"], "more rows than were asked for"),
    ],
)
def test_what_does_not_pass_is_an_error(service, route, faults, message):
    service.put(TABLE, numbers(0, 100))
    service.fail("read", *faults)
    source = reader(TABLE, route, retry_seconds=0.05)
    with pytest.raises(RecError, match=message):
        list(source.read_split(source.plan_splits(2)[0], None))
    assert len(service.asked("read")) <= min(len(faults), 9)


@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_goes_on_in_the_same_session(service, route, shuffle):
    service.reorders = True
    service.put(TABLE, numbers(0, 700))
    options = {"shuffle": shuffle, "shuffle_buffer_size": 2}
    before, state = saved_after(reader(TABLE, route), 3, **options)
    service.put(TABLE, numbers(5000, 5010))
    resumed = reader(TABLE, route)
    resumed.load_state_dict(state)
    assert sorted(before + ids(resumed.to_batches(64, **options))) == list(range(700))
    assert len(service.sessions) == 1


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_an_expired_session_is_refused(service, route, is_forgotten):
    service.put(TABLE, numbers(0, 700))
    source = reader(TABLE, route)
    [split] = source.plan_splits(1)
    service.clock += 25
    if is_forgotten:
        service.sessions.clear()
    for use in (lambda: source.check_plan([split], 1), lambda: list(source.read_split(split, 10))):
        with pytest.raises(RecError, match=r"(?s)expired the read session s1.*train.warm_start"):
            use()


def test_another_source_than_the_saved_one_is_refused(service):
    for day in (1, 2, 3):
        service.put(f"{TABLE}/dt={day}", numbers(0, 100 * (day != 2)))
    _, state = saved_after(reader(f"{TABLE}/dt=1&dt=2", columns=["n"]), 1)
    for specs, route, columns, message in [
        ("dt=1", "odps", ["n"], "dt=2: it has gone"),
        ("", "odps", ["n"], "dt=3: it was added"),
        ("dt=2&dt=1", "odps", ["n"], "changed its order"),
        ("dt=1&dt=2", "odps_tunnel", ["n"], "begun on the Storage API"),
        ("dt=1&dt=2", "odps", ["n", "text"], "without the column 'text'"),
    ]:
        with pytest.raises(RecError, match=message):
            reader(f"{TABLE}/{specs}", route, columns).load_state_dict(state)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_idle_sessions_are_kept_alive_while_their_reader_lives(service, monkeypatch, is_resumed):
    service.put(TABLE, numbers(0, 100))
    splits = reader(TABLE).plan_splits(1) if is_resumed else None
    monkeypatch.setattr(keeper, "REFRESH_SECONDS", 0.005)
    source = reader(TABLE)
    if is_resumed:
        source.check_plan(splits, 1)
    else:
        splits = source.plan_splits(1)
    service.fail("session", 500)
    for _ in range(3):
        service.clock += 20
        wait_until(lambda: service.sessions["s1"].touched == service.clock, 10)
    assert ids(chunk.rows for chunk in source.read_split(splits[0], None)) == list(range(100))
    del source

    def has_stopped():
        asked = len(service.requests)
        time.sleep(0.1)
        return asked == len(service.requests)

    wait_until(has_stopped, 10)
