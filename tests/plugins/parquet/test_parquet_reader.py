import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import read, reader_of, table_of

from rec import RecError


def test_harmless_differences_between_files_are_reconciled(tmp_path):
    tables = [
        {"n": pa.array([1], pa.int32()), "s": pa.array(["a"]).dictionary_encode(), "l": [[1]], "x": [1]},
        {"l": [[]], "s": pa.array(["b"], pa.large_string()), "n": [2**60 + 1], "x": ["unused"]},
        {"n": pa.array([None], pa.float64()), "s": pa.array([None], pa.float64()), "l": [None]},
    ]
    for index, columns in enumerate(tables):
        pq.write_table(pa.table(columns), tmp_path / f"{index}.parquet")
    expected = {"s": ["a", "b", None], "n": [1, 2**60 + 1, None], "l": [[1], [], None]}
    assert read(tmp_path, ["s", "n", "l"]) == expected


@pytest.mark.parametrize("second", [{"a": ["1"]}, {"a": [[1]]}, {"b": [1]}])
def test_files_that_disagree_stop_before_reading(tmp_path, second):
    pq.write_table(pa.table({"a": [1]}), tmp_path / "1.parquet")
    pq.write_table(pa.table(second), tmp_path / "2.parquet")
    with pytest.raises(RecError, match="column 'a'") as caught:
        reader_of(tmp_path, ["a"]).plan_splits(1)
    assert caught.value.where == str(tmp_path / "2.parquet")


def test_a_declared_type_settles_a_disagreement(tmp_path):
    pq.write_table(pa.table({"a": [1]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": ["x"]}), tmp_path / "2.parquet")
    assert read(tmp_path, input_fields=[{"name": "a", "type": "string"}]) == {"a": ["1", "x"]}


def test_a_long_id_is_never_rounded_to_match_another_file(tmp_path):
    pq.write_table(pa.table({"a": [2**60 + 1]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": [1.0]}), tmp_path / "2.parquet")
    with pytest.raises(RecError, match=rf"1\.parquet, column 'a'.*{2**60 + 1}"):
        read(tmp_path)


def test_folders_give_columns(tmp_path):
    pq.write_to_dataset(pa.table({"day": ["01", "02", "02"], "a.b": [1, 2, 3]}), tmp_path, ["day"])
    assert read(tmp_path) == {"a.b": [1, 2, 3], "day": ["01", "02", "02"]}
    assert read(tmp_path, ["day"]) == {"day": ["01", "02", "02"]}


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-20], lambda data: data[:4] + b"\xff" * 60 + data[64:]],
    ids=["empty", "cut short", "bad page"],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"a": range(1000)}), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RecError) as caught:
        read(path)
    assert caught.value.where == str(path)


def test_a_huge_row_group_is_never_held_whole(tmp_path):
    path, rows = tmp_path / "a.parquet", 4_000_000
    pq.write_table(pa.table({"a": np.arange(rows)}), path, row_group_size=rows, compression="none")
    reader = reader_of(path)
    before, most, total = pa.total_allocated_bytes(), 0, 0
    for chunk in reader.read_split(*reader.plan_splits(1), None):
        most = max(most, pa.total_allocated_bytes() - before)
        total += int(chunk.rows["a"].to_numpy().sum())
    assert total == rows * (rows - 1) // 2
    assert most < path.stat().st_size / 4


def test_row_groups_are_cut_only_when_too_few_and_then_sparingly(tmp_path):
    table = pa.table({"a": np.arange(480_000)})
    for group_rows in [60_000, 480_000]:
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=group_rows)
        assert [split.size for split in reader_of(tmp_path).plan_splits(32)] == [60_000] * 8


def test_files_of_other_writers_read_as_arrow_reads_them(shared):
    for path in (shared / "data/parquet").glob("*.parquet"):
        expected = pq.read_table(path, coerce_int96_timestamp_unit="us")  # Nanoseconds would overflow.
        assert table_of(reader_of(path)).columns == expected.columns, path.name


def test_cuts_move_to_nearby_row_group_edges(tmp_path):
    pq.write_table(pa.table({"a": np.arange(1_000_000)}), tmp_path / "a.parquet", row_group_size=30_000)
    splits = reader_of(tmp_path).plan_splits(16)
    assert {split.extent["start"] % 30_000 for split in splits} == {0}
    assert sum(split.rows for split in splits) == 1_000_000


def test_repeated_long_text_comes_in_bounded_chunks(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.arange(40_000, dtype="i4") % 2, ["a" * 4000, "b" * 4000])
    pq.write_table(pa.table({"text": texts}), path := tmp_path / "a.parquet", store_schema=False)
    assert path.stat().st_size < 100_000
    reader = reader_of(path)
    chunks = [(len(rows), rows.nbytes) for rows, _ in reader.read_split(*reader.plan_splits(1), None)]
    assert sum(count for count, _ in chunks) == 40_000
    assert max(size for _, size in chunks) <= 32 << 20
