import json
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from plugins.odps.tables import numbers, read, reader, write

import rec
from rec import RecError
from rec_odps import writer

TABLE = "odps://shop/tables/scores"


@pytest.mark.parametrize(("variable", "option", "days"), [("", None, None), ("7", None, 7), ("7", 30, 30)])
def test_a_created_table_gets_its_lifecycle(service, monkeypatch, variable, option, days):
    monkeypatch.setenv("ODPS_TABLE_LIFECYCLE", variable)
    write(f"{TABLE}/dt=1", numbers(0, 3), lifecycle=option)
    assert [table.lifecycle for table in service.tables.values()] == [days]


@pytest.mark.parametrize("variable", ["0", "-1", "7 days"])
def test_a_lifecycle_that_is_no_number_of_days_is_refused(service, monkeypatch, variable):
    monkeypatch.setenv("ODPS_TABLE_LIFECYCLE", variable)
    with pytest.raises(RecError, match=r"ODPS_TABLE_LIFECYCLE: .* is not a number of days"):
        write(TABLE, numbers(0, 3))
    assert not service.tables


@pytest.mark.parametrize("name", ["scores", "scores/dt=2026-01-31/kind=a b"])
@pytest.mark.parametrize("count", [0, 300])
def test_a_missing_table_and_partition_are_created(warehouse, name, count):
    rows = numbers(0, 300).slice(0, count)
    write(warehouse.uri(name), rows)
    assert warehouse.rows(name).select(["n", "text"]).sort_by("n") == rows


def test_a_table_in_a_schema_gains_a_partition(service):
    for day in (1, 2):
        write(f"odps://shop/tables/east.scores/dt={day}", numbers(day, day + 1))
    assert list(service.tables) == [("shop", "east", "scores")]
    assert read("odps://shop/tables/east.scores", columns=["n", "dt"]).to_pydict() == {
        "n": [1, 2],
        "dt": ["1", "2"],
    }


def test_rows_that_are_there_go_only_when_the_job_says_so(warehouse):
    uri = warehouse.put("scores/dt=1", numbers(0, 3))
    warehouse.put("scores/dt=2", numbers(8, 9))

    def stored(day=1):
        return sorted(warehouse.rows(f"scores/dt={day}")["n"].to_pylist())

    with pytest.raises(RecError, match=r"(?s)already has 3 row.*mode: overwrite"):
        write(uri, numbers(3, 5))
    assert stored() == [0, 1, 2]
    write(uri, numbers(3, 5), mode="append")
    assert stored() == [0, 1, 2, 3, 4]
    write(uri, numbers(6, 7), mode="overwrite")
    assert (stored(), stored(2)) == ([6], [8])


def test_types_that_maxcompute_lacks_keep_their_values(warehouse):
    moment = datetime(2026, 1, 31, 1, 2, 3, 4)
    rows = pa.table(
        {
            "Select": pa.array([255], pa.uint8()),
            "half": np.array([0.5], np.float16),
            "coded": pa.array(["a"]).dictionary_encode(),
            "vector": pa.array([[1, 2]], pa.list_(pa.float32(), 2)),
            "words": pa.array([["b"]], pa.large_list(pa.large_string())),
            "nothing": pa.nulls(1),
            "at": pa.array([moment.replace(tzinfo=UTC)], pa.timestamp("us", "Asia/Shanghai")),
            "weights": pa.array([[(1, 0.5)]], pa.map_(pa.int64(), pa.float32())),
            "pair": [{"from": 1}],
        }
    )
    write(warehouse.uri("types"), rows)
    expected = {name.lower(): value for name, value in rows.to_pylist()[0].items()} | {"at": moment}
    assert warehouse.rows("types").to_pylist() == [expected]


def test_columns_are_matched_by_name_and_may_widen(service):
    service.put(TABLE, numbers(0, 1))
    write(TABLE, pa.table({"text": ["row 1"], "N": pa.array([1], pa.int32())}), mode="append")
    assert service.rows(TABLE) == numbers(0, 2)


@pytest.mark.parametrize(
    ("uri", "columns", "message"),
    [
        (f"{TABLE}2", {"a` string, `b": [1]}, "only letters, digits and _"),
        (f"{TABLE}2", {"a": [{"x`y": 1}]}, "cannot hold the type"),
        (f"{TABLE}2", {"a": [1], "A": [1]}, "another column"),
        (f"{TABLE}2/dt=1", {"dt": [1]}, "a partition key has this name"),
        (f"{TABLE}2/dt=1');", {"a": [1]}, "must be key=value"),
        (f"{TABLE}/dt=1&dt=2", {"a": [1]}, "one table or partition"),
        (TABLE, {"n": [1]}, "partitioned by dt"),
        (f"{TABLE}/dt=2", {"m": [1]}, r"has the columns \['n'\], but the output has \['m'\]"),
        (f"{TABLE}/dt=2", {"n": [0.5]}, "has int64, but the output has double"),
        (f"{TABLE}/dt=1", {"n": pa.array([2**63], pa.uint64())}, "does not fit"),
    ],
)
def test_what_does_not_fit_changes_nothing(service, uri, columns, message):
    service.put(f"{TABLE}/dt=1", pa.table({"n": [7]}))
    with pytest.raises(RecError, match=message):
        write(uri, pa.table(columns), mode="overwrite")
    assert not service.asked("ddl")
    assert service.rows(f"{TABLE}/dt=1")["n"].to_pylist() == [7]


def test_an_output_that_is_among_the_inputs_is_refused(service):
    source = reader(f"odps://shop/tables/other,{TABLE}/dt=1&dt=2").config
    with pytest.raises(RecError, match="would replace the input"):
        rec.open_writer("odps://shop/tables/SCORES/dt=2/", numbers(0, 1).schema, apart_from=source)


def test_faults_neither_lose_nor_repeat_a_block(service, monkeypatch):
    monkeypatch.setattr(writer, "BLOCK_BYTES", 1)
    for action in ("ddl", "open", "write"):
        service.fail(action, 429, 503, "lost")
    service.fail("write", None, "cut", 500)
    service.fail("commit", 500, "lost")
    rows = pa.concat_tables(numbers(start, start + 10) for start in (0, 10, 20))
    write(TABLE, rows, mode="append")
    assert service.rows(TABLE) == numbers(0, 30)
    assert {request.query["block_number"] for request in service.asked("write")} == {"0", "1", "2"}
    assert not any(service.faults.values())


@pytest.mark.parametrize("ending", ["error", "expiry"])
def test_an_unfinished_output_leaves_the_old_rows(service, monkeypatch, ending):
    monkeypatch.setattr(writer, "BLOCK_BYTES", 1)
    service.put(TABLE, numbers(0, 3))

    def attempt():
        with rec.open_writer(json.dumps({"uri": TABLE, "mode": "overwrite"}), numbers(0, 1).schema) as output:
            output.write(numbers(5, 9))
            if ending == "error":
                raise RecError("no row was written")
            service.clock += 25

    with pytest.raises(RecError, match="no row was written"):
        attempt()
    assert (len(service.asked("write")), service.rows(TABLE)) == (1, numbers(0, 3))


def test_compression_and_quota_reach_the_service(service):
    rows = pa.table({"n": [0] * 9000})
    for compression in ("none", "zstd"):
        write(TABLE, rows, mode="overwrite", compression=compression, quota_name="night")
    plain, packed = service.asked("write")
    assert len(packed.body) < 1000 < 72_000 < len(plain.body)
    assert (packed.query["quotaName"], service.rows(TABLE)) == ("night", rows)
