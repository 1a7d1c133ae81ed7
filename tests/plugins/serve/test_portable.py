"""The network for other runtimes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import save_file
from toy import HISTORY, JOB, rows

import rec
import rec_serve.portable
from rec.task import export


def with_more_columns(table):
    users = table["user"].to_numpy()
    liked = [f"a:0.5|b{user}:{user}" for user in users]
    return table.append_column("kind", [users % 3]).append_column("liked", [liked])


UNSEEN = with_more_columns(rows(50, seed=7))
AWKWARD_MODELS = """
import builtins, torch, rec

class Awkward(rec.RankModel):
    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.output = torch.nn.Linear(inputs.width("deep"), outputs)

class Branching(Awkward):
    def predict(self, features):
        logits = self.output(features["deep"])
        return logits if logits.sum() > 0 else logits / 2

class TwoFaced(Awkward):
    def predict(self, features):
        return self.output(features["deep"]) + 0.01 * torch.compiler.is_exporting()

class Counting(Awkward):
    def predict(self, features):
        return self.output(features["deep"].view(len(features["deep"]), -1))

class Careful(Awkward):
    def predict(self, features):
        assert isinstance(builtins.len, type(abs)), "len was replaced"
        logits = self.output(features["deep"].view(features["deep"].shape[0], -1))
        return logits + features.ids("user").sum() % 2 * len(self.output.weight)

@rec.hookimpl
def rec_components():
    awkward = {"branching": Branching, "two_faced": TwoFaced, "counting": Counting, "careful": Careful}
    return {"rec.models": awkward}
"""
WITHOUT_REC = """
import json, sys, torch
from safetensors.torch import load_file
sys.modules.update(dict.fromkeys(["rec", "rec_models", "torchrec", "fbgemm_gpu"]))
scores = torch.export.load(sys.argv[1]).module()(load_file(sys.argv[2]))
print(json.dumps({name: each.tolist() for name, each in scores.items()}))
"""


def scores(project, table=UNSEEN, **options):
    return rec.load_model(project.export).predict(table, **options)["score"].to_numpy()


def inputs(project, table):
    tensors = rec.load_model(project.export).parser.parse(table)
    return {name: tensors[name] for name in project.manifest()["network"]["inputs"]}


def assert_same_scores(project, score):
    empty = pa.table({name: pa.nulls(2, UNSEEN[name].type) for name in UNSEEN.column_names})
    for table in (UNSEEN, UNSEEN.slice(3, 1), empty):
        own, portable = rec.load_model(project.export).predict(table), score(inputs(project, table))
        assert list(portable) == own.column_names == project.manifest()["network"]["outputs"]
        for name in portable:
            np.testing.assert_allclose(portable[name], own[name].to_pylist(), atol=1e-6)


def test_a_ranking_program_runs_without_rec(finished):
    finished.run("export.network=pt2", "export.tables=fp16")
    save_file(inputs(finished, UNSEEN), finished.folder / "inputs")
    command = [sys.executable, "-c", WITHOUT_REC, finished.export / "network.pt2", finished.folder / "inputs"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    np.testing.assert_allclose(json.loads(printed)["score"], scores(finished), atol=1e-6)
    assert str(Path(rec.__file__).parent).encode() not in (finished.export / "network.pt2").read_bytes()


def test_a_multi_task_program_with_weighted_ids_and_attention(project):
    for part in ("train", "eval"):
        project.write(part, with_more_columns(getattr(project, f"{part}_rows")))
    weighted = {"name": "größe.x", "type": "id", "expression": "item:liked", "weighted": True}
    weighted |= {"separator": "|", "hash_bucket_size": 9, "embedding_dim": 4}
    tasks = ["label", {"name": "kind", "loss": {"type": "softmax_cross_entropy", "num_classes": 3}}]
    sequence = {"history": ["history"], "encoder": "self_attention"}
    project.define(
        data=JOB["data"] | {"label_fields": ["label", "kind"]},
        features=[HISTORY, weighted],
        model={"type": "shared_bottom", "tasks": tasks, "sequences": [sequence]},
    )
    project.run("train.num_steps=3")
    export(project.job("export.network=pt2"))
    assert_same_scores(project, torch.export.load(project.export / "network.pt2").module())


def test_din_as_onnx(project, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    encoder = {"type": "din", "hidden_units": [8], "activation": "dice"}
    sequence = {"history": ["history", "several"], "query": ["item"], "encoder": encoder, "max_length": 3}
    project.define(
        features=[JOB["features"][1], HISTORY, HISTORY | {"name": "several", "value_dim": 0}],
        model={"type": "din", "hidden_units": [8], "sequences": [sequence]},
    )
    project.run()
    export(project.job("export.network=onnx", "export.tables=int8"))
    session = onnxruntime.InferenceSession(project.export / "network.onnx")

    def score(tensors):
        return {"score": session.run(None, {name: each.numpy() for name, each in tensors.items()})[0]}

    assert_same_scores(project, score)
    assert str(Path(rec.__file__).parent).encode() not in (project.export / "network.onnx").read_bytes()
    tensors = inputs(project, UNSEEN)
    assert np.isnan(score(tensors | {"several.lengths": tensors["several.lengths"].flip(0)})["score"]).all()
    with pytest.raises(Exception, match="out of data bounds"):
        score(tensors | {"item.values": -tensors["item.values"]})


def test_a_model_that_cannot_be_traced_is_refused_before_training_and_spoils_no_export(project, cli):
    (project.folder / "awkward.py").write_text(AWKWARD_MODELS)
    project.define(plugins=["awkward.py"], model="branching")
    with pytest.raises(rec.RecError, match="branching model cannot be written as pt2"):
        project.run("export.network=pt2")
    assert project.checkpoint_steps() == []
    assert "cannot be written as pt2" in cli("check", project.job_file, "export.network=pt2")[1]

    project.run("train.num_steps=1")
    before = {path: path.read_bytes() for path in project.export.rglob("*.*")}
    with pytest.raises(rec.RecError, match="branching model cannot be written as pt2"):
        export(project.job("export.network=pt2"))
    assert {path: path.read_bytes() for path in project.export.rglob("*.*")} == before


def test_a_network_with_other_scores_is_refused(project):
    (project.folder / "awkward.py").write_text(AWKWARD_MODELS)
    project.define(plugins=["awkward.py"], model="two_faced")
    with pytest.raises(rec.RecError, match=r"scores differ from rec's by 0\.002"):
        project.run("export.network=pt2")


def test_what_a_network_needs_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(rec.RecError, match=r"rec-core\[onnx\]"):
        project.run("export.network=onnx")
    project.define(features=[JOB["features"][0] | {"name": "user's"}])
    with pytest.raises(rec.RecError, match="with a quote or a backslash"):
        project.run("export.network=pt2")
    project.define(features=[{"name": "item", "type": "id", "zch": {"zch_size": 50}, "embedding_dim": 4}])
    with pytest.raises(rec.RecError, match="zero-collision table 'item'"):
        project.run("export.network=pt2")


def test_a_model_that_takes_the_len_of_a_batch_is_told_what_to_write(project):
    (project.folder / "awkward.py").write_text(AWKWARD_MODELS)
    project.define(plugins=["awkward.py"], model="counting")
    line = next(number for number, text in enumerate(AWKWARD_MODELS.split("\n"), 1) if "view(len(" in text)
    with pytest.raises(rec.RecError, match=rf"(?s)awkward.py:{line} takes the len of a tensor.*shape\[0\]"):
        project.run("export.network=pt2")


def test_tracing_leaves_pythons_builtins_alone_and_keeps_the_size_open(project):
    (project.folder / "awkward.py").write_text(AWKWARD_MODELS)
    project.define(plugins=["awkward.py"], model="careful", features=JOB["features"][:1])
    project.run("export.network=pt2", "train.num_steps=1")
    model, program = (
        rec.load_model(project.export, trust_plugins=True),
        torch.export.load(project.export / "network.pt2"),
    )
    parsed = model.parser.parse(UNSEEN)
    portable = program.module()({name: parsed[name] for name in ("user.values", "user.lengths")})
    np.testing.assert_allclose(portable["score"], model.predict(UNSEEN)["score"], atol=1e-6)


def test_without_rec_serve_the_job_is_told_to_install_it(project, monkeypatch):
    monkeypatch.delattr(rec_serve.portable, "rec_write_network")
    with pytest.raises(rec.RecError, match="pip install rec-serve"):
        project.run("export.network=pt2")
    assert project.checkpoint_steps() == []
