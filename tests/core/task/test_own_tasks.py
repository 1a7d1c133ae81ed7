"""Tasks from outside the core get the commands, and the core's guarantees, from the contract alone."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import rec
import rec.task

PAGE = (Path(__file__).parents[3] / "docs" / "tasks.md").read_text("utf-8")
LEAST_SQUARES = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]

# It has a block of its own and no data, runs another job as a part, measures itself, and answers by user id.
FAVOURITES = """
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rec
from rec.task import read_batches

HERE = Path(__file__).parent

class Visits(rec.JobBlock):
    events: rec.Source
    bonus: float = 0

class Favourites(rec.Model):
    task = "favourites"

class FavouritesTask(rec.BaseTask):
    requires = ("visits",)
    is_measured = True

    def fit(self, run):
        run.part("events", self.count)
        run.part("ranker", self.rank)

    def count(self, folder):
        with (HERE / "counted").open("a") as file:
            file.write("x")
        events = pa.Table.from_batches(read_batches(self.job.visits.events, ["user", "item"]))
        pq.write_table(events, folder / "events.parquet")

    def rank(self, folder):
        inner = rec.load_job(HERE / "job.yaml", [f"model_dir={self.job.model_dir}/parts/ranker"])
        shutil.copytree(rec.run(inner).export_dir, folder / "ranker")
        if (HERE / "fail").exists():
            raise rec.RecError("the second part failed")

    def evaluate(self, checkpoint, rows, world):
        events = pq.read_table(checkpoint.part("events") / "events.parquet")
        return rec.Evaluation(checkpoint.step, len(events), {"users": len(events["user"].unique())})

    def export(self, checkpoint, folder):
        shutil.copy(checkpoint.part("events") / "events.parquet", folder)
        shutil.copytree(checkpoint.part("ranker") / "ranker", folder / "ranker")

    def open(self, export):
        return Answers(self.job, export)

class Answers(rec.ExportedModel):
    user_id_field, item_id_field = "user", "item"

    def __init__(self, job, export):
        super().__init__(job, export)
        events = pq.read_table(export.file("events.parquet")).to_pydict()
        self.last = dict(zip(events["user"], events["item"]))
        self.item_ids = pa.array(events["item"]).unique()

    def recommending(self, k):
        schema = pa.schema([("rank", pa.int64()), ("item", pa.string()), ("score", pa.float32())])

        def answer(batch, columns):
            items = [self.last[user] for user in columns["user"].to_pylist()]
            return np.arange(batch.size), pa.record_batch([[1] * batch.size, items, [1] * batch.size], schema)

        return rec.Query(rec.DataParser([]), schema, answer, ["user"])

@rec.hookimpl
def rec_components():
    return {
        "rec.models": {"favourites": Favourites},
        "rec.tasks": {"favourites": FavouritesTask},
        "rec.blocks": {"visits": Visits},
    }
"""


@pytest.fixture
def regression(project):
    (project.folder / "mine.py").write_text(LEAST_SQUARES)
    project.define(
        plugins=["mine.py"],
        model="least_squares",
        loss="l2",
        features=[{"name": "price", "type": "raw", "normalizer": "method=zscore"}],
        metrics=["mse"],
        train={"tensorboard": False, "report": False},
    )
    return project


@pytest.fixture
def favourites(project):
    """Loads the job, whose ranker is the project's own job."""
    (project.folder / "mine.py").write_text(FAVOURITES)
    job = {
        "model_dir": "whole",
        "plugins": ["mine.py"],
        "model": "favourites",
        "visits": {"events": "eval.parquet"},
        "train": {"tensorboard": False, "report": False},
    }
    (project.folder / "whole.yaml").write_text(yaml.safe_dump(job))
    return lambda *overrides: rec.load_job(project.folder / "whole.yaml", overrides)


def test_a_third_partys_export_is_measured_or_refused(regression):
    result = regression.run()
    model = rec.load_model(result.export_dir, trust_plugins=True)
    assert rec.evaluate(model, regression.eval_rows).metrics == pytest.approx(result.metrics)
    model.schema = model.schema.append(model.schema.field(0).with_name("doubt"))
    with pytest.raises(rec.RecError, match="does not say what it is measured on"):
        model.measuring()


def test_the_manuals_task_fits_measures_exports_and_scores(regression):
    train, held_out = regression.train_rows, regression.eval_rows
    expected = np.polyval(np.polyfit(train["price"], train["label"], 1), held_out["price"].to_numpy())
    assert rec.task.check(regression.job(), 100).rows == {"train": 192, "eval": 192}
    result = regression.run()
    assert result.metrics["mse"] == pytest.approx(np.mean((expected - held_out["label"].to_numpy()) ** 2))
    assert rec.task.evaluate(regression.job()).metrics == regression.run().metrics == result.metrics
    model = rec.load_model(rec.task.export(regression.job()), trust_plugins=True)
    np.testing.assert_allclose(model.predict(held_out)["score"], expected, atol=1e-5)


@pytest.mark.parametrize("key", ["train.num_epochs=2", "export.tables=int8", "feature_groups.deep=[price]"])
def test_a_key_that_the_task_would_ignore_is_refused(regression, key):
    with pytest.raises(rec.RecError, match="no effect on least_squares"):
        regression.job(key)


def test_a_saved_part_outlives_a_failed_evaluation(regression):
    rows = regression.eval_rows
    regression.write("eval", rows.drop_columns("price"))
    with pytest.raises(rec.RecError, match="price"):
        regression.run()
    weights = regression.model_dir / "checkpoints/step-000000001/saved-part/weights.npy"
    written = weights.stat().st_mtime_ns
    regression.write("eval", rows)
    assert regression.run().eval.rows == len(rows)
    assert weights.stat().st_mtime_ns == written


def test_a_run_resumes_after_its_last_finished_part_and_recommends_by_user_id(project, favourites, cli):
    with pytest.raises(rec.RecError, match="visits: this key is required"):
        favourites("visits=null")
    (project.folder / "fail").touch()
    with pytest.raises(rec.RecError, match="the second part failed"):
        rec.run(favourites())
    with pytest.raises(rec.RecError, match="not saved all its parts"):
        rec.task.export(favourites())
    with pytest.raises(rec.RecError, match=r"visits\.bonus was 0\.0 and is now 1\.0"):
        rec.run(favourites("visits.bonus=1"))
    events = project.eval_rows
    project.write("eval", events.slice(1))
    with pytest.raises(rec.RecError, match=r"visits\.events: .* has changed"):
        rec.run(favourites())

    project.write("eval", events)
    (project.folder / "fail").unlink()
    result = rec.run(favourites())
    assert (result.step, result.metrics) == (2, {"users": 20})
    assert rec.run(favourites()).metrics == result.metrics
    assert (project.folder / "counted").read_text() == "x"
    assert json.loads((project.folder / "whole/metrics.json").read_text())["rows"] == len(events)

    last = dict(zip(events["user"].to_pylist(), events["item"].to_pylist(), strict=True))
    model, users = rec.load_model(result.export_dir, trust_plugins=True), pa.table({"user": [7, 3]})
    assert model.recommend(users)["item"].to_pylist() == [last[7], last[3]]
    with pytest.raises(rec.RecError, match="without the option probes"):
        model.recommend(users, probes=2)
    with pytest.raises(rec.RecError, match="does not score rows"):
        model.predict(users)
    project.write("users", users)
    source, sink = project.folder / "users.parquet", project.folder / "top.parquet"
    cli("recommend", result.export_dir, "--input", source, "--output", sink, "--trust-plugins")
    assert pq.read_table(sink)["item"].to_pylist() == [last[7], last[3]]


# The ranking task knows nothing of this block, and an export keeps all of it.
BLEND = """
import rec

class Blend(rec.JobBlock):
    share: float = 0.5
    weights: dict[str, float] = {}

    @classmethod
    def exported(cls):
        return cls

@rec.hookimpl
def rec_components():
    return {"rec.blocks": {"blend": Blend}}
"""


def test_weights_are_never_paired_with_a_changed_block(project):
    (project.folder / "blend.py").write_text(BLEND)
    project.define(plugins=["blend.py"], blend={"weights": {"a": 1}})
    project.run("train.num_epochs=1")
    for change, message in {
        "blend.share=1": "blend.share was 0.5 and is now 1.0",
        "blend.weights.b=2": "blend.weights.b was absent and is now 2.0",
    }.items():
        for command in (rec.run, rec.task.evaluate, rec.task.export):
            with pytest.raises(rec.RecError, match=re.escape(message)):
                command(project.job(change, "train.num_epochs=2"))
    assert project.run("train.num_epochs=2").step > 0


def test_tensorboard_is_refused_only_where_it_is_asked_for_and_not_installed(regression, monkeypatch):
    assert rec.task.check(regression.job("train.tensorboard=true"), 10).rows
    installed = rec.Plugins()._entry_points
    others = type(installed)(entry for entry in installed if entry.name != "tensorboard")
    monkeypatch.setattr(rec.Plugins, "_entry_points", others)
    with pytest.raises(rec.RecError, match="pip install rec-tools"):
        regression.run("train.tensorboard=true")
    assert not regression.model_dir.exists()
    regression.run("train.tensorboard=null")
    assert rec.run(rec.load_job(regression.model_dir / "job.yaml")).step == 1
