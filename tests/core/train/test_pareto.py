"""Pareto weights against a general solver, and whole steps against plain torch."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from cluster import run_on_ranks
from scipy.optimize import minimize
from torch.nn import functional
from toy import exported_weights

import rec
from rec.runtime.world import World
from rec.train.pareto import pareto_weights

PLUGIN = """
import torch, rec

class TwoHeads(rec.MultiTaskRank):
    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.shared = torch.nn.Parameter(torch.linspace(1, 2, 4))
        self.heads = torch.nn.Parameter(torch.linspace(-1, 2, 8).view(2, 4))

    def predict(self, features):
        return list(self.heads @ (features["deep"] * self.shared).T)

@rec.hookimpl
def rec_components():
    return {"rec.models": {"two_heads": TwoHeads}}
"""
VECTORS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
ROWS = {"user": [0, 1, 2, 3, 4, 5, 1], "a": [1, 0, 0, 1, 1, 0, 1], "b": [0, 0, 1, 1, 0, 1, 0]}
FLOORS = [0.1, 0.05, 0.05]


def solved(gradients, floors):
    """The shortest mix under the sum alone, and then the nearest weights that respect the floors."""
    rows, start = np.asarray(gradients, float), np.full(len(floors), 1 / len(floors))
    options = {"constraints": {"type": "eq", "fun": lambda w: w.sum() - 1}, "tol": 1e-14}
    free = minimize(lambda w: np.sum((w @ rows) ** 2), start, **options).x
    return minimize(lambda w: np.sum((w - free) ** 2), start, bounds=[(x, 1) for x in floors], **options).x


@pytest.mark.parametrize("seed", range(5))
def test_the_weights_are_those_of_a_general_solver(seed):
    random = np.random.default_rng(seed)
    gradients = random.normal(size=(4, 6)) * random.uniform(0.2, 3, (4, 1)) + random.normal(size=6)
    floors = random.uniform(0, 0.2, 4).tolist()
    found = pareto_weights(torch.tensor(gradients), floors, World())
    np.testing.assert_allclose(found, solved(gradients, floors), atol=1e-5)


@pytest.mark.parametrize(
    ("gradients", "expected"),
    [
        ([[1, 0], [0, 0], [0, 2]], [0.72, 0.1, 0.18]),
        ([[1, 2]] * 3, [1 / 3] * 3),
        ([[0, 0]] * 3, [0.3, 0.4, 0.3]),
        ([[1, 0], [np.inf, 0], [0, 1]], [0.3, 0.4, 0.3]),
    ],
    ids=["a task without rows", "equal", "none", "overflow"],
)
def test_gradients_that_decide_nothing_do_not_stop_the_others(gradients, expected):
    assert pareto_weights(torch.tensor(gradients).float(), [0, 0.1, 0], World()) == pytest.approx(expected)


@pytest.fixture
def project(project):
    (project.folder / "heads.py").write_text(PLUGIN)
    np.save(project.folder / "users.npy", VECTORS)
    project.write("train", pa.table(ROWS))
    both = {"type": "sum", "losses": ["binary_cross_entropy", "l2"], "weights": [1, 0.1]}
    tasks = [
        {"name": "a", "weight": 2, "min_pareto_weight": 0.1},
        {"name": "b", "loss": both, "min_pareto_weight": 0.05},
    ]
    sgd = {"type": "sgd", "lr": 0.5}
    project.define(
        plugins=["heads.py"],
        data={"train": "train.parquet", "label_fields": ["a", "b"], "shuffle": False, "batch_size": 8},
        features=[
            {"name": "user", "type": "id", "num_buckets": 6, "embedding_dim": 4, "pretrained": "users.npy"}
        ],
        model={"type": "two_heads", "tasks": tasks, "pareto_weights": True},
        train={"sparse_optimizer": sgd, "dense_optimizer": sgd, "tensorboard": False, "report": False},
    )
    return project


def assert_one_plain_step(export):
    users = torch.tensor(VECTORS, requires_grad=True)
    layers = torch.linspace(1, 2, 4).requires_grad_(), torch.linspace(-1, 2, 8).view(2, 4).requires_grad_()
    first, second = layers[1] @ (users[ROWS["user"]] * layers[0]).T
    a, b = (torch.tensor(ROWS[label]).float() for label in "ab")
    entropy = functional.binary_cross_entropy_with_logits
    losses = [2 * entropy(first, a), entropy(second, b), 0.1 * functional.mse_loss(second, b)]
    gradients = [
        torch.cat([each.flatten() for each in torch.autograd.grad(loss, layers, retain_graph=True)])
        for loss in losses
    ]
    weights = solved(torch.stack(gradients), FLOORS)
    sum(weight * loss for weight, loss in zip(weights, losses, strict=True)).backward()
    before = {"tables.user": users, "model.shared": layers[0], "model.heads": layers[1]}
    expected = {name: value - 0.5 * value.grad for name, value in before.items()}
    found = {name: value[:6] for name, value in exported_weights(export).items()}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_a_step_follows_the_weights_and_updates_a_fused_table_once(project):
    assert_one_plain_step(project.run().export_dir)


def run_each(project, names):
    for name in names:
        project.run_in(name, f"data.train={project.folder / name}.parquet")


def test_two_ranks_make_the_same_step_even_if_one_has_no_rows(project):
    project.write("blank", pa.table(ROWS))
    project.write("unequal", pa.table(ROWS), row_group_size=5)
    run_on_ranks(2, run_each, project, ["blank", "unequal"], timeout=120)
    for name in ("blank", "unequal"):
        assert_one_plain_step(project.folder / name / "export")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.tasks.b.min_pareto_weight=0.45"], "add up to 1,"),
        (["model.pareto_weights=false"], "no effect without pareto_weights"),
        (["model.tasks.a.weight=0", "model.tasks.b.weight=0"], "every task has a weight of 0"),
    ],
)
def test_weights_that_cannot_work_are_refused(project, overrides, message):
    with pytest.raises(rec.RecError, match=message):
        project.job(*overrides)
