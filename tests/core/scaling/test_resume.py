"""Runs that are stopped, killed or starved of disk, and run again."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from commands import run_python, wait_until
from interruptions import Child, assert_same_export, on_call
from toy import rows

import rec
from rec.errors import Stopped
from rec.model.network import Network
from rec.task import commands as running
from rec.train.stepper import Stepper
from rec.train.training_state import TrainingState

RANDOM = ["data.shuffle=true", "data.shuffle_buffer_size=3", "model.dropout=0.2"]
STOPPING = [
    *RANDOM,
    "train.num_epochs=50",
    "train.eval_every_steps=4",
    "train.sparse_optimizer.lr=0.3",
    "train.early_stopping={metric: log_loss, patience: 3}",
]
FORK = multiprocessing.get_context("fork")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def last_state(model_dir):
    return json.loads(max(model_dir.glob("checkpoints/*/checkpoint.json")).read_text())["state"]


def exported_step(project):
    rec.load_model(project.export)
    return json.loads((project.export / "export.json").read_text())["step"]


@pytest.mark.long
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path):
    script = Path(__file__).parents[3] / "benchmarks" / "kills.py"
    status, out, err = run_python(tmp_path, script, "--kills", 5)
    assert status == 0, out + err
    assert out.count("killed at step") == 5
    assert "Bit-identical" in out


def test_signals_save_and_stop_and_the_rerun_ends_as_an_unbroken_run(project, cli, monkeypatch):
    unbroken = project.run_in("unbroken", *STOPPING)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    def stop(number, owner, name, count):
        with monkeypatch.context() as patch:
            on_call(patch, owner, name, count, lambda: signal.raise_signal(number))
            status, printed = cli("run", project.job_file, *STOPPING)
        state = last_state(project.model_dir)
        assert f"Stopped after step {state['step']}" in printed
        return status, state["step"], state["latest"] and state["latest"]["step"]

    assert stop(signal.SIGTERM, Stepper, "step", 3) == (143, 3, None)
    assert stop(signal.SIGINT, Network, "predictions", 2) == (130, 4, None)
    assert stop(signal.SIGINT, Stepper, "step", 6) == (130, 10, 8)  # The last step of an epoch.
    # Within the evaluation that will use up the run's patience.
    end = last_state(project.folder / "unbroken")["step"]
    batches_before = (end - 12) // 4 * 4
    assert stop(signal.SIGTERM, Network, "predictions", batches_before + 2) == (143, end, end - 4)

    assert project.run(*STOPPING).metrics == unbroken.metrics
    assert last_state(project.model_dir) == last_state(project.folder / "unbroken")
    assert last_state(project.model_dir)["evaluations_since_best"] == 3
    assert_same_export(project.export, unbroken.export_dir)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_a_second_ctrl_c_stops_at_once(project, monkeypatch):
    on_call(monkeypatch, Stepper, "step", 3, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        project.run()
    assert project.checkpoint_steps() == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda project: project.write("train-b", rows(320, seed=9)), ["train-b.parquet", "has changed"]),
        (lambda project: project.write("train-c", rows(10)), ["train-c.parquet", "was added"]),
        (lambda project: (project.folder / "train-b.parquet").unlink(), ["train-b.parquet", "has gone"]),
    ],
)
def test_changed_input_is_refused_before_tables_are_built(project, cli, monkeypatch, change, words):
    project.write("train-a", rows(320, seed=2))
    project.write("train-b", rows(320, seed=3))
    source = f"data.train={project.folder}/train-*.parquet"
    project.run(source, "train.num_steps=3")
    change(project)

    monkeypatch.setattr(TrainingState, "__init__", lambda *_: pytest.fail("the tables were built"))
    status, printed = cli("run", project.job_file, source, "train.num_steps=8")
    assert status == 2
    assert all(word in printed for word in words), printed
    assert project.checkpoint_steps() == [3]


def test_a_live_run_shuts_out_another_but_not_an_export_and_leaves_no_lock(project, cli, monkeypatch):
    overrides, held = ["train.num_epochs=2", "data.num_workers=1"], FORK.Event()

    def hold_in_second_epoch():
        on_call(monkeypatch, Stepper, "step", 13, lambda: (held.set(), time.sleep(120)))

    with Child(hold_in_second_epoch, "run", project.job_file, *overrides) as live:
        assert held.wait(120)
        wait_until(project.checkpoint_steps)
        status, printed = cli("run", project.job_file, *overrides)
        assert status == 2
        assert f"another run is using this folder (process {live.process.pid} " in printed
        assert cli("export", project.job_file)[0] == 0
        assert exported_step(project) == 10
    assert project.run(*overrides).step == exported_step(project) == 20


def test_a_run_neither_prunes_nor_exports_under_an_export(project, monkeypatch):
    project.run("train.checkpoint.keep=1")
    chosen, trained = FORK.Event(), FORK.Event()

    def start_export():
        go.set()
        assert chosen.wait(120)

    def hold_once_chosen():
        go.wait(120)
        on_call(monkeypatch, running, "export_checkpoint", 1, lambda: (chosen.set(), trained.wait(120)))

    go = FORK.Event()
    with Child(hold_once_chosen, "export", project.job_file) as exporting:
        on_call(monkeypatch, Stepper, "step", 1, start_export)
        on_call(monkeypatch, running, "_conclude", 1, trained.set)
        project.run("train.num_epochs=3", "train.checkpoint.keep=1")
        status, printed = exporting.wait()
    assert status == 0, printed
    assert "weights of step 10" in printed
    assert exported_step(project) == 30


@pytest.mark.parametrize("place", ["checkpoints", "export"])
def test_a_full_disk_is_named_in_one_line_and_harms_nothing(project, monkeypatch, place):
    unbroken = project.run_in("unbroken", "train.num_epochs=2")
    project.run()

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    owner, name = (Stepper, "step") if place == "checkpoints" else (running, "export_checkpoint")
    with Child(
        lambda: on_call(monkeypatch, owner, name, 1, fill), "run", project.job_file, "train.num_epochs=2"
    ) as child:
        status, printed = child.wait()
    assert status == 1
    assert "Traceback" not in printed
    assert "File too large" in printed.splitlines()[-1]
    assert str(project.model_dir / place) in printed.splitlines()[-1]
    assert exported_step(project) == 10
    assert len(list(project.model_dir.glob("checkpoints/*"))) == (1 if place == "checkpoints" else 2)
    assert_same_export(project.run("train.num_epochs=2").export_dir, unbroken.export_dir)


def test_a_crash_between_the_renames_of_an_export_is_repaired(project, monkeypatch):
    project.run()

    def die_between():
        on_call(
            monkeypatch, running, "export_checkpoint", 1, lambda: on_call(monkeypatch, Path, "rename", 2, die)
        )

    with Child(die_between, "run", project.job_file, "train.num_epochs=2") as child:
        child.process.join(120)
        assert child.process.exitcode == -signal.SIGKILL
    assert not project.export.exists()

    on_call(monkeypatch, Stepper, "step", 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped):
        project.run("train.num_epochs=3")
    assert exported_step(project) == 10
    assert project.run("train.num_epochs=3").step == exported_step(project) == 30
    assert not [path for path in project.model_dir.glob(".export.*") if path.is_dir()]


def test_an_earlier_trainings_export_of_the_same_step_is_not_kept(project, monkeypatch):
    expected = project.run_in("unbroken", "seed=7")
    project.run()
    shutil.rmtree(project.model_dir / "checkpoints")
    with Child(
        lambda: on_call(monkeypatch, running, "export_checkpoint", 1, die), "run", project.job_file, "seed=7"
    ) as child:
        child.process.join(120)
    assert project.checkpoint_steps() == [10]
    assert_same_export(project.run("seed=7").export_dir, expected.export_dir)
