import subprocess
import sys

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rec import DatasetScanner, RecError


def names(uris, root):
    return [file.uri.removeprefix(f"{root}/") for file in DatasetScanner(uris).scan()]


def test_a_folder_gives_its_data_files_in_order(put, tmp_path):
    for name in "b.csv sub/c.csv a.csv _SUCCESS .a.csv.crc a.crc .git/x _temporary/0/d.csv".split():  # noqa: SIM905
        put(name)
    assert names(tmp_path, tmp_path) == ["a.csv", "b.csv", "sub/c.csv"]
    assert names(f"{tmp_path}/*", tmp_path) == ["a.csv", "b.csv", "sub/c.csv"]
    assert names(f"{tmp_path}/**/*.csv", tmp_path) == ["a.csv", "b.csv", "sub/c.csv"]


def test_a_list_keeps_its_order_and_gives_each_file_once(put, tmp_path):
    put("a.csv")
    assert names([put("b.csv"), f"{tmp_path}/*.csv"], tmp_path) == ["b.csv", "a.csv"]


def test_a_hidden_file_or_folder_is_read_when_named(put, tmp_path):
    put(".cache/a.csv")
    assert names([put("_b.csv"), f"{tmp_path}/.cache/*.csv"], tmp_path) == ["_b.csv", ".cache/a.csv"]


def test_brackets_in_a_real_name_are_not_a_pattern(put, tmp_path):
    for name in ["a[1].csv", "a1.csv", "run[2]/é b.csv", "run2/other.csv"]:
        put(name)
    assert names(f"{tmp_path}/a[1].csv", tmp_path) == ["a[1].csv"]
    assert names(f"{tmp_path}/a[0-9].csv", tmp_path) == ["a1.csv"]
    assert names(f"{tmp_path}/run[2]", tmp_path) == ["run[2]/é b.csv"]
    assert names(f"{tmp_path}/run[2]/*.csv", tmp_path) == ["run[2]/é b.csv"]


def test_links_are_followed(put, tmp_path):
    real = put("real/a.csv", "12345")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/day").symlink_to(real.parent)
    (tmp_path / "data/b.csv").symlink_to(put("other/b.csv", "12345"))
    assert [file.size for file in DatasetScanner(tmp_path / "data").scan()] == [5, 5]


def test_key_value_folders_become_columns(put, tmp_path):
    path = put("lr=0.1/logs/day=007/city=S%C3%A3o/os=__HIVE_DEFAULT_PARTITION__/n=1.csv")
    for uri in [tmp_path / "lr=0.1/logs", tmp_path / "lr=0.1/logs/day=007", path]:
        assert DatasetScanner(uri).scan()[0].partitions == {"day": "007", "city": "São", "os": None}


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone.csv", "no such file"), ("*.tsv", "no file matches"), ("done", "no data file")],
)
def test_finding_nothing_is_an_error(put, tmp_path, name, message):
    put("done/_SUCCESS")
    with pytest.raises(RecError, match=message) as caught:
        DatasetScanner([put("a.csv"), tmp_path / name]).scan()
    assert caught.value.where == str(tmp_path / name)


def test_remote_files_are_found_and_opened(bucket):
    fsspec.filesystem("memory").pipe({f"{bucket}/d=1/a.csv": b"abc", f"{bucket}/_SUCCESS": b""})
    for uri in [bucket, f"{bucket}/*/*.csv", f"{bucket}/d=1/a.csv"]:
        [file] = DatasetScanner(uri).scan()
        with file.open() as stream:
            assert (stream.read(), file.size, file.partitions) == (b"abc", 3, {"d": "1"})


@pytest.mark.parametrize("scheme", ["s3", "oss", "gs"])
def test_a_missing_driver_names_its_extra(monkeypatch, scheme):
    def missing(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(RecError, match=rf"pip install 'rec-core\[{scheme}\]'") as caught:
        DatasetScanner(f"{scheme}://key:hunter2@bucket/a.csv").scan()
    assert "hunter2" not in str(caught.value)


def test_a_drivers_failure_shows_no_credential(monkeypatch):
    def refuse(self, path, **options):
        raise RuntimeError(f"denied: {path}")

    monkeypatch.setattr(MemoryFileSystem, "info", refuse)
    with pytest.raises(RecError, match="denied") as caught:
        DatasetScanner("memory://key:hunter/2@bucket/a.csv?token=opensesame").scan()
    assert caught.value.where == "memory://bucket/a.csv"
    assert "hunter" not in str(caught.value)
    assert "opensesame" not in str(caught.value)


def test_readers_and_writers_load_without_torch():
    code = (
        "import sys; from rec_csv import CsvReader, CsvWriter; "
        "from rec_parquet import ParquetReader, ParquetWriter; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_file_behind_a_link_comes_once_and_a_broken_link_is_named(put, tmp_path):
    put("v1/a.csv")
    (tmp_path / "latest").symlink_to(tmp_path / "v1")
    assert len(DatasetScanner(tmp_path).scan()) == 1
    (tmp_path / "b.csv").symlink_to(tmp_path / "gone")
    with pytest.raises(RecError, match="link") as caught:
        DatasetScanner(tmp_path).scan()
    assert caught.value.where == str(tmp_path / "b.csv")
