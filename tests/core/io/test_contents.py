import hashlib
import os
import shutil

import fsspec
import pytest
from core.io.memory import MemoryReader, source
from fsspec.implementations.memory import MemoryFileSystem
from toy import rows

import rec
from rec import RecError
from rec.io.files import scanner


def text(middle=0):
    """Long enough that its middle is far from both ends."""
    lines = [f"{n % 20},i{n % 30},a,0.5000000000000000,{n % 2}\n" for n in range(8000)]
    lines[4000] = f"0,i0,a,0.5000000000000000,{middle}\n"
    return "user,item,tags,price,label\n" + "".join(lines)


def contents(uri):
    return rec.open_reader(str(uri)).contents()


@pytest.fixture
def hashes(monkeypatch):
    """One item for each file that is hashed."""
    made, sha256 = [], hashlib.sha256
    monkeypatch.setattr(scanner, "hashlib", type("", (), {"sha256": lambda: made.append(1) or sha256()}))
    return made


def test_a_rewrite_that_keeps_size_and_time_is_noticed_and_a_copy_is_not(tmp_path):
    (path := tmp_path / "a.csv").write_text(text())
    before, stat = contents(path), path.stat()
    assert list(contents(shutil.copyfile(path, tmp_path / "b.csv")).values()) == [before[str(path)]]
    path.write_text(text(1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert contents(path) != before


def test_a_file_is_hashed_again_only_while_it_is_young(tmp_path, monkeypatch, hashes):
    (path := tmp_path / "a.csv").write_text(text())
    monkeypatch.setattr(scanner, "_CLOCK_TICK_SECONDS", 3600)
    assert (contents(path) == contents(path), len(hashes)) == (True, 2)
    monkeypatch.setattr(scanner, "_CLOCK_TICK_SECONDS", -1)
    assert (contents(path) == contents(path), len(hashes)) == (True, 3)


def test_a_remote_file_is_known_by_its_tag_or_else_by_its_bytes(tmp_path, monkeypatch, hashes):
    uri, store = f"memory://{tmp_path.name}/a.csv", fsspec.filesystem("memory")
    found = []
    for middle in (0, 1, 0):
        store.pipe(uri, text(middle).encode())
        found.append(contents(uri))
    assert found[0] == found[2] != found[1]
    info, tags = MemoryFileSystem.info, ["one"]
    monkeypatch.setattr(
        MemoryFileSystem, "info", lambda *given, **more: info(*given, **more) | {"ETag": tags[-1]}
    )
    before = contents(uri)
    tags.append("two")
    assert (contents(uri) != before, len(hashes)) == (True, 3)
    store.rm(uri)


def test_other_readers_cannot_tell():
    assert MemoryReader(source(3)).contents() == {}


def test_reading_outside_a_run_hashes_nothing(project, hashes):
    assert sum(batch.size for batch in rec.create_dataloader(project.job())) == 640
    assert not hashes


def test_a_run_resumes_on_a_moved_file_but_not_on_one_that_changed_in_its_middle(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    (path := project.folder / "a.csv").write_text(text())
    project.run("data.train=a.csv", "train.num_steps=2")
    path.write_text(text(1))
    with pytest.raises(RecError, match=r"a\.csv.*changed"):
        project.run("data.train=a.csv", "train.num_steps=4")
    path.unlink()
    (project.folder / "b.csv").write_text(text())
    assert project.run("data.train=b.csv", "train.num_steps=4").step == 4


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_pass_lists_the_files_anew(project, monkeypatch, num_workers):
    monkeypatch.chdir(project.folder)
    loader = rec.create_dataloader(project.job("data.train=tr*.parquet", f"data.num_workers={num_workers}"))
    project.write("train", rows(100))
    assert sum(batch.size for batch in loader) == 100
    project.write("tray", rows(30))
    assert sum(batch.size for batch in loader) == 130


def test_a_live_run_trains_and_evaluates_on_files_that_are_replaced_between_its_epochs(project):
    project.write("next", rows(128, seed=2))
    (project.folder / "swap.py").write_text(
        "import pathlib, shutil, rec\n"
        "here = pathlib.Path(__file__).parent\n"
        "@rec.hookimpl\n"
        "def rec_evaluation(evaluation):\n"
        "    with (here / 'measured').open('a') as file:\n"
        "        print(evaluation.rows, file=file)\n"
        "    for name in ('train', 'eval'):\n"
        "        shutil.copyfile(here / 'next.parquet', here / f'{name}.parquet')\n"
    )
    assert project.run(f"plugins=[{project.folder / 'swap.py'}]", "train.num_epochs=2").step == 10 + 2
    assert (project.folder / "measured").read_text().split() == ["200", "128"]
