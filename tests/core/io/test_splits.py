"""What holds for every file format."""

import pickle
import shutil
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pytest
from reading import read, reader_of, saved, table_of, write

import rec
import rec_csv
import rec_parquet
from rec import RecError, Split
from rec.runtime.world import World


@pytest.fixture(params=["csv", "parquet"])
def numbered(request, tmp_path):
    """Writes files of the given numbers of rows, numbered throughout, and gives their folder."""

    def numbered(*counts, folder=tmp_path / "data", pad="x" * 20):
        start = 0
        for index, count in enumerate(counts):
            ids = pa.array(range(start, start := start + count), pa.int64())
            table = pa.table({"n": ids, "pad": pa.repeat(pad, count)})
            write(f"{folder}/{index}.{request.param}", table)
        return folder

    return numbered


@pytest.mark.parametrize("counts", [(1,), (9, 9, 1), (0, 5, 0), (30_000,), (30_000, 7, 9000)])
@pytest.mark.parametrize("ranks", [1, 3])
def test_each_row_is_read_once_over_all_ranks(numbered, counts, ranks):
    folder = numbered(*counts)
    shares = [reader_of(folder, ["n"]).to_batches(1000, world=World(rank, ranks)) for rank in range(ranks)]
    rows = [n for share in shares for batch in share for n in batch["n"].to_pylist()]
    assert sorted(rows) == list(range(sum(counts)))


@pytest.mark.parametrize("counts", [(120_000,), (40_000,) * 3, (100_000, 15_000, 5000)])
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_get_even_shares(numbered, counts, ranks):
    folder = numbered(*counts)
    for rank in range(ranks):
        batches = reader_of(folder, ["n"]).to_batches(4096, world=World(rank, ranks))
        assert sum(map(len, batches)) == pytest.approx(120_000 / ranks, rel=0.1)


def test_tiny_files_stay_whole(numbered):
    assert len(reader_of(numbered(9, 9, 1)).plan_splits(64)) == 3


def test_reading_resumes_from_any_cursor(numbered):
    folder = numbered(70_000, pad="x," * 40)  # Quotes keep a CSV split longer than a block.
    reader = reader_of(folder, ["n"])
    split = reader.plan_splits(2)[-1]
    chunks = list(reader.read_split(split, None))
    assert len(chunks) > 1
    for index, chunk in enumerate(chunks):
        rest = reader_of(folder, ["n"]).read_split(Split(**saved(asdict(split))), saved(chunk.cursor))
        assert list(rest) == chunks[index + 1 :]


def test_a_changed_file_is_noticed_and_a_copied_one_is_not(numbered, tmp_path):
    folder = numbered(5)
    [split] = reader_of(folder).plan_splits(1)
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert next(reader_of(copy).read_split(split, None)).rows["n"].to_pylist() == [0, 1, 2, 3, 4]
    write(split.origin, pa.table({"n": [4, 3, 2, 1, 0], "pad": ["x" * 20] * 5}))
    with pytest.raises(RecError, match="has changed"):
        next(reader_of(folder).read_split(split, None))


def test_remote_files_are_split_and_read(numbered, bucket):
    assert read(numbered(20_000, 3, folder=bucket), ["n"], parts=3) == {"n": list(range(20_003))}


def test_a_reader_can_be_sent_to_a_worker(numbered):
    reader = reader_of(numbered(3), ["n"])
    reader.plan_splits(1)
    assert table_of(pickle.loads(pickle.dumps(reader))).to_pydict() == {"n": [0, 1, 2]}


def test_datasets_name_their_readers(numbered):
    folder = numbered(2)
    dataset = rec_csv.CsvDataset if list(folder.glob("*.csv")) else rec_parquet.ParquetDataset
    assert issubclass(dataset, rec.BaseDataset)
    assert read(folder, ["n"], type=dataset.__name__) == {"n": [0, 1]}


def test_a_run_resumes_on_moved_files_unless_their_folders_give_other_values(numbered, tmp_path):
    reader = reader_of(numbered(5, 5, folder=tmp_path / "old/day=1"))
    next(batches := reader.to_batches(3))
    batches.close()
    state = saved(reader.state_dict())
    moved = (tmp_path / "old").rename(tmp_path / "new")
    (reader := reader_of(moved)).load_state_dict(state)
    assert next(reader.to_batches(100))["n"].to_pylist() == list(range(3, 10))
    (moved / "day=1").rename(moved / "day=2")
    with pytest.raises(RecError, match="folders was"):
        reader_of(moved).load_state_dict(state)


def test_a_plan_for_one_rank_resumes_evenly_on_more(numbered):
    folder = numbered(1_100_000, pad="x")
    reader = reader_of(folder, ["n"])
    next(batches := reader.to_batches(1000))
    batches.close()
    shares = []
    for rank in range(2):
        (resumed := reader_of(folder, ["n"])).load_state_dict(saved(reader.state_dict()))
        shares.append(
            np.concatenate([batch["n"] for batch in resumed.to_batches(50_000, world=World(rank, 2))])
        )
    assert len(shares[0]) == pytest.approx(len(shares[1]), rel=0.3)
    assert np.array_equal(np.sort(np.concatenate(shares)), np.arange(1000, 1_100_000))


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_progress_is_known_from_the_first_batch(tmp_path, name):
    write(tmp_path / name, pa.table({"x": np.random.default_rng(0).random(1_000_000)}))
    reader = reader_of(tmp_path / name)
    assert sum(split.rows for split in reader.plan_splits(1)) == pytest.approx(1_000_000, rel=0.1)
    for count, _ in enumerate(reader.to_batches(100_000), 1):
        assert reader.state_dict()["fraction"] == pytest.approx(count / 10, rel=0.1)


def test_cheap_cuts_never_fall_inside_a_quoted_cell(tmp_path):
    cells = ["plain" * 20] * 30_000 + ["two\nlines," * 300_000] + ["plain" * 20] * 30_000
    write(tmp_path / "a.csv", pa.table({"text": cells}))
    assert read(tmp_path / "a.csv") == {"text": cells}
