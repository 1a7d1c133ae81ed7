"""Every release must open what earlier ones wrote. Add a folder for a new format, and never change one.

Each holds a run of its job.yaml for one epoch of toy.py's rows, and some rows with the scores it then gave.
Format 2 changed only an export's tables, so its folders hold no checkpoint.
"""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import rec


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
