"""What must hold for every registered model. A third party's is tested as soon as it is installed."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from plain_model import initial_weights
from toy import HISTORY, JOB, Project, exported_weights, rows

import rec
from rec.plugins.registry import Plugins

THIRD_PARTY = """
import torch, rec, rec.nn

class Outsider(rec.MultiTaskRank):
    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.shared = rec.nn.MLP(inputs.width("deep"), rec.nn.MLPConfig())
        self.heads = torch.nn.ModuleList(torch.nn.Linear(self.shared.width, n) for n in outputs.values())

    def predict(self, features):
        return [head(self.shared(features["deep"])) for head in self.heads]

@rec.hookimpl
def rec_components():
    return {"rec.models": {"outsider": Outsider}}
"""
INSTALLED = {name: Plugins().load("rec.models", name) for name in Plugins().names("rec.models")}
MODELS = {name: model for name, model in INSTALLED.items() if issubclass(model, rec.BaseModel)}
del MODELS["rq_vae"]  # It predicts no label, and is tested in test_semantic_ids.py.
del MODELS["tdm"]  # It needs a catalogue and a tree, and is tested in tree/.
del MODELS["dlrm_hstu"], MODELS["ultra_hstu"]  # Their labels are lists: see test_transducers.py.
RETRIEVERS = [name for name, model in MODELS.items() if issubclass(model, rec.MatchModel)]


@pytest.fixture(scope="module", params=[*(name for name in MODELS if name not in RETRIEVERS), "outsider"])
def project(request, tmp_path_factory):
    """A job that gives the model only its defaults, a history, and two labels."""
    project = Project(tmp_path_factory.mktemp(request.param))
    table = rows(12).drop_columns("label")
    table = table.append_column("label", [[0, 1, 1] * 4]).append_column("bought", [[0, 0, 1] * 4])
    project.write("train", pa.concat_tables([table] * 80))  # One long epoch is quicker than 80 short ones.
    project.write("eval", table)
    (project.folder / "outsider.py").write_text(THIRD_PARTY)
    sequence = {"history": ["history"], "query": ["item"], "encoder": {"type": "din", "hidden_units": [8]}}
    project.define(
        plugins=["outsider.py"],
        data=JOB["data"] | {"label_fields": ["label", "bought"], "batch_size": 12, "shuffle": False},
        features=[*JOB["features"], HISTORY],
        model={"type": request.param, "sequences": [sequence]},
        train=JOB["train"] | {"num_steps": 80, "eval_every_steps": 80, "checkpoint": {"every_epochs": None}},
    )
    project.result = project.run("train.dense_optimizer.lr=0.003")
    project.model = rec.load_model(project.export, trust_plugins=True)
    return project


def scores(project, table):
    return np.column_stack(project.model.predict(table).columns)


def assert_one_step_moves_every_parameter(project):
    job = project.job(f"model_dir={project.folder / 'one step'}", "train.num_steps=1")
    before, after = initial_weights(job), exported_weights(rec.run(job).export_dir)
    layout = rec.create_task(job).layout
    buffers = dict(rec.create_task(job).create_model(layout).named_buffers("model"))
    assert [name for name in before.keys() - buffers if torch.equal(before[name], after[name])] == []
    assert layout.unused == []


def test_one_step_moves_every_parameter(project):
    assert_one_step_moves_every_parameter(project)


def test_it_overfits_a_tiny_set(project):
    metrics = project.result.metrics
    assert {value for name, value in metrics.items() if name.startswith("auc")} == {1}
    assert max(value for name, value in metrics.items() if name.startswith("log_loss")) < 0.1


def test_the_export_gives_the_trained_scores_at_any_batch_size(project):
    table = project.eval_rows
    together = scores(project, table)
    labels = np.column_stack([table["label"], table["bought"]])[:, : together.shape[1]]
    losses = -np.log(np.where(labels, together, 1 - together).astype(float)).mean(axis=0)
    reported = [value for name, value in project.result.metrics.items() if name.startswith("log_loss")]
    np.testing.assert_allclose(losses, reported, atol=1e-5, rtol=1e-3)

    unseen = rows(30, seed=5)
    alone = np.vstack([scores(project, unseen.slice(row, 1)) for row in range(30)])
    np.testing.assert_allclose(alone, scores(project, unseen), atol=1e-5)


def test_padding_changes_nothing(project):
    """A longer history in the batch is what would pad the others, and items past the limit are not seen."""
    table = rows(4, seed=5).drop_columns("history")

    def with_histories(*histories):
        return scores(project, table.append_column("history", [list(histories)]))

    short = with_histories("", "i1", "i1;i2", "i3")
    long = with_histories("", "i1", "i1;i2", "i1;i2;i3;i4;i5")
    too_long = with_histories(None, "i1", "i1;i2", "i1;i2;i3;i4;i5;i6;i7")
    assert np.isfinite(short).all()
    np.testing.assert_allclose(long[:3], short[:3], atol=1e-5)
    np.testing.assert_allclose(too_long, long, atol=1e-5)


@pytest.mark.parametrize("name", RETRIEVERS)
def test_a_retrieval_model_learns_which_item_comes_next(name, tmp_path):
    project, count = Project(tmp_path), 12
    histories = [";".join(f"i{(item - back) % count}" for back in (1, 2, 3)) for item in range(count)]
    for part in ("train", "eval"):
        project.write(part, pa.table({"item": [f"i{item}" for item in range(count)], "history": histories}))
    options = {"history": ["history"]} if "history" in MODELS[name].Config.model_fields else {}
    if name == "hstu_match":  # These rows have no other feature of the user.
        options["context"] = "none"
    if name == "tzrec_mind":  # It routes so short a history almost at random.
        options["capsules"] = {"max_k": 1}
    project.define(
        data={"train": "train.parquet", "eval": "eval.parquet"},
        retrieval={"item_id_field": "item"},
        features=[feature | {"embedding_dim": 16} for feature in (JOB["features"][1], HISTORY)],
        model={"type": name, **options},
        metrics=["hit_rate@1"],
        train=JOB["train"] | {"num_steps": 40, "eval_every_steps": 40, "checkpoint": {"every_epochs": None}},
    )
    assert_one_step_moves_every_parameter(project)
    assert project.run().metrics["hit_rate@1"] == 1
