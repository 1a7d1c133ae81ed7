import csv
import gzip
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import read, write, writing

from rec import FileWriter, RecError, World
from rec.io.writer import resolve_sink
from rec.plugins.registry import Plugins

TABLE = pa.table({"id": ["007", "a,b", 'say "hi"\n'], "score": [0.1, None, 2.5]})
formats = pytest.mark.parametrize("name", ["out.csv", "out.parquet"])


class ThreadWorld:
    """A `World` whose ranks are threads."""

    def __init__(self, rank, barrier, board):
        self.rank, self.size, self._barrier, self._board = rank, barrier.parties, barrier, board

    def gather(self, value):
        self._board[self.rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values

    def from_leader(self, work):
        return self.gather(work() if self.rank == 0 else None)[0]


def write_on_ranks(uri, *tables):
    """Each rank's error, or None."""
    barrier, board = threading.Barrier(len(tables), timeout=20), [None] * len(tables)

    def run(rank):
        with writing(uri, TABLE.schema, ThreadWorld(rank, barrier, board)) as writer:
            writer.write(tables[rank])

    with ThreadPoolExecutor(len(tables)) as pool:
        return [future.exception() for future in [pool.submit(run, rank) for rank in range(len(tables))]]


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz", "a.csv.zst", "a.csv.bz2", "a[1].parquet"])
def test_chunked_sliced_and_empty_rows_make_exactly_the_file_named(tmp_path, name):
    with writing(tmp_path / "new" / name, TABLE.schema) as writer:
        writer.write(TABLE.to_batches()[0].slice(0, 0))
        writer.write(TABLE.to_batches()[0].slice(1, 2))
        writer.write(pa.concat_tables([TABLE.slice(0, 1), TABLE.slice(0, 0), TABLE]).select(["score", "id"]))
        assert not (tmp_path / "new" / name).exists()
    assert listing(tmp_path / "new") == [name]
    assert read(tmp_path / "new" / name) == TABLE.take([1, 2, 0, 0, 1, 2]).to_pydict()


@formats
def test_no_rows_still_make_a_file(tmp_path, name):
    write(tmp_path / name, TABLE.slice(0, 0))
    assert read(tmp_path / name) == {"id": [], "score": []}


@formats
def test_an_error_leaves_the_earlier_output_alone(put, tmp_path, name):
    def interrupted():
        with writing(path, TABLE.schema) as writer:
            writer.write(TABLE)
            raise KeyboardInterrupt

    path = put(name, "earlier")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert (listing(tmp_path), path.read_text()) == ([name], "earlier")


@formats
@pytest.mark.parametrize("is_remote", [False, True])
def test_ranks_write_a_folder_that_replaces_and_is_replaced(tmp_path, bucket, name, is_remote):
    filesystem, folder = fsspec.url_to_fs(bucket if is_remote else str(tmp_path))
    uri = f"{bucket if is_remote else tmp_path}/{name}"
    write(uri, TABLE.slice(2))
    assert write_on_ranks(uri, TABLE.slice(0, 1), TABLE.slice(0, 0), TABLE.slice(1)) == [None] * 3
    assert read(uri) == TABLE.to_pydict()
    assert write_on_ranks(uri, TABLE.slice(1, 1), TABLE.slice(0, 1)) == [None] * 2
    assert read(uri) == TABLE.take([1, 0]).to_pydict()
    write(uri, TABLE)
    assert read(uri) == TABLE.to_pydict()
    assert filesystem.find(folder) == [f"{folder}/{name}"]


def test_one_ranks_failure_to_finish_publishes_nothing(tmp_path, monkeypatch):
    def finish(self, real=FileWriter.finish):
        if self.world.rank == 1:
            raise RecError("disk full")
        return real(self)

    monkeypatch.setattr(FileWriter, "finish", finish)
    errors = write_on_ranks(tmp_path / "out.csv", TABLE, TABLE)
    assert [str(error) for error in errors] == ["rank 1: disk full", "disk full"]
    assert listing(tmp_path) == []


@pytest.mark.parametrize("was_ours", [False, True])
def test_a_folder_with_someone_elses_file_is_refused(put, tmp_path, was_ours):
    if was_ours:
        write_on_ranks(tmp_path / "out.csv", TABLE, TABLE)
    theirs = put("out.csv/part-00007.csv", "theirs")
    with pytest.raises(RecError, match="part-00007"), writing(tmp_path / "out.csv", TABLE.schema):
        pytest.fail("work began")
    assert theirs.read_text() == "theirs"


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("file/out.csv", [("a", pa.int64())], "cannot be written"),
        ("out.csv", [("a", pa.int64()), ("a", pa.string())], "two columns named 'a'"),
        ("out.csv", [("a", pa.map_(pa.string(), pa.int64()))], "column 'a'"),
        ("out.csv", [("a", pa.list_(pa.list_(pa.list_(pa.int64()))))], "column 'a'"),
        ("out.parquet", [("a", pa.struct([]))], "column 'a'"),
    ],
)
def test_what_cannot_be_written_is_refused_before_any_work(put, tmp_path, name, fields, message):
    put("file")
    with pytest.raises(RecError, match=message), writing(tmp_path / name, pa.schema(fields)):
        pytest.fail("work began")
    assert listing(tmp_path) == ["file"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_come_back_from_csv_exactly(tmp_path, dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(16_000), dtype)
    values = values[~np.isnan(values)]
    write(tmp_path / "a.csv", pa.table({"x": values}))
    assert np.array_equal(np.loadtxt(tmp_path / "a.csv", dtype, skiprows=1), values)
    assert np.array_equal(np.array(read(tmp_path / "a.csv")["x"], dtype), values)


def test_lists_are_joined_in_csv(tmp_path):
    table = pa.table({"a": [[9], [1, 2], None, []], "b": [[[9.0]], [[1.5, 2], [3]], [[], [4]], None]}).slice(
        1
    )
    write(tmp_path / "a.csv", table)
    assert (tmp_path / "a.csv").read_text() == 'a,b\n1\x032,1.5\x032;3\n,;4\n"",\n'
    options = {"separator": "|", "sequence_separator": "/", "delimiter": ";", "with_header": False}
    write(tmp_path / "a.csv.gz", table, **options)
    assert gzip.decompress((tmp_path / "a.csv.gz").read_bytes()) == b'1|2;1.5|2/3\n;/4\n"";\n'


def test_a_list_value_that_holds_the_separator_is_refused(tmp_path):
    with pytest.raises(RecError, match=r"column 'a'.*'x\|y'"):
        write(tmp_path / "a.csv", pa.table({"a": [["x|y"]]}), separator="|")


def test_a_lone_empty_cell_is_not_a_blank_line(tmp_path):
    write(tmp_path / "a.csv", pa.table({"a": [1, None, 2]}))
    assert list(csv.reader((tmp_path / "a.csv").read_text().splitlines())) == [["a"], ["1"], [""], ["2"]]


def test_parquet_gathers_small_batches_into_one_compressed_group(tmp_path):
    write(tmp_path / "a.parquet", pa.concat_tables([TABLE] * 50), compression="zstd")
    metadata = pq.read_metadata(tmp_path / "a.parquet")
    assert (metadata.num_row_groups, metadata.row_group(0).column(0).compression) == (1, "ZSTD")


def test_a_sink_is_a_uri_or_options():
    assert resolve_sink("scores.v2.CSV.gz", Plugins()).type == "csv"
    assert resolve_sink("memory://bucket/a.csv?version=1.2", Plugins()).type == "csv"
    assert resolve_sink({"uri": "scores", "type": "parquet"}, Plugins()).compression == "snappy"
    with pytest.raises(RecError, match="delimter"):
        resolve_sink({"uri": "a.csv", "delimter": ";"}, Plugins())
    for value, message in [("scores", "extension"), (["a.csv"], "one path"), ("a.xlsx", "xlsx")]:
        with pytest.raises(RecError, match=message):
            resolve_sink(value, Plugins())


def test_a_rank_interrupted_during_the_commit_discards_nothing(tmp_path):
    staging = tmp_path / "staging"
    staging.mkdir()

    class Interrupted(World):
        steps = iter([str(staging)])

        def gather(self, value):
            return [value] * self.size

        def from_leader(self, work):
            if shared := next(self.steps, None):
                return shared
            raise KeyboardInterrupt

    with (
        pytest.raises(KeyboardInterrupt),
        writing(tmp_path / "a.parquet", TABLE.schema, Interrupted(1, 2)) as out,
    ):
        out.write(TABLE)
    assert pq.read_table(staging) == TABLE
