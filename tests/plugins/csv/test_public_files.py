"""Files that others wrote, read with no option but their encoding."""

import csv
import gzip

import pyarrow.parquet as pq
import pytest
from reading import read, reader_of, table_of

from rec import RecError
from rec.parsing.parser import DataParser


def as_text(path, **options):
    names = reader_of(path, **options).schema.names
    return [list(row) for row in zip(*read(path, text=names, **options).values(), strict=True)]


@pytest.mark.parametrize("name", ["movies", "ratings", "users"])
def test_movielens_1m(shared, name):
    path = shared / f"data/raw/ml-1m/{name}.dat"
    expected = [line.split("::") for line in path.read_text("latin-1").splitlines()]
    assert as_text(path, encoding="latin-1") == expected


def test_criteo(shared):
    path = shared / "data/raw/criteo.tsv"
    assert as_text(path) == [line.split("\t") for line in path.read_text().splitlines()]


def test_census(shared):
    with gzip.open(path := shared / "data/census/census-income.test.gz", "rt") as lines:
        expected = [(row[1], row[41]) for row in csv.reader(lines, skipinitialspace=True)]
    assert list(zip(*read(path, ["c1", "c41"]).values(), strict=True)) == expected


@pytest.mark.parametrize("name", ["delta_binary_packed", "delta_byte_array"])
def test_parquet_files_hold_what_their_makers_expect(shared, name):
    with (shared / f"data/parquet/{name}_expect.csv").open(newline="") as lines:
        _, *expected = csv.reader(lines)
    rows = zip(*read(shared / f"data/parquet/{name}.parquet").values(), strict=True)
    assert [["" if cell is None else str(cell) for cell in row] for row in rows] == expected


def test_sparks_far_times_do_not_wrap_round(shared):
    times = table_of(reader_of(shared / "data/parquet/int96_from_spark.parquet"))["a"]
    expected = [1704141296123456, 1704070800000000, 253402225200000000, 1735599600000000, None]
    assert times.cast("int64").to_pylist()[:5] == expected  # The sixth overflowed in Spark itself.


def test_every_parquet_column_is_read_and_then_used_or_refused_by_name(shared):
    refused = set()
    for path in (shared / "data/parquet").glob("*.parquet"):
        table = table_of(reader_of(path))
        expected = pq.read_table(path, coerce_int96_timestamp_unit="us")
        assert table.columns == expected.columns, path.name
        for name in table.column_names[:8]:
            feature = {"type": "id", "name": "f", "expression": f"item:{name}", "hash_bucket_size": 9}
            parser = DataParser.from_config([feature | {"embedding_dim": 4}])
            try:
                assert len(parser.parse(table_of(reader_of(path, [name])))["f.lengths"]) == len(table)
            except RecError as error:
                refused.add((name, repr(name) in str(error)))
    assert ("nested_struct", True) in refused
    assert all(is_named for _, is_named in refused)
