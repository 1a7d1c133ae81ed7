"""A run that is taken up again after its files, its code or its place have changed."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from interruptions import assert_same_export
from sklearn.metrics import roc_auc_score
from toy import JOB, rows

import rec

STOPPING = "train.early_stopping={metric: auc, patience: 5}"
MODEL = """
import rec, torch

class Line(rec.RankModel):
    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.output = torch.nn.Linear(inputs.width("deep"), outputs)

    def predict(self, features):
        return self.output(features["deep"])

@rec.hookimpl
def rec_components():
    return {"rec.models": {"line": Line}}
"""
NEGATED = MODEL.replace("return self.output", "return -self.output")


def true_auc(export, table):
    return roc_auc_score(table["label"], rec.load_model(export).predict(table)["score"])


def flip_labels(project, name):
    project.replace(name, "label", 1 - getattr(project, f"{name}_rows")["label"].to_numpy())


def test_a_finished_run_names_each_file_that_is_not_as_it_was(project):
    for seed, name in enumerate(["day-1", "day-2", "day-3", "test"], start=2):
        project.write(name, rows(64, seed))
    project.define(data=JOB["data"] | {"train": "day-*.parquet", "test": "test.parquet"})
    result = project.run()
    assert result.eval.metrics["auc"] == pytest.approx(true_auc(project.export, project.eval_rows))
    assert result.test.metrics["auc"] == pytest.approx(true_auc(project.export, project.test_rows))

    (project.folder / "day-1.parquet").unlink()
    for seed, name in enumerate(["day-2", "day-4", "eval", "test"], start=9):
        project.write(name, rows(64, seed))
    with pytest.raises(rec.RecError, match=r"raise train\.num_epochs") as refusal:
        project.run()
    assert refusal.value.what.replace(f"{project.folder}/", "").split("\n    ")[1:] == [
        "data.train: day-2.parquet has changed",
        "data.train: day-4.parquet was added",
        "data.train: day-1.parquet has gone",
        "data.eval: eval.parquet has changed",
        "data.test: test.parquet has changed",
    ]
    longer = project.run("train.num_epochs=2")
    assert longer.test.metrics["auc"] == pytest.approx(true_auc(project.export, project.test_rows))
    assert project.run("train.num_epochs=2") == longer


def test_a_finished_retrieval_run_notices_another_catalogue_and_other_edges(project):
    def write(count):
        items = [f"i{number}" for number in range(count)]
        project.write("items", pa.table({"item": items}))
        project.write("edges", pa.table({"user": [0] * 3, "item": items[-3:]}))

    sampler = {"type": "unseen_negative", "num_sample": 4, "positive_edges": "edges.parquet"}
    columns = {"item_id_field": "item", "user_id_field": "user"}
    project.define(
        features=JOB["features"][:2],
        model="dssm",
        retrieval=columns | {"items": "items.parquet", "sampler": sampler},
    )
    write(32)
    assert project.run() == project.run()
    write(33)
    with pytest.raises(rec.RecError, match=r"items.parquet has changed\n.*positive_edges: .*has changed"):
        project.run()


def test_files_that_only_moved_are_still_the_runs_own(project):
    first = project.run(STOPPING)
    for name in ("train", "eval"):
        (project.folder / f"{name}.parquet").rename(project.folder / f"old-{name}.parquet")
    project.define(data=JOB["data"] | {"train": "old-train.parquet", "eval": "old-eval.parquet"})
    assert project.run(STOPPING) == first
    project.run(STOPPING, "train.num_epochs=2")
    assert project.checkpoint_steps() == [10, 20]


def test_a_longer_run_measures_its_best_again_and_trains_on_from_its_newest(project):
    same = [STOPPING, "train.ema_decay=0.5", "train.checkpoint.keep=9", "data.shuffle=false"]
    best = project.run(*same, "train.num_epochs=2").step
    flip_labels(project, "eval")
    # The newest weights are now no better than the best, so the two differ when the rows next change.
    assert project.run(*same, "train.num_epochs=3").step == best
    project.replace("eval", "price", 1 - project.eval_rows["price"].to_numpy())
    result = project.run(*same, "train.num_epochs=4")
    assert result.metrics["auc"] == pytest.approx(true_auc(project.export, project.eval_rows))
    assert result.metrics["auc"] < 0.5

    unbroken = project.run_in("unbroken", "train.ema_decay=0.5", "train.num_epochs=4", "data.shuffle=false")
    last = project.run_in(
        "last",
        f"train.warm_start={project.model_dir}/checkpoints/step-000000040",
        "train.early_stopping.metric=auc",
        "train.num_steps=1",
        "train.dense_optimizer.lr=1e-30",
        "train.sparse_optimizer.lr=1e-30",
    )
    assert_same_export(last.export_dir, unbroken.export_dir)


def test_evaluation_rows_that_change_under_a_live_run_are_used_for_its_best_too(project):
    flip_labels(project, "eval")
    (project.folder / "eval.parquet").rename(project.folder / "next.parquet")
    project.write("eval", rows(200, seed=1))
    (project.folder / "swap.py").write_text(
        "import os, rec\n@rec.hookimpl\ndef rec_step(job, step):\n"
        "    if step.step == 15:\n"
        "        os.replace(job.model_dir + '/../next.parquet', job.data.eval.uri[0])"
    )
    project.define(plugins=["swap.py"])
    result = project.run(STOPPING, "train.num_epochs=2")
    assert result.metrics["auc"] == pytest.approx(1 - true_auc(project.export, project.eval_rows))


def test_a_schedule_forgets_what_it_read_on_other_rows(project):
    def steps_read():
        state = json.loads(max(project.model_dir.glob("checkpoints/*/checkpoint.json")).read_text())["state"]
        return [reading["step"] for reading in state["readings"]["auc"]]

    schedule = "train.dense_optimizer.schedule={type: plateau, metric: auc}"
    project.run(schedule, "train.num_epochs=2")
    assert steps_read() == [10, 20]
    flip_labels(project, "eval")
    project.run(schedule, "train.num_epochs=3")
    assert steps_read() == [20, 30]


def test_a_finished_run_with_no_record_of_its_files_is_measured_on_the_present_ones(project):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "v1", project.folder, dirs_exist_ok=True)
    flip_labels(project, "eval")
    assert project.run().metrics["auc"] == pytest.approx(true_auc(project.export, project.eval_rows))
    flip_labels(project, "train")
    with pytest.raises(rec.RecError, match=r"train\.parquet has changed"):
        project.run()


def test_a_warm_start_that_training_only_harms_is_what_is_exported(project):
    first = project.run_in("first", "train.num_epochs=3")
    flip_labels(project, "train")
    stopping = "train.early_stopping={metric: log_loss, patience: 5}"
    warm = [stopping, f"train.warm_start={project.folder / 'first'}", "train.ema_decay=0.5"]
    for epochs in (1, 2):
        result = project.run(*warm, f"train.num_epochs={epochs}")
        assert (result.step, result.metrics) == (0, pytest.approx(first.metrics))
        assert_same_export(project.export, first.export_dir)

    # A run that dies in its first epoch goes on from step 0.
    for step in (10, 20):
        shutil.rmtree(project.model_dir / "checkpoints" / f"step-{step:09d}")
    assert project.run(*warm).step == 0
    assert project.checkpoint_steps() == [0, 10]


def test_weights_are_not_measured_on_a_file_that_they_were_trained_on(project, cli):
    for seed, name in enumerate(["day-1", "day-2"], start=2):
        project.write(name, rows(64, seed))
    project.define(data=JOB["data"] | {"train": "day-*.parquet"})
    project.run()
    project.write("day-3", rows(64, seed=4))
    for name, status in {"day-1": 2, "day-3": 0, "day-*": 0}.items():
        found, printed = cli("eval", project.job_file, f"data.eval={project.folder}/{name}.parquet")
        assert (found, "were trained on rows of" in printed) == (status, bool(status)), printed

    shutil.copy(project.folder / "day-2.parquet", project.folder / "recent.parquet")
    project.define(data=JOB["data"] | {"eval": "recent.parquet"})
    for source in (project.model_dir, project.export):
        with pytest.raises(rec.RecError, match=r"data\.eval: .* trained on rows of .*recent\.parquet"):
            project.run_in("next", f"train.warm_start={source}")


def test_a_warm_start_may_hold_out_only_rows_that_its_source_did_not_learn(project):
    project.define(data=JOB["data"] | {"eval": None, "holdout": {"by": "row", "since": 500}})
    project.run()
    warm = f"train.warm_start={project.model_dir}"
    with pytest.raises(rec.RecError, match=r"trained on rows of .*train\.parquet"):
        project.run_in("earlier", warm, "data.holdout.since=499")
    assert project.run_in("later", warm, "data.holdout.since=550").eval.rows == 90


def test_old_weights_are_never_paired_with_edited_code(project, cli):
    model, hook = project.folder / "line.py", project.folder / "hook.py"
    model.write_text(MODEL)
    hook.write_text("")
    project.define(plugins=["line.py", "hook.py"], model="line")
    job = project.job()
    model.write_text(NEGATED)
    rec.run(job)
    assert (project.export / "plugins/0/line.py").read_text() == MODEL

    for command in (["export"], ["eval"], ["run"], ["run", "train.num_epochs=2"]):
        status, printed = cli(command[0], project.job_file, *command[1:])
        assert (status, f"{model}: this plugin has been edited" in printed) == (2, True)
    model.write_text(MODEL)
    hook.write_text("import rec")
    assert cli("export", project.job_file)[0] == 0


def test_the_saved_job_of_a_moved_run_means_that_run(project, cli):
    first = project.run(f"train.checkpoint.uri={project.model_dir}/saved")
    kept = project.folder / "archive" / "monday"
    shutil.copytree(project.model_dir, kept)
    project.run(f"train.checkpoint.uri={project.model_dir}/saved", "train.num_epochs=2")
    again = rec.run(rec.load_job(kept / "job.yaml"))
    assert (again.step, again.metrics, again.export_dir) == (10, first.metrics, kept / "export")

    shutil.copy(kept / "job.yaml", project.job_file)
    assert project.job().model_dir == str(project.model_dir)


def test_the_saved_job_of_a_moved_project_finds_the_files_that_moved_with_it(project, tmp_path_factory):
    (project.folder / "line.py").write_text(MODEL)
    project.define(plugins=["line.py"], model="line", data=JOB["data"] | {"train": "tr*.parquet"})
    first, moved = project.run(), tmp_path_factory.mktemp("moved")
    for name in ("run", "line.py", "train.parquet", "eval.parquet"):
        (project.folder / name).rename(moved / name)
    again = rec.run(rec.load_job(moved / "run" / "job.yaml"))
    assert (again.metrics, again.export_dir) == (first.metrics, moved / "run" / "export")


def test_a_warm_started_run_is_still_finished_after_its_project_moves(project, tmp_path_factory):
    project.run_in("first")
    project.define(train=JOB["train"] | {"warm_start": "first"})
    result, moved = project.run(), tmp_path_factory.mktemp("moved") / "project"
    shutil.copytree(project.folder, moved)
    assert rec.run(rec.load_job(moved / "job.yaml")).metrics == result.metrics
    with pytest.raises(rec.RecError, match=r"train\.warm_start was"):
        rec.run(rec.load_job(moved / "job.yaml", [f"train.warm_start={moved}/other"]))


def test_a_run_that_ended_within_an_epoch_is_not_told_to_go_on_through_other_files(project):
    project.run("train.num_steps=4")
    flip_labels(project, "train")
    with pytest.raises(rec.RecError, match="To learn from the present files, train in another model_dir"):
        project.run("train.num_steps=4")


def test_a_model_whose_output_has_no_gradient_is_refused(project):
    (project.folder / "line.py").write_text(MODEL.replace('["deep"])', '["deep"]).detach()'))
    project.define(plugins=["line.py"], model="line")
    with pytest.raises(rec.RecError, match="the loss has no gradient"):
        project.run()
