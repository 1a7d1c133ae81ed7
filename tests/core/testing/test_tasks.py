"""`check_task`: our own tasks pass, and the task of `rec new-plugin` fails with each planted fault."""

import numpy as np
import pyarrow as pa
import pytest
import yaml
from toy import JOB, rows

import rec
from rec.testing import check_task

REGISTER = """
@rec.hookimpl
def rec_components():
    return {"rec.tasks": {"means": MeansTask}, "rec.models": {"means": MeansTaskModel}}
"""
EXPORTED = "np.load(export.file(MEANS))"
FITTED = 'run.part("means", self._write_means)'
ANSWER = "self._means[group_of(batch)]"
FAULTS = {
    "`rec check` wrote to model_dir": {
        "    def fit(": "    def check(self, limit):\n        __import__('os').mkdir(self.job.model_dir)\n"
        "        return super().check(limit)\n\n    def fit("
    },
    "its fit saved nothing": {FITTED: "pass"},
    "using the export apart from its run raised FileNotFoundError": {
        'shutil.copyfile(checkpoint.part("means") / MEANS, folder / MEANS)': (
            '(folder / MEANS).write_text(str(checkpoint.part("means") / MEANS))'
        ),
        EXPORTED: "np.load(export.file(MEANS).read_text())",
    },
    "`predict` gave 15 results for 16 rows": {ANSWER: f"{ANSWER}[1:]"},
    "`predict` gave a score that is not finite": {ANSWER: f"({ANSWER} * np.nan)"},
    "row 0 gets another answer alone": {ANSWER: f"np.sort({ANSWER})"},
    "`rec eval` raised AttributeError": {
        FITTED: f"self.saved = {FITTED}",
        'np.load(checkpoint.part("means") / MEANS)': "np.load(self.saved / MEANS)",
    },
    "`rec eval` gave": {
        FITTED: f"self.power = 2; {FITTED}",
        "from_numpy(means[": "from_numpy((means ** getattr(self, 'power', 1))[",
    },
    "`rec export` gives other answers": {
        FITTED: f"self.power = 2; {FITTED}",
        'shutil.copyfile(checkpoint.part("means") / MEANS, folder / MEANS)': (
            'np.save(folder / MEANS, np.load(checkpoint.part("means") / MEANS) ** getattr(self, "power", 1))'
        ),
    },
    "resuming a run raised AttributeError": {
        FITTED: f'run.part("first", lambda folder: setattr(self, "smoothing", 1)); {FITTED}',
        "self.job.model.smoothing": "self.smoothing",
    },
    "interrupted and resumed ends with another model": {
        "self.job.model.smoothing": "np.random.default_rng().uniform(1, 1000)"
    },
}


@pytest.fixture
def write_task(project, cli, monkeypatch):
    monkeypatch.chdir(project.folder)
    assert cli("new-plugin", "task", "means")[0] == 0
    project.define(plugins=["means.py"], features=JOB["features"][:1], model="means", train={"report": False})

    def write(edits):
        code = (project.folder / "rec-means/src/rec_means/__init__.py").read_text()
        for old, new in edits.items():
            assert code.count(old) == 1
            code = code.replace(old, new)
        (project.folder / "means.py").write_text(code + REGISTER)

    return write


def test_the_scaffolded_task_passes_and_scores_by_smoothed_means(project, write_task):
    write_task({})
    check_task(project.job_file)
    assert not project.model_dir.exists()
    model = rec.load_model(project.run("model.smoothing=3").export_dir, trust_plugins=True)
    users, labels = (project.train_rows[name].to_numpy() for name in ("user", "label"))
    means = [
        (labels[users == user].sum() + 3 * labels.mean()) / ((users == user).sum() + 3) for user in (0, 7)
    ]
    scores = model.predict(pa.table({"user": [0, 7, None]}))["score"]
    np.testing.assert_allclose(scores, [*means, labels.mean()], rtol=1e-6)


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_found(project, write_task, message):
    write_task(FAULTS[message])
    with pytest.raises(AssertionError, match=message):
        check_task(project.job_file)


def test_ranking_passes(project):
    check_task(project.job_file, "train.num_steps=3")


@pytest.mark.parametrize("model", ["dssm", "popular", "item_knn", "ease"])
def test_retrieval_passes(project, model):
    project.write("eval", rows(20, seed=1))
    job = {
        "model_dir": "run",
        "data": {"train": "train.parquet", "eval": "eval.parquet", "batch_size": 256},
        "retrieval": {"item_id_field": "item", "user_id_field": "user", "seen_field": "history"},
        "model": model,
        "train": {"tensorboard": False, "report": False},
    }
    features = {"features": JOB["features"][:2]} if model == "dssm" else {}
    project.job_file.write_text(yaml.safe_dump(job | features))
    check_task(project.job_file)
