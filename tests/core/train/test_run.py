"""A run from end to end: what it leaves, when it stops, and what it refuses."""

import json

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from toy import HISTORY, JOB, exported_weights

import rec

RECORDER = """
import json, pathlib, rec

def note(job, *event):
    with open(pathlib.Path(job.model_dir).parent / "events.jsonl", "a") as file:
        print(json.dumps(event), file=file)

@rec.hookimpl
def rec_run_start(job, step): note(job, "start", step)
@rec.hookimpl
def rec_step(job, step): note(job, "step", step.step, step.epoch, step.rows)
@rec.hookimpl
def rec_evaluation_start(job, step): note(job, "evaluating", step)
@rec.hookimpl
def rec_evaluation(job, evaluation): note(job, "evaluation", evaluation.step, evaluation.metrics)
@rec.hookimpl
def rec_checkpoint(job, step): note(job, "checkpoint", step)
@rec.hookimpl
def rec_run_end(job, result): note(job, "end", result and result.step)
"""


@pytest.fixture
def events(project):
    (project.folder / "recorder.py").write_text(RECORDER)
    project.define(plugins=["recorder.py"])

    def read(kind):
        lines = map(json.loads, (project.folder / "events.jsonl").read_text().splitlines())
        return [event[1] if len(event) == 2 else event[1:] for event in lines if event[0] == kind]

    return read


def test_reported_metrics_are_those_of_the_export(project):
    job = project.job("train.num_epochs=3")
    before = job.model_dump()
    result = rec.run(job)

    scores = rec.load_model(result.export_dir).predict(project.eval_rows)["score"].to_numpy()
    labels = project.eval_rows["label"].to_numpy()
    assert result.metrics == pytest.approx(
        {"auc": roc_auc_score(labels, scores), "log_loss": log_loss(labels, scores)}
    )
    assert result.metrics["auc"] > 0.7
    saved = json.loads((project.model_dir / "metrics.json").read_text())
    assert saved == {"step": 30, "rows": 200, "metrics": result.metrics}
    assert job.model_dump() == before == rec.load_job(project.model_dir / "job.yaml").model_dump()


def test_early_stopping_exports_and_keeps_the_best(project, events, cli):
    overrides = [
        "train.num_epochs=50",
        "train.sparse_optimizer.lr=0.3",
        "train.early_stopping={metric: log_loss, patience: 3}",
        "train.checkpoint.keep=1",
    ]
    result = project.run(*overrides)

    losses = {step: metrics["log_loss"] for step, metrics in events("evaluation")}
    best = min(losses, key=losses.get)
    assert (result.step, max(losses)) == (best, best + 30)
    assert project.checkpoint_steps() == [best, best + 30]
    scores = rec.load_model(project.export).predict(project.eval_rows)["score"].to_numpy()
    assert log_loss(project.eval_rows["label"], scores) == pytest.approx(losses[best])
    status, printed = cli("eval", project.job_file, *overrides)
    measured, _ = json.JSONDecoder().raw_decode(printed)  # Notes follow it, on stderr.
    assert (status, measured["step"]) == (0, best)
    assert measured["metrics"] == pytest.approx(result.metrics)


def test_steps_wrap_round_the_data_and_saves_land_where_asked(project, events):
    project.run(
        "train.num_steps=45",
        "train.checkpoint={every_epochs: 2, every_steps: 33, keep: 9}",
        "train.eval_every_steps=25",
    )
    assert events("step") == [[step + 1, step // 10 + 1, 64] for step in range(45)]
    assert events("checkpoint") == project.checkpoint_steps() == [20, 33, 40, 45]
    assert [step for step, _ in events("evaluation")] == events("evaluating") == [25, 45]
    assert (events("start"), events("end")) == ([0], [45])


def test_drop_remainder_leaves_out_only_training_rows(project, events):
    project.run("data.batch_size=300", "data.drop_remainder=true")
    assert [rows for _, _, rows in events("step")] == [300, 300]
    assert json.loads((project.model_dir / "metrics.json").read_text())["rows"] == 200


@pytest.mark.parametrize("sparse", ["adagrad", "adam"])
def test_a_longer_run_picks_up_where_the_shorter_ended(project, sparse):
    same = ["data.shuffle=true", "model.dropout=0.2", f"train.sparse_optimizer={sparse}"]
    unbroken = exported_weights(project.run_in("unbroken", "train.num_steps=25", *same).export_dir)
    for steps in (3, 10, 14, 25):
        result = project.run(f"train.num_steps={steps}", *same)
    torch.testing.assert_close(exported_weights(result.export_dir), unbroken, atol=0, rtol=0)


def test_a_finished_run_says_so_and_trains_no_more(project, events, cli):
    first = project.run()
    status, printed = cli("run", project.job_file)
    assert status == 0
    assert "already finished" in printed
    assert f"auc: {first.metrics['auc']:.6f}" in printed
    assert len(events("step")) == 10


def test_metrics_do_not_depend_on_the_evaluation_batch_size(project):
    grouped = "metrics=[auc, log_loss, {type: grouped_auc, grouping_key: user}]"
    large = project.run_in("large", grouped).metrics
    assert project.run_in("small", grouped, "data.eval_batch_size=1").metrics == pytest.approx(large)
    sizes = [batch.size for batch in rec.create_dataloader(project.job("data.eval_batch_size=150"), "eval")]
    assert sizes == [150, 50]


def test_a_job_without_evaluation_still_exports(project):
    result = project.run("data.eval=null")
    assert result.metrics == {}
    assert len(rec.load_model(result.export_dir).predict(project.eval_rows)) == 200


def test_an_undefined_metric_is_null_in_the_file(project):
    project.replace("eval", "label", np.ones(200, int))
    with pytest.raises(rec.RecError, match=r"auc is undefined on data\.eval"):
        project.run("train.early_stopping.metric=auc")
    project.run()
    assert json.loads((project.model_dir / "metrics.json").read_text())["metrics"]["auc"] is None


def test_evaluation_reports_ids_outside_their_table(project, cli):
    project.replace("eval", "user", [20, -1, *[3] * 198])
    status, printed = cli("run", project.job_file)
    assert status == 0
    assert "2 id(s) of 'user' lay outside its table" in printed


def test_an_encoded_id_outside_its_table_is_named_with_its_file(project):
    project.replace("train", "user", [20] * 640)
    project.define(features=JOB["features"][:1])
    with pytest.raises(rec.RecError, match=r"train\.parquet, feature 'user'.*20"):
        project.run("data.fg_mode=none")


def test_a_nan_loss_stops_the_run_and_exports_nothing(project, events, cli):
    project.replace("train", "price", np.full(640, 1e38))
    unscaled = "features.price.normalizer=none"
    status, printed = cli("run", project.job_file, unscaled, "train.dense_optimizer={type: sgd, lr: 100}")
    assert status == 2
    assert "the loss is nan" in printed or "the loss is inf" in printed
    assert not project.export.exists()
    assert events("end") == [None]


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("label", 2, ["label 2 is out of range", "from 0 to 1"]),
        ("label", None, ["null"]),
        ("label", float("nan"), ["nan"]),
        ("user", 20, ["20"]),
        ("price", "cheap", ["cheap"]),
    ],
)
def test_a_bad_value_is_named_with_its_file_and_column(project, cli, command, column, value, words):
    values = project.train_rows[column].to_pylist()
    values = [str(other) for other in values] if isinstance(value, str) else values
    project.replace("train", column, [*values[:70], value, *values[71:]])
    status, printed = cli(command, project.job_file)
    assert status == 2
    assert [word for word in ["train.parquet", column, *words] if word not in printed.lower()] == []
    assert not project.export.exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["features.user.embedding_dim=8"], "'user' has embedding_dim 8 and 'item' has 4"),
        (["features.user.embedding_dim=null"], "needs this feature's embedding_dim"),
        (["feature_groups.deep=[user, history]"], "'history' is a sequence"),
        (["feature_groups.fm=[user, price]"], "'price' is dense"),
        (["feature_groups.fm=[user, itme]"], "Did you mean 'item'"),
        (["feature_groups.fm=[user, user]"], "listed twice"),
        (["feature_groups.depp=[user]"], "Did you mean 'deep'"),
        (["train.early_stopping.metric=acu"], "Did you mean 'auc'"),
        (["train.early_stopping.metric=auc", "data.eval=null"], "Set data.eval"),
        (["features.price.embedding_dim=4"], "embedding_dim has no effect without a bucketizer"),
        (["data.label_fields=[]"], "needs a label"),
        (["features.price.expression=label"], "a feature reads the label 'label'"),
        (["train.dense_optimizer.lr=.inf"], "finite"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_any_data_is_read(project, cli, overrides, message):
    project.define(features=[*JOB["features"], HISTORY])
    (project.folder / "train.parquet").unlink()
    status, printed = cli("run", project.job_file, *overrides)
    assert status == 2
    assert message in printed
    assert not project.model_dir.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.hidden_units=[4]", "model.hidden_units was [8] and is now [4]"),
        ("features.item.hash_bucket_size=201", "features.item.hash_bucket_size was 200 and is now 201"),
        ("data.fg_mode=none", 'data.fg_mode was "dag" and is now "none"'),
        ("train.sparse_optimizer.lr=5", "would have no effect:\n    train.sparse_optimizer.lr was 0.1"),
        ("data.eval=other.parquet", "would have no effect:\n    data.eval.uri was"),
    ],
)
def test_a_changed_job_is_refused_with_the_difference_named(project, cli, change, message):
    project.run()
    status, printed = cli("run", project.job_file, change)
    assert status == 2
    assert message in printed


def test_early_stopping_never_compares_different_evaluation_sets(project, cli):
    project.run("train.early_stopping.metric=auc")
    other = f"data.eval={project.folder / 'train.parquet'}"
    with pytest.raises(rec.RecError, match=r"data\.eval\.uri was"):
        project.run("train.early_stopping.metric=auc", "train.num_epochs=3", other)
    assert json.JSONDecoder().raw_decode(cli("eval", project.job_file, other)[1])[0]["rows"] == 640


def test_a_run_never_replaces_files_that_it_did_not_write(project):
    with pytest.raises(rec.RecError, match=r"would replace .*job\.yaml"):
        project.run(f"model_dir={project.folder}")
    project.export.mkdir(parents=True)
    (project.export / "mine.txt").write_text("kept")
    with pytest.raises(rec.RecError, match=r"would replace .*export"):
        project.run()
    assert (project.export / "mine.txt").read_text() == "kept"


@pytest.mark.parametrize("data", ["data.eval=null", "data.shuffle=false"])
def test_weights_that_the_last_step_ruined_are_not_exported(project, data):
    project.replace("train", "price", np.full(640, 1e30))
    ruinous = ["features.price.normalizer=none", "train.dense_optimizer={type: sgd, lr: 1e30}"]
    with pytest.raises(rec.RecError, match="NaN or infinite"):
        project.run("train.num_steps=1", *ruinous, data)
    assert project.checkpoint_steps() == []


def test_an_epoch_without_any_weight_is_refused(project):
    project.replace("train", "weight", np.zeros(640))
    with pytest.raises(rec.RecError, match="nothing to learn from"):
        project.run("data.sample_weight_fields=[weight]")


def test_a_run_leaves_the_callers_random_state_alone(project):
    job, before = project.job(), torch.get_rng_state()
    rec.run(job)
    assert torch.equal(torch.get_rng_state(), before)


def test_feature_groups_decide_what_each_part_sees(project):
    project.define(feature_groups={"wide": ["item"], "fm": ["user", "item"], "deep": ["price", "user"]})
    weights = exported_weights(project.run().export_dir)
    assert weights["model.deep.0.0.weight"].shape == (8, 6)  # The user, the price and its missing flag.
    assert {name: tuple(value.shape) for name, value in weights.items() if name.startswith("tables")} == {
        "tables.user": (21, 4),
        "tables.item": (200, 8),
    }


def test_check_tries_batches_and_writes_nothing(project, cli):
    status, printed = cli("check", project.job_file, "features.item.hash_bucket_size=10000000")
    assert status == 0
    assert "192 rows of data.train" in printed
    assert "305.2 MiB" in printed
    assert not project.model_dir.exists()


def test_tables_beyond_memory_are_refused_by_name(project):
    with pytest.raises(rec.RecError, match="the largest is 'item', with 1,000,000,000,000 rows"):
        project.run("features.item.hash_bucket_size=1000000000000")


@pytest.mark.long
def test_movielens_reaches_its_target(shared, tmp_path):
    result = rec.run(rec.load_job(shared / "jobs/movielens.yaml", [f"model_dir={tmp_path}"]))
    assert result.metrics["auc"] >= 0.78
