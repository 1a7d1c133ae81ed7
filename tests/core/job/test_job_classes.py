"""Classes as components of a job's dict. tests/project/manual/test_notebook.py has those of real cells."""

import functools
import importlib
import math
import sys
import xml.dom
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from toy import JOB

import rec
from rec_models.rank.deepfm import DeepFM

POWER = 2
WEIGHTS = {"over": (1.0,), "under": [math.inf, {"b", "a"}]}
NOISE = np.zeros(10_001)
MEAN, SIZES, COSTS = np.float32(0.1), np.array([[2, 3]]), torch.tensor([0.1, math.inf])
KINDS = {"abs": torch.abs, "sum": torch.sum, "dtype": torch.float64}
halved = lambda x: x / 2  # noqa: E731
OWN_MODULE = """
from __future__ import annotations
from rec_models.losses.l2 import L2

def doubled(x: NotImported, by=2):
    return by * x

class Doubled(L2):
    def per_row(self, outputs, labels):
        return doubled(outputs[:, 0] - labels)
"""


class Plain(rec.BaseLoss):
    def predictions(self, outputs):
        return outputs[:, 0]

    def per_row(self, outputs, labels):
        return F.l1_loss(outputs[:, 0], labels.float(), reduction="none")


class Powered(Plain):
    class Config(Plain.Config):
        scale: float = 1.0

    start = POWER

    def per_row(self, outputs, labels):
        return self.config.scale * WEIGHTS["over"][0] * super().per_row(outputs, labels) ** POWER


@pytest.fixture
def load(project):
    return functools.partial(rec.load_job, project.job_file)


def test_a_class_trains_as_the_loss_that_it_equals(project, load):
    own = rec.run(load({"loss": Powered, "loss.scale": 1, "metrics": ["mse"]}))
    assert own.metrics == pytest.approx(project.run_in("l2", "loss=l2", "metrics=[mse]").metrics)
    assert rec.load_model(own.export_dir).job.loss.type == "Powered"


def test_an_installed_class_is_its_name(project, load):
    assert load({"model": JOB["model"] | {"type": DeepFM}}) == project.job()


def test_the_file_follows_what_the_class_uses(load, monkeypatch):
    def scaled(factor):
        class Scaled(Plain):
            def per_row(self, outputs, labels):
                return factor * len(WEIGHTS) * super().per_row(outputs, labels)

        return load({"loss": Scaled, "metrics": ["mse"]}).plugins

    first = scaled(2)
    assert first == scaled(2) != scaled(3)
    assert "[float('inf'), set(['a', 'b'])]" in Path(first[0]).read_text()
    monkeypatch.setitem(WEIGHTS, "over", 3)
    assert scaled(2) != first


def test_a_class_keeps_the_base_that_it_was_defined_with(load, monkeypatch):
    before = load({"loss": Powered, "metrics": ["mse"]}).plugins
    monkeypatch.setitem(globals(), "Plain", Noisy)
    assert load({"loss": Powered, "metrics": ["mse"]}).plugins == before


def test_a_class_from_a_module_is_copied_with_its_helpers(load, tmp_path, monkeypatch):
    (tmp_path / "own_losses.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_losses")
    del sys.modules["own_losses"]
    loss = load({"loss": module.Doubled, "metrics": ["mse"]}).loss
    assert loss.component is not module.Doubled
    assert loss.component(loss).per_row(torch.tensor([[5.0]]), torch.tensor([2.0])).tolist() == [6.0]


@functools.cache
def three():
    return 3


def test_a_class_may_use_what_a_notebook_usually_has(load):
    class Usual(Plain):
        def per_row(self, outputs, labels):
            assert xml.dom.Node
            return MEAN, SIZES, COSTS, KINDS, halved(three()), sum([1, 2])

    job = load({"loss": Usual, "metrics": ["mse"]})
    copied = job.loss.component(job.loss).per_row(None, None)
    assert repr(copied) == repr((MEAN, SIZES, COSTS, KINDS, 1.5, 3))
    assert copied[2].equal(COSTS)
    assert "__import__('xml.dom')" in Path(job.plugins[0]).read_text()


def test_an_edited_module_counts_once_it_is_reloaded(load, tmp_path, monkeypatch):
    (tmp_path / "edited.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited")

    def loss_of_one_row():
        loss = load({"loss": module.Doubled, "metrics": ["mse"]}).loss
        return loss.component(loss).per_row(torch.tensor([[5.0]]), torch.tensor([2.0])).item()

    assert loss_of_one_row() == 6
    (tmp_path / "edited.py").write_text(OWN_MODULE.replace("by * x", "by ** x"))
    with pytest.raises(rec.RecError, match="doubled is not what its source"):
        loss_of_one_row()
    importlib.reload(module)
    assert loss_of_one_row() == 8
    module.doubled = torch.no_grad()(module.doubled)
    with pytest.raises(rec.RecError, match="doubled is not what its source"):
        loss_of_one_row()


def test_an_optimizers_name_changes_with_its_code(load):
    sgd = rec.Plugins().load("rec.optimizers", "sgd")

    def named(factor):
        class Mine(sgd):
            rate = factor

            def speed(self):
                return self.rate

        return load({"train.dense_optimizer": Mine}).train.dense_optimizer.type

    assert named(1) == named(1) != named(2)


class Noisy(Plain):
    def predictions(self, outputs):
        return outputs[:, 0] + NOISE[0]


@pytest.mark.parametrize(
    ("component", "message"),
    [
        (Noisy, "loss: Noisy uses the variable NOISE"),
        (dict, "loss: the class dict is not one of rec's components"),
        (type("Made", (Plain,), {}), "loss: Python has not kept the source of Made"),
        (Plain(None), "loss: should be a name"),
    ],
)
def test_what_cannot_be_saved_is_refused(load, component, message):
    with pytest.raises(rec.RecError, match=message):
        load({"loss": component})


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ((f"{__name__}.POWER", 3), "Powered.start"),
        ((Powered, "per_row", lambda self, outputs, labels: labels), "Powered.per_row"),
        ((Plain, "kind", "probability", False), "kind"),
    ],
)
def test_a_class_that_differs_from_its_source_is_refused(load, monkeypatch, change, part):
    monkeypatch.setattr(*change)
    with pytest.raises(rec.RecError, match=f"{part} is not what its source would define now"):
        load({"loss": Powered})


def test_results_show_users_text_as_text():
    slices = {f"auc/shop=<b>{number}": math.nan for number in range(30)}
    measured = rec.Evaluation(7, 1200, slices | {"auc": 0.75}, ("<script>",), {"<i>": {"auc": 0.5}})
    html = rec.RunResult(7, measured.metrics, Path("<u>"), measured)._repr_html_()
    assert not any(tag in html + measured._repr_html_() for tag in ("<b>", "<script>", "<i>", "<u>"))
    assert "<tbody><tr><th>auc</th><td>0.7500</td><td>0.5000</td></tr>" in html
    assert "<th>auc/shop=&lt;b&gt;0</th><td>undefined</td><td></td>" in html
    assert "<summary>11 more</summary>" in html
