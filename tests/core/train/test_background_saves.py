"""Checkpoints that are written while training goes on."""

import errno
import math
import os
import signal
import threading

import pytest
import torch
from cluster import run_on_ranks
from interruptions import on_call
from toy import Project

import rec
from rec.checkpoint import checkpoint, saver, staging
from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.state import RunState
from rec.runtime.resources import free_memory
from rec.train import timers
from rec.train.trainer import Trainer

OFTEN = ["train.checkpoint={every_steps: 4, keep: 9}", "model.dropout=0.2"]
LISTENER = """
import pathlib, rec

def note(job, event):
    with open(pathlib.Path(job.model_dir, "events"), "a") as file:
        print(event, file=file)

@rec.hookimpl
def rec_step(job, step): note(job, step.step)
@rec.hookimpl
def rec_checkpoint(job, step, path):
    assert pathlib.Path(path, "checkpoint.json").exists()
    note(job, f"saved-{step}")
"""


def saved_at(model_dir, step):
    saved = Checkpoint.open(str(model_dir / f"checkpoints/step-{step:09d}"))
    return saved.read(lambda name: True), saved.state.position


def assert_same_checkpoint(found, expected, step):
    (tensors, position), (expected_tensors, expected_position) = (
        saved_at(folder, step) for folder in (found, expected)
    )
    torch.testing.assert_close(tensors, expected_tensors, atol=0, rtol=0)
    assert (position or {}).get("places") == (expected_position or {}).get("places")


def hold_first_write(patch, then=lambda: None):
    """The write of step 4 begins only when step 7 has changed the weights. `then` is called at that point."""
    may_write = threading.Event()

    def release():
        may_write.set()
        then()

    on_call(patch, Checkpoint, "write", 1, lambda: may_write.wait(120))
    on_call(patch, Trainer, "_end_step", 7, release)


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    """A run on a machine that has no room for a copy."""
    project = Project(tmp_path_factory.mktemp("direct"))
    listen(project)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "free_memory", lambda: 0)
        project.run(*OFTEN)
    return project.model_dir


def listen(project):
    (project.folder / "listener.py").write_text(LISTENER)
    project.define(plugins=["listener.py"])


def test_without_room_for_a_copy_steps_wait_for_the_write(direct):
    assert (
        " ".join((direct / "events").read_text().split()) == "1 2 3 4 saved-4 5 6 7 8 saved-8 9 10 saved-10"
    )


def test_steps_go_on_and_the_checkpoint_holds_its_own_step(project, direct, monkeypatch):
    monkeypatch.setattr(staging, "_MAPPED_BYTES", 256)
    monkeypatch.setattr(saver, "_SECONDS_PER_BYTE", 1)  # Memory is reserved, as it is for large tables.
    hold_first_write(monkeypatch)
    listen(project)
    project.run(*OFTEN)
    events = (project.model_dir / "events").read_text().split()
    assert events.index("6") < events.index("saved-4") < events.index("9")
    assert [event for event in events if "saved" in event] == ["saved-4", "saved-8", "saved-10"]
    for step in (4, 8, 10):
        assert_same_checkpoint(project.model_dir, direct, step)


def test_a_stop_keeps_the_checkpoint_in_flight_and_adds_its_own(project, direct, monkeypatch):
    hold_first_write(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(rec.Stopped):
        project.run(*OFTEN)
    assert project.checkpoint_steps() == [4, 7]
    project.run(*OFTEN)
    assert_same_checkpoint(project.model_dir, direct, 10)


def test_an_error_in_a_later_step_keeps_the_checkpoint_in_flight(project, direct, monkeypatch):
    hold_first_write(monkeypatch, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        project.run(*OFTEN)
    assert project.checkpoint_steps() == [4]
    assert_same_checkpoint(project.model_dir, direct, 4)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_failed_write_stops_the_run_and_prunes_nothing(project, cli, monkeypatch):
    on_call(monkeypatch, Checkpoint, "_write_manifest", 2, fill_disk)
    status, printed = cli("run", project.job_file, "train.checkpoint={every_steps: 4, keep: 1}")
    assert (status, "No space left on device" in printed) == (1, True)
    assert [path.name for path in project.model_dir.glob("checkpoints/*")] == ["step-000000004"]


def run_three_ways(job_file):
    def job(name):
        return rec.load_job(job_file, [*OFTEN, "data.batch_size=32", f"model_dir={job_file.parent / name}"])

    is_second = torch.distributed.get_rank() == 1
    with pytest.MonkeyPatch.context() as patch:
        hold_first_write(patch)
        rec.run(job("background"))
    with pytest.MonkeyPatch.context() as patch:
        if is_second:
            patch.setattr(staging, "free_memory", lambda: 0)
        rec.run(job("direct"))
    with pytest.MonkeyPatch.context() as patch:
        if is_second:
            on_call(patch, checkpoint, "checksum", 1, fill_disk)
        with pytest.raises(OSError, match="No space left"):
            rec.run(job("failed"))


def test_ranks_agree_on_how_to_write_and_on_a_failure(project):
    run_on_ranks(2, run_three_ways, project.job_file)
    folder = project.job_file.parent
    for step in (4, 8):
        assert_same_checkpoint(folder / "background", folder / "direct", step)
    assert not list(folder.glob("failed/checkpoints/*/checkpoint.json"))


@pytest.mark.parametrize(
    ("override", "seconds"),
    [
        ("train.checkpoint.every_steps=5", 4),
        ("train.checkpoint.every_minutes=1", 54),
        ("train.num_epochs=2", 14),
        ("train.num_epochs=1", math.inf),
    ],
)
def test_the_next_save_is_foreseen_from_the_pace(project, monkeypatch, override, seconds):
    job, now = project.job(override), [0.0]
    monkeypatch.setattr(timers.time, "monotonic", lambda: now[0])
    clock = timers.Timers(job)
    for step in (1, 2, 3):  # A step takes two seconds, and an epoch has ten.
        now[0] += 2
        foreseen = clock.seconds_to_save(RunState(step=step), step / 10)
    assert foreseen == seconds


@pytest.mark.parametrize(("limit", "free"), [("max", 2048_000), ("900000", 500_000)])
def test_free_memory_heeds_a_containers_limit(tmp_path, limit, free):
    files = {"memory.max": limit, "memory.current": "700000", "memory.stat": "anon 5\ninactive_file 300000\n"}
    files |= {"groups": "0::/\n", "meminfo": "MemFree: 10 kB\nMemAvailable: 2000 kB\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path, tmp_path / "groups", tmp_path / "meminfo") == free
