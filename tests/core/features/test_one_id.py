"""One value is one id, whatever its type, its layout and its way in."""

import json
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import rec
from rec.export.columns import as_rows, to_column
from rec.features.item_index import ItemIndex
from rec.parsing.labels import named_labels
from rec_csv import CsvReader
from rec_kafka.json_messages import infer_json, read_json
from rec_parquet import ParquetReader
from rec_serve.arrow_body import read_table, write_table
from rec_serve.json_values import to_array
from rec_serve.limits import Limits

HASHED = {"type": "id", "hash_bucket_size": 2**62}
UNITS = ["s", "ms", "us", "ns"]
ZONES = ["UTC", "Europe/Oslo", "-03:30"]


class Sample(NamedTuple):
    """Values that end with a missing one."""

    words: list[str | None]
    """The id of each, as Python writes it."""
    columns: list[pa.Array]
    json: list | None = None
    """The same values as JSON has them, where that is not as text."""


def sample(values, words, kinds, *, more=(), as_json=None):
    columns = [pa.array([*values, None], kind) for kind in kinds]
    return Sample([*words, None], [*columns, *more], as_json and [*as_json, None])


def samples(draw):
    def some(make):
        return [make() for _ in range(8)]

    def moment(step):
        return (
            datetime(1950, 1, 1) + draw.randrange(2**32) * timedelta(seconds=1) + draw.randint(1, 999) * step
        )

    def spelt(flag):
        return "".join(draw.choice([letter.lower(), letter.upper()]) for letter in str(flag))

    flags = [True, False, *some(lambda: draw.random() < 0.5)]
    texts = [
        pa.array([*map(spelt, flags), None], kind) for kind in (pa.string(), pa.string_view(), pa.binary())
    ]
    bytes_of_flags = pa.ExtensionArray.from_storage(
        pa.bool8(), pa.array([*(3 * f for f in flags), None], "int8")
    )
    yield sample(
        flags, [str(int(f)) for f in flags], [pa.bool_()], more=[*texts, bytes_of_flags], as_json=flags
    )

    decimals = [pa.decimal32(9, 4), pa.decimal64(18, 9), pa.decimal128(38, 9), pa.decimal256(60, 30)]
    floats = [pa.float16(), pa.float32(), pa.float64()]
    integers = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
    whole = [0, 100, *some(lambda: draw.randrange(128))]
    more = [pa.array([*whole, None]).cast(kind) for kind in floats]
    yield sample(whole, map(str, whole), integers + decimals, more=more, as_json=[float(n) for n in whole])

    large = some(lambda: draw.randrange(2**63, 2**64))
    yield sample(large, map(str, large), [pa.uint64(), pa.decimal128(20, 0), decimals[-1]], as_json=large)

    tenths = some(lambda: f"{draw.randint(-20, 20)}.{draw.randint(1, 9)}")
    tiny = some(lambda: f"0.0000000{draw.randint(1, 9)}")
    for words, kinds, widths in [(tenths, decimals, floats), (tiny, decimals[1:], floats[1:])]:
        numbers = [float(word) for word in words]
        more = [pa.array([*numbers, None]).cast(kind, safe=False) for kind in widths]
        yield sample(map(Decimal, words), words, [], more=more, as_json=numbers if words is tenths else None)
        yield sample([Decimal(word) for word in words], words, kinds)

    days = some(lambda: date(1950, 1, 1) + timedelta(draw.randrange(50_000)))
    midnights = [pa.array([*days, None]).cast(pa.timestamp(unit)) for unit in UNITS]
    yield sample(days, map(str, days), [pa.date32(), pa.date64()], more=midnights)

    for first, precision in enumerate(["seconds", "milliseconds", "microseconds"]):
        step, units = timedelta(seconds=1) / 1000**first, UNITS[first:]
        moments = some(lambda step=step: moment(step))
        yield sample(moments, [m.isoformat(" ", precision) for m in moments], map(pa.timestamp, units))
        instants = [m.replace(tzinfo=UTC) for m in moments]
        zoned = [pa.timestamp(unit, draw.choice(ZONES)) for unit in units]
        yield sample(instants, [m.isoformat(" ", precision) for m in instants], zoned)
        clocks = [m.time() for m in moments] + [time()] * (first == 0)
        kinds = [pa.time32(unit) if unit in UNITS[:2] else pa.time64(unit) for unit in units]
        yield sample(clocks, [clock.isoformat(precision) for clock in clocks], kinds)
        counts = [0, *some(lambda: draw.randint(-(10**6), 10**6))]
        seconds = [f"{Decimal(count).scaleb(-3 * first).normalize():f}" for count in counts]
        yield sample([count * step for count in counts], seconds, map(pa.duration, units))

    uuids = some(lambda: UUID(int=draw.getrandbits(128)))
    yield sample([each.bytes for each in uuids], map(str, uuids), [pa.uuid()])

    written = ["007", "5.20", "1e3", "yes", "Truer", "is_true", "fals", " true", "Łódź", "2026-03-01T10:00"]
    yield sample(written, written, [pa.string(), pa.large_string(), pa.string_view(), pa.large_binary()])


SAMPLES = [each for seed in range(2) for each in samples(random.Random(seed))]
EACH_SAMPLE = pytest.mark.parametrize("given", SAMPLES, ids=lambda given: str(given.columns[0].type))


def layouts(column):
    offsets, rows = np.arange(len(column) + 1, dtype=np.int32), np.arange(len(column), dtype=np.int32)
    yield column
    yield pa.concat_arrays([column[:3], column])[3:]
    yield pa.chunked_array([column[:3], column[:0], column[3:]])
    yield pa.DictionaryArray.from_arrays(rows, column)
    yield pa.ListArray.from_arrays(offsets, column)
    yield pa.LargeListViewArray.from_arrays(rows, np.ones_like(rows), column)
    yield pa.FixedSizeListArray.from_arrays(column, 1)
    if column.type in (pa.bool_(), pa.float32(), pa.timestamp("ms"), pa.decimal128(38, 9)):
        yield pc.run_end_encode(column)


class Stream:
    """A frame of another library, such as Polars."""

    def __init__(self, table):
        self._table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self._table.__arrow_c_stream__(requested_schema)


def read_file(reader, path):
    (rows,) = reader(reader.Config(uri=[str(path)]), columns=["x"], text_columns=["x"]).to_batches(100)
    return rows["x"]


@pytest.fixture(scope="module")
def ids_of():
    """The ids of a column, and with `pyfg` those of text exactly as it is written."""
    parsers = {
        name: rec.DataParser.from_config([{"name": "x", **HASHED}], conventions=name)
        for name in ("rec", "pyfg")
    }

    def ids(column, conventions="rec"):
        tensors = parsers[conventions].parse({"x": column})
        return tensors["x.values"].tolist(), tensors["x.lengths"].tolist()

    return ids


@EACH_SAMPLE
def test_every_type_and_layout_gives_the_id_of_the_usual_text(ids_of, given):
    expected = ids_of(pa.array(given.words), "pyfg")
    for column in given.columns:
        for form in layouts(column):
            assert ids_of(form) == expected, form.type
        assert ids_of(column[:0]) == ([], [])


@EACH_SAMPLE
def test_every_way_in_gives_the_same_ids(ids_of, given, tmp_path):
    expected = ids_of(pa.array(given.words), "pyfg")
    for column in given.columns:
        table = pa.table({"x": column})
        pq.write_table(table, tmp_path / "rows.parquet")
        ways = {
            "Parquet": read_file(ParquetReader, tmp_path / "rows.parquet"),
            "stream": to_column("x", as_rows(Stream(table))["x"]),
            "HTTP Arrow": read_table(write_table(table), Limits())["x"],
        }
        if column.type not in (pa.bool8(), pa.uuid(), pa.uint64()):  # pandas would round a uint64 with nulls.
            ways["pandas"] = to_column("x", as_rows(table.to_pandas())["x"])
        for way, arrived in ways.items():
            assert ids_of(arrived) == expected, (way, column.type)

    values = given.json or given.words
    lines = "".join(f"{row},{'' if value is None else value}\n" for row, value in enumerate(values))
    (tmp_path / "rows.csv").write_text(f"row,x\n{lines}", encoding="utf-8")
    messages = [json.dumps({"x": value}).encode() for value in values]
    ways = {
        "CSV": read_file(CsvReader, tmp_path / "rows.csv"),
        "Kafka JSON": read_json(messages, infer_json(messages, ["x"]))["x"],
        "Kafka JSON, declared as text": read_json(messages, pa.schema({"x": pa.string()}))["x"],
        "HTTP JSON": to_array(values, ()),
        "HTTP JSON, among text": to_array([*values, "text"], ())[:-1],
        "a Python list": to_column("x", values),
    }
    for way, arrived in ways.items():
        assert ids_of(arrived) == expected, way


@EACH_SAMPLE
def test_values_match_their_text_wherever_they_are_compared(given):
    words = given.words[:-1]
    known = list(dict.fromkeys(words))
    numbered = {word: number for number, word in enumerate(known)}
    places = [numbered[word] for word in words]
    features = [
        {"name": "listed", "type": "id", "expression": "x", "vocab_list": known},
        {"name": "crossed", "type": "combo", "expression": ["x", "const:c"],
         "vocab_list": [f"{word}_c" for word in known]},
        {"name": "by_key", "type": "lookup", "map": "of_text", "key": "x"},
        {"name": "by_map", "type": "lookup", "map": "of_values", "key": "text"},
        {"name": "equal", "type": "overlap", "query": "x", "title": "text", "method": "is_equal"},
        {"name": "mapped", "type": "combine", "expression": "x", "value_map": numbered},
    ]  # fmt: skip
    parser, offsets = rec.DataParser.from_config(features), np.arange(len(words) + 1, dtype=np.int32)
    for column in (column[:-1] for column in given.columns):
        columns = {"x": column, "text": pa.array(words)}
        columns["of_text"] = pa.array([f"{word}:{row}" for row, word in enumerate(words)])
        columns["of_values"] = pa.MapArray.from_arrays(offsets, column, pa.array(offsets[:-1]))
        found = {key: tensor.flatten().tolist() for key, tensor in parser.parse(columns).items()}
        assert found["listed.values"] == found["crossed.values"] == [2 + place for place in places]
        assert found["by_key.values"] == found["by_map.values"] == list(range(len(words)))
        assert found["equal.values"] == [1] * len(words)
        assert found["mapped.values"] == places
        assert ItemIndex(pa.array(known)).find(column).tolist() == places
        assert ItemIndex(column).find_lists(pa.array(words), ";").values.tolist() == list(
            map(words.index, words)
        )
        assert named_labels(column, numbered).to_pylist() == places


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"num_buckets": 2}, [1, 0]),
        ({"vocab_list": ["True", "FALSE"]}, [2, 3]),
        ({"vocab_list": [0, 1]}, [3, 2]),
        ({"vocab_dict": {"true": 5, "false": 4}}, [5, 4]),
    ],
)
def test_a_table_may_spell_true_and_false_in_any_way(parse, options, ids):
    options = {**options, "conventions": "rec"}
    for column in ([True, False], ["tRue", "False"], [1, 0]):
        assert parse(column, **options)["values"] == ids
    assert parse(["TRUE;false"], sequence_length=2, **options)["values"] == ids
    assert parse(["True:2\x1dFalse:3"], weighted=True, **options)["values"] == ids
    default, true, false = parse([None, True, False], default_value="True", **options)["values"]
    assert default == true != false


def test_timestamps_have_one_id_however_pandas_or_arrow_wrote_them(ids_of):
    words = ["2026-03-01", "2026-03-01 06:00:00", "2026-03-01 00:00:10", "2026-03-10 00:00:00.500"]
    for count, units in [(3, UNITS), (4, UNITS[1:])]:
        expected = ids_of(pa.array(words[:count]), "pyfg")
        for unit in units:
            typed = pa.array(words[:count]).cast(pa.timestamp(unit))
            by_pandas = pa.array(typed.to_pandas().to_csv(index=False, header=False).splitlines())
            for column in (typed, typed.cast(pa.string()), by_pandas, by_pandas.dictionary_encode()):
                assert ids_of(column) == expected
    others = pa.array(
        ["sale-03-01 00:00:00", "2026-03-01 00:00:00.5", "2026-03-01 00:00:00.000001", "00:00:00"]
    )
    assert ids_of(others) == ids_of(others, "pyfg")


def test_a_duration_is_a_number_of_seconds_in_any_unit(parse):
    for unit in UNITS[1:]:
        column = pa.array([timedelta(seconds=1.5)], pa.duration(unit))
        assert parse(column, type="raw", conventions="rec")["values"] == [[1.5]]


@pytest.mark.parametrize("column", [[True, False], ["TRUE", "false"]])
def test_a_vocabulary_of_joined_words_may_spell_booleans_as_words(parse, column):
    options = {"conventions": "rec", "vocab_list": ["True_a", "0_a"]}
    assert parse(column, type="combo", expression=["x", "const:a"], **options)["values"] == [2, 3]
    lookup = {"type": "lookup", "key": "x", "map": "const:true:a|False:a", "separator": "|", "need_key": True}
    assert parse(column, **lookup, **options)["values"] == [2, 3]


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([True]), "1"),
        (pa.array([0], pa.timestamp("ms")), "1970-01-01 00:00:00.000"),
        (pa.array([0], pa.timestamp("s", "Europe/Oslo")), "1970-01-01 01:00:00+0100"),
        (pa.array([1500], pa.duration("ms")), "1500"),
        (pa.array([Decimal(0)], pa.decimal128(38, 9)), "0E-9"),
        (pa.array([1e-7]), "1e-7"),
        (pa.array([b"sixteen letters!"], pa.uuid()), "sixteen letters!"),
    ],
    ids=str,
)
def test_pyfgs_conventions_keep_arrows_own_text(ids_of, column, text):
    assert ids_of(column, "pyfg") == ids_of(pa.array([text]), "pyfg")


def test_pyfgs_conventions_take_true_as_written(ids_of):
    assert len(set(ids_of(pa.array(["True", "true", "1"]), "pyfg")[0])) == 3
