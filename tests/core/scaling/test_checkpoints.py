"""When checkpoints are written, which are kept, and what becomes of bad ones."""

import json
import shutil
from types import SimpleNamespace

import fsspec
import pytest
import torch
from cluster import run_on_ranks
from fsspec.implementations.memory import MemoryFileSystem
from interruptions import assert_same_export
from toy import Project

import rec
from rec.checkpoint import checkpoint
from rec.train import timers
from rec.train.stepper import Stepper

RANDOM = ["data.shuffle=true", "data.shuffle_buffer_size=3", "model.dropout=0.2"]
OFTEN = [*RANDOM, "train.checkpoint.every_steps=4"]
STOPPING = ["train.sparse_optimizer.lr=0.3", "train.early_stopping={metric: log_loss, patience: 3}"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("unbroken")).run(*RANDOM, "train.num_steps=14")


def folder_of(project, step):
    return project.model_dir / "checkpoints" / f"step-{step:09d}"


def flip_a_bit(folder):
    file = max(folder.glob("*.distcp"), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def edit_manifest(folder, old, new):
    text = (folder / "checkpoint.json").read_text()
    assert old in text
    (folder / "checkpoint.json").write_text(text.replace(old, new))


def test_saves_by_minutes(project, monkeypatch):
    steps, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda self: steps.append(step(self)))
    monkeypatch.setattr(timers, "time", SimpleNamespace(monotonic=lambda: 25.0 * len(steps)))
    project.run("train.checkpoint={every_minutes: 1, keep: 9}")
    assert project.checkpoint_steps() == [3, 6, 9, 10]


def test_saves_by_epochs_land_after_each_nth_and_at_the_end(project):
    for epochs in (3, 5):
        project.run(f"train.num_epochs={epochs}", "train.checkpoint={every_epochs: 2, keep: 9}")
    assert project.checkpoint_steps() == [20, 30, 40, 50]


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda folder: next(folder.glob("*.distcp")).unlink(),
        lambda folder: (folder / ".metadata").write_bytes(b""),
        lambda folder: (folder / "checkpoint.json").write_text('{"format_ver'),
        lambda folder: edit_manifest(folder, '"epochs_done": 0', '"epochs_done": 1'),
    ],
    ids=["tensor bit", "tensor file", "metadata", "manifest cut", "manifest digit"],
)
def test_a_damaged_newest_is_reported_and_the_one_before_used(project, cli, unbroken, damage):
    project.run(*OFTEN, "train.num_steps=8")
    damage(folder_of(project, 8))

    status, printed = cli("run", project.job_file, *OFTEN, "train.num_steps=14")
    assert status == 0
    assert f"damaged, so the one before it is used: {folder_of(project, 8)}" in printed
    assert "Resuming after step 4." in printed
    assert_same_export(project.export, unbroken.export_dir)


def test_a_save_that_was_cut_short_is_ignored_and_prunes_nothing(project, cli, monkeypatch):
    def write_or_interrupt(path, *arguments, write=checkpoint.write_whole):
        if path == str(folder_of(project, 8) / "checkpoint.json"):
            raise KeyboardInterrupt
        write(path, *arguments)

    overrides = [*OFTEN, "train.checkpoint.keep=1"]
    monkeypatch.setattr(checkpoint, "write_whole", write_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        project.run(*overrides)
    assert list(folder_of(project, 8).glob("*.distcp"))

    status, printed = cli("run", project.job_file, *overrides, "train.checkpoint.every_steps=5")
    assert (status, "damaged" in printed, "Resuming after step 4." in printed) == (0, False, True)
    assert list(project.model_dir.glob("checkpoints/*")) == [folder_of(project, 10)]
    assert_same_export(project.export, project.run_in("unbroken", *RANDOM).export_dir)


def test_a_damaged_checkpoint_does_not_count_among_those_kept(project):
    project.run(*OFTEN, "train.num_steps=8")
    flip_a_bit(folder_of(project, 8))
    project.run(*RANDOM)
    assert project.checkpoint_steps() == [4, 10]


def test_the_checkpoint_before_the_newest_keeps_its_own_best(project, cli):
    overrides = [*STOPPING, "train.eval_every_steps=2", "train.checkpoint.every_steps=1"]
    overrides.append("data.shuffle=false")
    assert project.run(*overrides, "train.num_steps=4").step == 4
    assert project.checkpoint_steps() == [2, 3, 4]
    flip_a_bit(folder_of(project, 4))
    status, printed = cli("export", project.job_file, *overrides)
    assert (status, "weights of step 2" in printed) == (0, True)


def test_a_damaged_best_is_reported_before_training_goes_on(project, cli):
    best = project.run(*STOPPING, "train.num_epochs=50").step
    flip_a_bit(folder_of(project, best))
    longer = [*STOPPING, "train.early_stopping.patience=4", f"train.num_steps={best + 40}"]
    status, printed = cli("run", project.job_file, *longer)
    assert (status, "The best checkpoint is damaged" in printed) == (0, True)
    assert json.loads((project.model_dir / "metrics.json").read_text())["step"] == best + 40


def test_a_run_whose_checkpoints_are_all_damaged_is_refused(project, cli):
    project.run(*OFTEN)
    for step in (8, 10):
        flip_a_bit(folder_of(project, step))
    status, printed = cli("run", project.job_file, *OFTEN)
    assert (status, "every checkpoint is damaged" in printed) == (2, True)
    assert project.checkpoint_steps() == [8, 10]


def test_a_newer_format_is_refused_and_not_passed_over(project, cli):
    project.run(*OFTEN)
    edit_manifest(folder_of(project, 10), '"format_version": 2', '"format_version": 3')
    status, printed = cli("run", project.job_file, *OFTEN)
    assert (status, "has format 3, and this release reads up to 2" in printed) == (2, True)


@pytest.fixture
def bucket(tmp_path):
    """A URI in memory, with a password in it."""
    uri = f"memory://me:hunter2@{tmp_path.name}/saved"
    yield uri
    fs, path = fsspec.url_to_fs(uri)
    if fs.exists(path):
        fs.rm(path, recursive=True)


@pytest.mark.parametrize("scheme", ["memory", "file"])
def test_a_run_resumes_from_other_storage_once_model_dir_is_lost(project, cli, unbroken, bucket, scheme):
    uri = bucket if scheme == "memory" else f"file://{project.folder}/saved"
    overrides = [*OFTEN, f"train.checkpoint.uri={uri}"]
    project.run(*overrides, "train.num_steps=7")
    assert not (project.model_dir / "checkpoints").exists()
    shutil.rmtree(project.model_dir)

    status, printed = cli("run", project.job_file, *overrides, "train.num_steps=14")
    assert (status, "Resuming after step 7." in printed) == (0, True)
    assert_same_export(project.export, unbroken.export_dir)
    fs, path = fsspec.url_to_fs(uri)
    assert sorted(name[-2:] for name in fs.ls(path, detail=False)) == ["12", "14"]
    written = [fs.cat_file(name) for name in fs.find(path)]
    written += [file.read_bytes() for file in project.model_dir.rglob("*") if file.is_file()]
    assert b"hunter2" not in b"".join(written) + printed.encode()


@pytest.mark.parametrize("failing", ["_open", "exists", "cat_file"])
def test_failing_storage_is_reported_without_its_password(project, cli, bucket, monkeypatch, failing):
    def refuse(self, path, *arguments, **options):
        raise PermissionError(f"no access to {path}")

    project.run(f"train.checkpoint.uri={bucket}")
    monkeypatch.setattr(MemoryFileSystem, failing, refuse)
    status, printed = cli("run", project.job_file, f"train.checkpoint.uri={bucket}", "train.num_epochs=2")
    assert (status, "no access" in printed, "hunter2" in printed) == (2, True, False)


def run_on_a_disk_of_its_own(job_file):
    folder = job_file.parent / f"disk{torch.distributed.get_rank()}"
    with pytest.raises(rec.RecError) as refusal:
        rec.run(rec.load_job(job_file, [f"model_dir={folder}"]))
    return refusal.value.what


def test_ranks_that_do_not_share_their_storage_are_refused_at_the_start(project):
    refusals = run_on_ranks(2, run_on_a_disk_of_its_own, project.job_file)
    assert refusals == ["rank 1 does not see the files that rank 0 writes here"] * 2
