"""A run keeps what it has trained when something fails, and leaves other people's files alone."""

import json
from pathlib import Path

import pytest
from cluster import run_on_ranks
from interruptions import assert_same_export, on_call
from toy import Project, rows

import rec

HOOK = """
import os, rec

@rec.hookimpl
def HOOK(job):
    if not os.path.exists(mark := job.model_dir + "/failed"):
        open(mark, "w").close()
        raise ConnectionError("no tracker")
"""
IN_ORDER = "data.shuffle=false"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("unbroken")).run(IN_ORDER).export_dir


def spoil(project, name, row):
    labels = getattr(project, f"{name}_rows")["label"].to_pylist()
    project.replace(name, "label", [*labels[:row], 2, *labels[row + 1 :]])


def add_failing_hook(project, hook):
    (project.folder / "tracker.py").write_text(HOOK.replace("HOOK", hook))
    project.define(plugins=["tracker.py"])


@pytest.mark.parametrize(("hook", "step"), [("rec_step", 1), ("rec_evaluation", 4), ("rec_checkpoint", 10)])
def test_a_failing_hook_costs_no_step(project, unbroken, hook, step):
    add_failing_hook(project, hook)
    with pytest.raises(ConnectionError):
        project.run(IN_ORDER, "train.eval_every_steps=4")
    assert project.checkpoint_steps() == [step]
    assert_same_export(project.run(IN_ORDER, "train.eval_every_steps=4").export_dir, unbroken)


def test_a_hook_that_exits_costs_no_step(project):
    (project.folder / "quit.py").write_text(
        "import rec, sys\n@rec.hookimpl\ndef rec_step():\n    sys.exit(3)"
    )
    project.define(plugins=["quit.py"])
    with pytest.raises(SystemExit, match="3"):
        project.run()
    assert project.checkpoint_steps() == [1]


def run_into_failure(job_file):
    with pytest.raises(ConnectionError):
        rec.run(rec.load_job(job_file))


def test_all_ranks_save_when_a_hook_fails_on_one(project):
    add_failing_hook(project, "rec_step")
    run_on_ranks(2, run_into_failure, project.job_file)
    assert project.checkpoint_steps() == [1]


@pytest.mark.parametrize(("every_steps", "step"), [("null", 10), (4, 4)])
def test_a_bad_evaluation_row_costs_no_step(project, unbroken, every_steps, step):
    overrides = [IN_ORDER, f"train.eval_every_steps={every_steps}"]
    spoil(project, "eval", 199)
    with pytest.raises(rec.RecError, match="label 2"):
        project.run(*overrides)
    assert project.checkpoint_steps() == [step]
    project.write("eval", rows(200, seed=1))
    assert_same_export(project.run(*overrides).export_dir, unbroken)


def test_a_bad_training_row_leaves_a_checkpoint_and_once_mended_leaves_no_trace(project, unbroken):
    spoil(project, "train", 400)
    with pytest.raises(rec.RecError, match="label 2"):
        project.run(IN_ORDER)
    assert project.checkpoint_steps() == [6]
    project.write("train", rows(640))
    assert_same_export(project.run(IN_ORDER).export_dir, unbroken)
    assert project.checkpoint_steps() == [10]


@pytest.mark.parametrize(
    "name",
    [
        "metrics.json",
        "sharding.txt",
        "profile.json",
        "export/export.json",
        "checkpoints/step-000000007/a.bin",
    ],
)
def test_a_run_is_refused_where_it_would_replace_a_file(project, name):
    own = project.model_dir / name
    own.parent.mkdir(parents=True)
    own.write_text('{"mine": 1}')
    with pytest.raises(rec.RecError, match="which rec did not write"):
        rec.run(project.job(), profile=True)
    assert own.read_text() == '{"mine": 1}'


def test_files_put_into_a_run_outlast_pruning_and_a_new_export_through_a_link(project):
    project.run()
    served = project.export.rename(project.folder / "served")
    project.export.symlink_to(served)
    names = ["export/scores.csv", "export/tables/a.txt", "export/notes/b.txt", "checkpoints/step-000000010/c"]
    for name in names:
        (project.model_dir / name).parent.mkdir(exist_ok=True)
        (project.model_dir / name).write_text(name)
    project.run("train.num_epochs=2", "train.checkpoint.keep=1")
    assert [(project.model_dir / name).read_text() for name in names] == names
    assert (project.export.is_symlink(), rec.load_model(served).step) == (True, 20)
    assert [path.name for path in project.model_dir.glob("checkpoints/step-000000010/*")] == ["c"]


def test_files_beside_an_export_outlast_one_that_is_interrupted(project, cli, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    project.run()
    (project.export / "scores.csv").write_text("mine")
    with monkeypatch.context() as patch:
        on_call(patch, Path, "rename", 3, interrupt)
        cli("export", project.job_file)
    assert not (project.export / "scores.csv").exists()
    project.run()
    assert (project.export / "scores.csv").read_text() == "mine"


def test_an_export_fills_an_empty_metrics_file_and_leaves_another_persons(project, cli):
    result, file = project.run(), project.model_dir / "metrics.json"
    file.write_text("")
    assert cli("export", project.job_file)[0] == 0
    assert json.loads(file.read_text())["metrics"] == result.metrics
    file.write_text("mine")
    assert (cli("export", project.job_file)[0], file.read_text()) == (0, "mine")


def test_two_runs_cannot_share_their_checkpoints_but_one_may_move(project):
    shared = f"train.checkpoint.uri={project.folder / 'saved'}"
    project.run(shared)
    with pytest.raises(rec.RecError, match=f"holds the checkpoints of the run in {project.model_dir}"):
        project.run_in("other", shared, "train.num_epochs=2")
    project.model_dir.rename(project.folder / "moved")
    assert project.run_in("moved", shared, "train.num_epochs=2").step == 20
