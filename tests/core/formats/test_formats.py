"""Every release must open what earlier ones wrote. Add a folder for a new format, and never change one.

The archives under a release's commit come from record.py. Each other folder holds a run of its job.yaml for
one epoch of toy.py's rows, and some rows with the scores that it then gave.
Export format 2 changed only an export's tables, so its folders hold no checkpoint.
"""

import json
import runpy
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from toy import exported_weights

import rec

RECORDING = runpy.run_path(str(Path(__file__).with_name("record.py")))
IN_ORDER = [name for name in RECORDING["JOBS"] if name != "shuffled"]


@pytest.fixture(params=["v1"])
def recorded(request, project):
    shutil.copytree(Path(__file__).parent / request.param, project.folder, dirs_exist_ok=True)
    return json.loads((project.folder / "scores.json").read_text())


def scores(project, recorded):
    return rec.load_model(project.export).predict(pa.table(recorded["rows"]))["score"].to_pylist()


@pytest.mark.parametrize("recorded", ["v1", "v2-fp16", "v2-int8"], indirect=True)
def test_an_export_gives_its_recorded_scores(project, recorded):
    assert scores(project, recorded) == pytest.approx(recorded["scores"], abs=1e-6)


def test_a_checkpoint_gives_its_recorded_scores(project, recorded, cli):
    shutil.rmtree(project.export)
    assert cli("export", project.job_file)[0] == 0
    assert scores(project, recorded) == pytest.approx(recorded["scores"], abs=1e-6)


def test_a_checkpoint_trains_on_with_its_optimizers(project, recorded):
    assert project.run("train.num_steps=12").step == 12
    assert scores(project, recorded) == pytest.approx(recorded["scores_after_step_12"], abs=1e-4)


@pytest.fixture
def stopped(request, tmp_path):
    """The recorded answers of a run that stopped in mid-epoch, which now lies in `tmp_path`."""
    shutil.unpack_archive(Path(__file__).parent / "3ff240b" / f"{request.param}.tar.gz", tmp_path)
    return json.loads((tmp_path / "answers.json").read_text())


def assert_answers(folder, recorded, tolerance=1e-6):
    found = RECORDING["answers"](folder)
    assert found == {name: pytest.approx(column, abs=tolerance) for name, column in recorded.items()}


@pytest.mark.parametrize("stopped", RECORDING["JOBS"], indirect=True)
def test_a_stopped_run_gives_its_recorded_answers_also_when_exported_again(stopped, tmp_path, cli):
    assert_answers(tmp_path, stopped["stopped"])
    shutil.rmtree(tmp_path / "run" / "export")
    assert cli("export", tmp_path / "job.yaml")[0] == 0
    assert_answers(tmp_path, stopped["stopped"])


@pytest.mark.parametrize("stopped", IN_ORDER, indirect=True)
def test_a_stopped_run_ends_as_its_own_release_ended_it(stopped, tmp_path):
    # The second resume starts from a checkpoint of the present format, and must keep the same settings.
    rec.run(rec.load_job(tmp_path / "job.yaml", ["train.num_steps=5"]))
    assert rec.run(rec.load_job(tmp_path / "job.yaml")).step == stopped["last step"]
    assert_answers(tmp_path, stopped["finished"], 1e-4)


@pytest.mark.parametrize("stopped", ["shuffled"], indirect=True)
def test_a_stopped_shuffled_run_takes_each_remaining_row_once(stopped, tmp_path):
    def first_order_weights():
        return exported_weights(tmp_path / "run" / "export")["tables.row"][:, 4].clone()

    before = first_order_weights()
    assert before.count_nonzero() == RECORDING["STOPPED_AT"] * RECORDING["BATCH_SIZE"]
    assert rec.run(rec.load_job(tmp_path / "job.yaml")).step == stopped["last step"]
    assert torch.equal(first_order_weights() != before, before == 0)


@pytest.mark.parametrize("stopped", ["ranking"], indirect=True)
def test_a_stopped_run_refuses_other_conventions(stopped, tmp_path):
    with pytest.raises(rec.RecError, match=r"data\.conventions"):
        rec.run(rec.load_job(tmp_path / "job.yaml", ["data.conventions=rec"]))


@pytest.mark.parametrize("source", ["run", "run/export"])
@pytest.mark.parametrize("stopped", ["ranking", "multi-task", "retrieval", "zero-collision"], indirect=True)
def test_a_warm_start_takes_the_new_conventions_and_keeps_what_was_trained(stopped, tmp_path, source):
    still = ["train.dense_optimizer={type: sgd, lr: 1e-12}", "train.sparse_optimizer={type: sgd, lr: 1e-12}"]
    places = [f"model_dir={tmp_path / 'next'}", f"train.warm_start={tmp_path / source}"]
    export = rec.run(rec.load_job(tmp_path / "job.yaml", [*still, *places, "train.num_steps=1"])).export_dir
    model, weights = rec.load_model(export), exported_weights(export)
    assert model.job.data.conventions == "rec"
    for name, old in exported_weights(tmp_path / "run" / "export").items():
        if name.startswith("tables."):
            torch.testing.assert_close(weights[name][: len(old)], old)
    assert "Fresh" not in (tmp_path / "next" / "warm_start.txt").read_text()
    assert model.predict(pq.read_table(tmp_path / "new.parquet")).num_rows == 24


@pytest.mark.parametrize("stopped", ["ranking", "multi-task", "retrieval"], indirect=True)
def test_a_released_export_is_measured_as_its_run_is(stopped, tmp_path):
    of_job = rec.evaluate(rec.load_job(tmp_path / "job.yaml", ["metrics=null"]))
    of_export = rec.evaluate(rec.load_model(tmp_path / "run" / "export"), tmp_path / "eval.parquet")
    assert of_export.metrics == pytest.approx(of_job.metrics)
