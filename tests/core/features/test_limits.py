"""A small input cannot make a batch take much memory."""

import tracemalloc
from contextlib import contextmanager
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rec
from rec.columns import rows
from rec.loading.long_histories import HistoryShortener
from rec_parquet import ParquetReader

HASHED = {"hash_bucket_size": 1000}
COMBO = {"type": "combo", "expression": ["user:a", "b"], "separator": "|", **HASHED}
LOOKUP = {"type": "lookup", "map": "user:a", "key": "b", "separator": "|"}


def parser_of(**options):
    return rec.DataParser.from_config([{"name": "x", **options}])


def words(count, separator="|", form="{}"):
    return separator.join(form.format(number) for number in range(count))


@contextmanager
def allocating_under(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "a", "b", "message"),
    [
        (COMBO, [words(100)], [words(100)] * 2000, "20,000,000 combinations"),
        (COMBO, ["w" * 100_000], [words(100)] * 100, "bytes of text"),
        (LOOKUP, [words(30_000, form="{}:1")], ["7"] * 8000, "240,000,000 copies"),
        (
            LOOKUP | {"sequence_delim": ";"},
            [words(5000, form="{}:1")],
            [words(5000, ";")],
            "25,000,000 values",
        ),
        (
            {"type": "id", "expression": "user:a", "sequence_delim": ";", **HASHED},
            [words(5000, ";")],
            ["7"] * 5000,
            "25,000,000 values",
        ),
        (
            {"type": "overlap", "query": "a", "title": "b", "separator": "|", "method": "proximity_min_dist"},
            [words(40_000)],
            [words(40_000)],
            "comparisons",
        ),
    ],
    ids=[
        "combinations",
        "long words",
        "a map for each row",
        "a map for each item",
        "a history for each row",
        "terms",
    ],
)
def test_too_much_is_refused_before_it_is_made(options, a, b, message):
    parser, columns = parser_of(**options), {"a": pa.array(a), "b": pa.array(b)}
    parser.parse({"a": pa.array(["1:1"]), "b": pa.array(["1", "2"])})  # Compiling allocates too.
    with allocating_under(50), pytest.raises(rec.RecError, match=f"feature 'x'.*{message}.*the limit is"):
        parser.parse(columns)


@pytest.mark.parametrize("options", [{}, {"use_mask": True}], ids=["shortcut", "full step"])
@pytest.mark.parametrize("form", ["text", "dictionary", "list"])
def test_a_long_history_is_cut_before_it_is_expanded(options, form):
    history = [number % 10 for number in range(50_000)]
    column = pa.array([history if form == "list" else ";".join(map(str, history)), None]).take([0, 1] * 40)
    column = column.dictionary_encode() if form == "dictionary" else column
    parser = parser_of(type="id", num_buckets=10, sequence_length=5, default_value=9, **options)
    parser.parse({"x": column})
    with allocating_under(2):
        tensors = parser.parse({"x": column})
    assert tensors["x.values"].tolist() == [0, 1, 2, 3, 4, 9] * 40


def test_features_that_are_each_within_the_limit_have_one_together(monkeypatch):
    for module in ("columns.limits", "features.engine.steps"):
        monkeypatch.setattr(f"rec.{module}.MAX_VALUES_PER_BATCH", 10_000)
    crosses = [{"name": f"x{number}", **COMBO} for number in range(4)]
    columns = {"a": pa.array([words(60)]), "b": pa.array([words(60)] * 2)}
    assert len(rec.DataParser.from_config(crosses[:2]).parse(columns)["x1.values"]) == 7200
    with pytest.raises(rec.RecError, match=r"feature 'x2'.*21,600 values, with the features before it"):
        rec.DataParser.from_config(crosses).parse(columns)

    vectors = [
        {
            "name": name,
            "type": "raw",
            "value_dim": 9000,
            "normalizer": "method=zscore,mean=0,standard_deviation=1",
        }
        for name in "abc"
    ]
    wide = dict.fromkeys("abc", pa.array([[1.0] * 9000]))
    assert rec.DataParser.from_config(vectors).parse(wide)["c.values"].sum() == 9000


def test_a_history_without_a_length_has_a_limit():
    column = pa.array([";" * 500_000] * 40)
    with pytest.raises(rec.RecError, match=r"the limit is 16,777,216\n.*set sequence_length"):
        parser_of(type="id", sequence_delim=";", **HASHED).parse({"x": column})


@pytest.mark.parametrize("as_list", [False, True])
def test_a_reader_drops_what_no_feature_keeps_of_a_history_unless_the_column_is_kept(tmp_path, as_list):
    histories = [list(range(1000)), None, [7]]
    column = histories if as_list else [each and ";".join(map(str, each)) for each in histories]
    pq.write_table(pa.table({"x": column}), tmp_path / "rows.parquet")
    source = ParquetReader.Config(uri=[str(tmp_path / "rows.parquet")])
    parser = parser_of(type="id", num_buckets=1000, sequence_length=2, default_value=9)

    class Dataset(rec.BaseDataset):
        reader_cls = ParquetReader

    (short,) = Dataset(source, parser, batch_size=3).reader.to_batches(3)
    assert short.nbytes < 200
    assert parser.parse(short)["x.values"].tolist() == [0, 1, 9, 7]
    (batch,) = Dataset(source, parser, batch_size=3, keep=["x"])
    assert batch.kept_columns["x"].to_pylist() == column


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), "category", pa.list_(pa.int64())], ids=str)
@pytest.mark.parametrize("first", [[7], None])
def test_long_histories_after_short_ones_are_decoded_a_few_at_a_time(tmp_path, monkeypatch, kind, first):
    monkeypatch.setattr("rec_parquet.reader._CHUNK_BYTES", 1 << 16)
    histories = [first] + [[7]] * 100 + [[1] * 2000] * 400
    if isinstance(kind, pa.ListType):
        column = pa.array(histories, kind)
    else:
        text = pa.array([each and ";".join(map(str, each)) for each in histories])
        column = text.dictionary_encode() if isinstance(kind, str) else text.cast(kind)
    pq.write_table(pa.table({"x": column}), tmp_path / "rows.parquet")
    reader = ParquetReader(ParquetReader.Config(uri=[str(tmp_path / "rows.parquet")]))
    parser = parser_of(type="id", num_buckets=10, sequence_length=2)
    reader.shorten = HistoryShortener(parser.features, "dag")
    (split,) = reader.make_plan(1).splits
    chunks = [chunk.rows for chunk in reader.read_chunks(split, None)]
    assert max(map(len, chunks)) <= 64
    values = [value for each in chunks for value in parser.parse(each)["x.values"].tolist()]
    assert values == (first or []) + [7] * 100 + [1] * 800


def test_a_users_large_map_is_not_copied_for_all_items_at_once(monkeypatch):
    monkeypatch.setattr(rows, "_COPIES_AT_A_TIME", 10_000)
    parser = parser_of(**LOOKUP, normalizer="none")
    columns = {"a": pa.array([words(1000, form="{0}:{0}")]), "b": pa.array(range(1000))}
    parser.parse(columns)
    with allocating_under(4):
        assert parser.parse(columns)["x.values"].flatten().tolist() == list(range(1000))


def test_slices_of_rows_give_what_the_whole_batch_gives(monkeypatch):
    draw = np.random.default_rng(0)
    maps = [words(count, form="{0}:v{0}") for count in draw.integers(0, 9, 30)]
    keys = [";".join(map(str, draw.integers(0, 9, count))) for count in draw.integers(0, 5, 30)]
    parser = parser_of(**LOOKUP, **HASHED, sequence_length=3)
    batches = [
        {"a": pa.array(a), "b": pa.array(b)} for a, b in [(maps, keys), (maps[:1], keys), (maps, keys[:1])]
    ]

    def parsed():
        return [{key: each.tolist() for key, each in parser.parse(batch).items()} for batch in batches]

    whole = parsed()
    monkeypatch.setattr(rows, "_COPIES_AT_A_TIME", 7)
    assert parsed() == whole


def test_a_combo_of_uneven_cells_follows_their_product():
    draw = np.random.default_rng(0)
    cells = {name: [[f"{name}{n}" for n in range(draw.integers(4))] for _ in range(40)] for name in "abc"}
    expected = [["_".join(each) for each in product(*row)][:5] for row in zip(*cells.values(), strict=True)]
    crossed = parser_of(type="combo", expression=list(cells), value_dim=5, **HASHED)
    found = crossed.parse({name: pa.array(column) for name, column in cells.items()})
    plain = parser_of(type="id", **HASHED).parse({"x": pa.array(expected)})
    assert [each.tolist() for each in found.values()] == [each.tolist() for each in plain.values()]
