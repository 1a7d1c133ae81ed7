"""The `time` feature."""

import io
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import csv

from rec import RecError

# Sunday 23:30 in UTC is Monday 1 April, 01:30, in Oslo.
MOMENT = datetime(2024, 3, 31, 23, 30, tzinfo=UTC)
EPOCH = 1_711_927_800


@pytest.fixture(scope="module")
def parts(parse):
    def run(column, **options):
        ids = [parse(column, type="time", part=p, **options)["values"] for p in ("hour", "weekday", "month")]
        return list(zip(*ids, strict=True))

    return run


@pytest.mark.parametrize(
    ("column", "unit"),
    [
        (pa.array([MOMENT], pa.timestamp("s", "UTC")), None),
        (pa.array([MOMENT], pa.timestamp("ns", "Asia/Kolkata")), None),
        (["2024-03-31T23:30:00Z"], None),
        (["2024-03-31 23:30:00 UTC"], None),
        (["2024-03-31 23:30:00.250 UTC"], None),
        (["2024-03-31 23:30 GMT"], None),
        (["2024-04-01 00:30:00 +0100"], None),
        (["2024-03-31 18:30:00.5 -05:00"], None),
        (["2024-04-01 01:30:00 +0200 CEST"], None),
        ([" 2024-03-31 18:30:00.123456789-05:00 "], "s"),
        ([EPOCH], "s"),
        ([EPOCH + 0.5], "s"),
        ([f"{EPOCH}.5"], "s"),
        ([str(EPOCH * 10**3)], "ms"),
        ([EPOCH * 10**6], "us"),
        ([(EPOCH + 1800) * 10**9 - 1], "ns"),
    ],
)
def test_an_instant_is_read_in_the_time_zone(parts, column, unit):
    assert parts(column, unit=unit) == [(24, 7, 3)]
    assert parts(column, unit=unit, timezone="Europe/Oslo") == [(2, 1, 4)]
    assert parts(column, unit=unit, timezone="-03:00") == [(21, 7, 3)]


def test_dates_and_times_with_no_offset_stay_as_written(parts):
    options = {"timezone": "America/Lima"}
    assert parts([MOMENT.replace(tzinfo=None)], **options) == [(24, 7, 3)]
    for column in (["2024-04-01"], [date(2024, 4, 1)], pa.array([date(2024, 4, 1)], pa.date64())):
        assert parts(column, **options) == [(1, 1, 4)]


def test_forms_may_be_mixed_and_missing_is_no_real_time(parts):
    column = ["1970-01-01", None, "-1", "", "2024-03-31T23:30+01", "0"]
    assert parts(column, unit="s") == [(1, 4, 1), (0, 0, 0), (24, 3, 12), (0, 0, 0), (23, 7, 3), (1, 4, 1)]
    assert parts([None]) == parts(pa.nulls(1, pa.timestamp("s"))) == [(0, 0, 0)]


def test_the_default_may_be_another_id_or_none(parse):
    assert parse([None], type="time", part="month", default_value=12)["values"] == [12]
    assert parse([None], type="time", part="month", default_value="") == {"values": [], "lengths": [0]}


def test_a_sequence_of_times(parse):
    got = parse(["2024-02-01;;2024-12-31 10:00", None], type="time", part="month", sequence_length=5)
    assert got == {"values": [2, 0, 12, 0], "lengths": [3, 1]}


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(st.integers(-(10**8), 2 * 10**9), min_size=1, max_size=8))
def test_typed_columns_and_their_csv_agree_with_datetime(parts, seconds):
    moments = [datetime.fromtimestamp(second, ZoneInfo("America/New_York")) for second in seconds]
    want = [(moment.hour + 1, moment.isoweekday(), moment.month) for moment in moments]
    table = pa.table({"epoch": seconds, "stamp": pa.array(seconds, pa.timestamp("s", "Asia/Tokyo"))})
    csv.write_csv(table, file := io.BytesIO())
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(table.column_names, pa.string()))
    twin = csv.read_csv(io.BytesIO(file.getvalue()), convert_options=as_text)
    for column in (*table.columns, *twin.columns):
        assert parts(column, timezone="America/New_York", unit="s") == want


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ([20240331], {}, "20240331 is a number, and the feature has no unit"),
        (["20240331"], {}, "'20240331' is a number, and the feature has no unit"),
        ([EPOCH * 1000], {"unit": "s"}, "outside the years 1 to 9999"),
        ([float("inf")], {"unit": "s"}, "outside the years 1 to 9999"),
        (["2024-02-28", "2024-02-30", "2024-03-01"], {}, "'2024-02-30' is not a date"),
        (["31/03/2024"], {}, "'31/03/2024' is not a date"),
        ([b"\xff"], {}, "is not a date"),
        ([None], {"timezone": "Mars/Olympus"}, "not a time zone"),
        ([None], {"default_value": 25}, "an id from 0 to 24"),
    ],
)
def test_mistakes_are_refused(parse, column, options, message):
    with pytest.raises(RecError, match=message):
        parse(column, type="time", part="hour", **options)


@pytest.mark.parametrize(
    ("cell", "pattern"),
    [(24033123, "%y%m%d%H"), (" 31.3.2024 23:30", "%d.%m.%Y %H:%M"), ("Mar 31 24 11 PM", "%b %d %y %I %p")],
)
def test_a_format_reads_other_spellings(parts, cell, pattern):
    assert parts([cell, None], format=pattern) == [(24, 7, 3), (0, 0, 0)]


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("31.02.2024", {}, "not a time of the form"),
        ("31.03.24", {}, "not a time of the form"),
        ("31.03.2024", {"timezone": "Europe/Oslo"}, "read as written"),
        ("31.03.2024", {"format": "dd.mm.yyyy"}, "format needs"),
    ],
)
def test_what_does_not_fit_a_format_is_refused(parts, cell, options, message):
    with pytest.raises(RecError, match=message):
        parts([cell], **{"format": "%d.%m.%Y"} | options)
