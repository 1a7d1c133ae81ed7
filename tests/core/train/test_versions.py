"""Publishing an export as a step of its own, listing versions, and rolling back."""

import json
import shutil

import pytest
from interruptions import on_call
from object_stores import s3  # noqa: F401
from toy import Project

import rec
from rec.export.publish import roll_back
from rec.export.versions import Versions
from rec.io.file_systems import locate
from rec.runtime.files import checksum
from rec_serve.metrics import Metrics
from rec_serve.version import Source
from rec_serve.watcher import Watcher


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The exports of seven days, whose step is their day. They differ only in a comment."""
    project = Project(tmp_path_factory.mktemp("days"))
    project.run("train.num_steps=1")
    found = {day: shutil.copytree(project.export, project.folder / str(day)) for day in range(1, 8)}
    for day, folder in found.items():
        with (folder / "job.yaml").open("a") as file:
            file.write(f"# Day {day}\n")
        manifest = json.loads((folder / "export.json").read_text())
        with (folder / "job.yaml").open("rb") as file:
            manifest["checksums"]["job.yaml"] = checksum(file)
        manifest |= {"step": day, "time": f"2026-03-0{day}T00:00:00Z"}
        (folder / "export.json").write_text(json.dumps(manifest))
    return found


class Shelf:
    """The commands, on one URI."""

    def __init__(self, uri, cli, exports):
        self.uri, self._cli, self._exports = uri, cli, exports
        self.fs, self.path = locate(uri)

    def publish(self, day, *flags):
        return self._cli("publish", self._exports[day], self.uri, *flags)

    def fill(self, *days):
        assert [self.publish(day)[0] for day in days] == [0] * len(days)

    def rollback(self, *flags):
        return self._cli("rollback", self.uri, *flags)

    def current(self):
        return self._cli("versions", self.uri, "--current")[1].strip()

    def listed(self):
        """Each version's number, day and state."""
        rows = (line.split() for line in self._cli("versions", self.uri)[1].splitlines()[1:])
        return [(int(number), int(step), " ".join(state)) for number, _, step, _, *state in rows]

    def day(self):
        return rec.load_model(self.uri).step

    def files(self):
        self.fs.invalidate_cache()
        return self.fs.cat(self.fs.find(self.path))


@pytest.fixture
def shelf(request, cli, exports, tmp_path):
    on_s3 = getattr(request, "param", None) == "s3"
    return Shelf(f"{request.getfixturevalue('s3').uri if on_s3 else tmp_path}/models", cli, exports)


def is_refused(result, cause):
    assert (result[0], cause in result[1]) == (2, True), result
    return True


@pytest.mark.parametrize("shelf", ["disk", "s3"], indirect=True)
def test_a_server_follows_a_rollback_and_no_repeated_step_undoes_it(shelf, cli):
    assert cli("versions", shelf.uri, "--current") == (0, "Nothing is published here yet.\n")
    shelf.fill(1, 2, 3)
    watcher = Watcher(Source(shelf.uri), Metrics())
    files = shelf.files()
    assert (shelf.publish(3)[0], shelf.files()) == (0, files)

    assert shelf.rollback()[0] == 0
    watcher.check()
    watcher.check()
    assert watcher.current.model.step == rec.load_model(shelf.current()).step == 2
    assert shelf.listed() == [(1, 1, ""), (2, 2, "in service"), (3, 3, "rolled back")]

    files = shelf.files()
    assert (shelf.rollback()[0], shelf.rollback("--to", 2)[0], shelf.publish(2)[0]) == (0, 0, 0)
    assert is_refused(shelf.publish(3), "was rolled back")
    assert is_refused(shelf.publish(1), "a later export")
    assert shelf.files() == files


def test_bad_versions_push_no_good_one_out_and_are_remembered_once_pruned(shelf):
    shelf.fill(1, 2)
    for day in (3, 4, 5, 6):
        shelf.fill(day)
        assert (shelf.rollback()[0], shelf.day()) == (0, 2)
    shelf.fill(7)
    bad = [(5, 5, "rolled back"), (6, 6, "rolled back")]
    assert shelf.listed() == [(1, 1, ""), (2, 2, ""), *bad, (7, 7, "in service")]
    assert is_refused(shelf.publish(3), "was rolled back")
    assert is_refused(shelf.rollback("--to", 3), "there is no version '3'")
    assert (shelf.rollback()[0], shelf.day()) == (0, 2)


def test_three_versions_are_kept_and_a_pruned_one_does_not_return_unforced(shelf):
    shelf.fill(1, 2, 3, 4)
    assert [name[-15:-9] for name in sorted(shelf.fs.ls(f"{shelf.path}/versions"))] == [
        f"00000{number}" for number in (2, 3, 4)
    ]
    assert is_refused(shelf.publish(1), "a later export")
    assert (shelf.publish(1, "--force")[0], shelf.day()) == (0, 1)


def test_a_rollback_goes_to_any_kept_version_and_can_be_taken_back(shelf, exports):
    shelf.fill(1, 2, 3)
    assert shelf.rollback("--to", rec.load_model(exports[1]).export_id)[0] == 0
    assert shelf.listed() == [(1, 1, "in service"), (2, 2, "rolled back"), (3, 3, "rolled back")]
    assert shelf.rollback("--to", "000003")[0] == 0
    assert shelf.listed() == [(1, 1, ""), (2, 2, "rolled back"), (3, 3, "in service")]
    assert shelf.publish(2, "--force")[0] == shelf.publish(2, "--force")[0] == 0
    assert (shelf.rollback()[0], shelf.day()) == (0, 3)


def test_a_rollback_needs_a_sound_earlier_version(shelf):
    assert is_refused(shelf.rollback(), "no version is published")
    shelf.fill(1)
    assert is_refused(shelf.rollback(), "no earlier version")
    layers = f"{shelf.current()}/layers.safetensors"
    shelf.fill(2)
    shelf.fs.pipe_file(layers, shelf.fs.cat_file(layers)[:-1] + b"?")
    assert is_refused(shelf.rollback(), "layers.safetensors: this file of the version is missing or damaged")
    assert shelf.day() == 2


def test_replaces_refuses_once_another_version_is_in_service(shelf, monkeypatch):
    assert shelf.publish(1, "--replaces", "")[0] == shelf.publish(1, "--replaces", "")[0] == 0
    assert is_refused(shelf.publish(2, "--replaces", ""), "--replaces")
    assert shelf.publish(2, "--replaces", shelf.current())[0] == 0
    on_call(monkeypatch, Versions, "_upload_file", 2, lambda: roll_back(shelf.uri))
    assert is_refused(shelf.publish(3, "--replaces", shelf.current()), "--replaces")
    assert shelf.listed() == [(1, 1, "in service"), (2, 2, "rolled back")]


def test_a_published_export_is_published_elsewhere_but_not_over_a_plain_one(shelf, cli, exports, bucket):
    shelf.fill(2)
    assert (cli("publish", shelf.uri, bucket)[0], rec.load_model(bucket).step) == (0, 2)
    assert is_refused(cli("publish", shelf.uri, exports[1]), "holds a plain export")
    assert is_refused(cli("publish", exports[1], exports[1] / "inner"), "own export")
    assert not (exports[1] / "versions").exists()


def test_a_run_that_publishes_does_not_undo_a_rollback(shelf, project, cli):
    shelf.fill(7)
    job = [project.job_file, f"export.uri={shelf.uri}", "train.num_steps=2"]
    assert (cli("run", *job)[0], shelf.day(), shelf.rollback()[0]) == (0, 2, 0)
    assert is_refused(cli("run", *job), "was rolled back")
    assert is_refused(cli("export", *job), "was rolled back")
    assert is_refused(cli("run", *job, "train.num_steps=3"), "was rolled back")
    assert shelf.day() == 7
    assert (cli("export", *job)[0], shelf.day()) == (0, 3)
    assert (cli("run", *job, "train.num_steps=4")[0], shelf.day()) == (0, 4)
