"""Optimizers, parameter groups and weight averaging, against plain torch."""

import inspect
import logging

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from plain_model import initial_weights, plain_deepfm
from torch import optim
from torch.nn import functional
from toy import exported_weights, rows

import rec
from rec.task import evaluate
from rec.train.placement import Cluster, Placement

GPU_ONLY = ["lamb", "lars", "partial_rowwise_adam", "partial_rowwise_lamb"]
GPUS = Cluster("cuda", 2, 2, 2**34, 2**34)


@pytest.fixture
def project(project):
    project.write("train", rows(48))
    project.define(
        data={"train": "train.parquet", "label_fields": ["label"], "batch_size": 16, "shuffle": False}
    )
    return project


def both(optimizer):
    return f"train.dense_optimizer={optimizer}", f"train.sparse_optimizer={optimizer}"


def by_hand(job, optimizers, max_norm=None):
    """The weights after each step, under the torch optimizers that `optimizers` makes of them."""
    weights = {name: value.requires_grad_() for name, value in initial_weights(job).items()}
    references, history = optimizers(weights), []
    for batch in rec.create_dataloader(job, "train"):
        labels = batch.labels["label"].float()
        functional.binary_cross_entropy_with_logits(plain_deepfm(weights, batch), labels).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_([weights[name] for name in weights if "model" in name], max_norm)
        for reference in references:
            reference.step()
            reference.zero_grad()
        history.append({name: value.detach().clone() for name, value in weights.items()})
    return history


def assert_trains_to(job, expected):
    torch.testing.assert_close(exported_weights(rec.run(job).export_dir), expected, atol=1e-5, rtol=1e-4)


def placement(job, cluster):
    return Placement(job, rec.create_task(job).layout.tables, cluster)


@pytest.mark.parametrize(
    ("name", "reference", "options"),
    [
        ("sgd", optim.SGD, {}),
        ("sgd", optim.SGD, {"momentum": 0.8, "dampening": 0.3}),
        ("sgd", optim.SGD, {"momentum": 0.8, "nesterov": True}),
        ("adagrad", optim.Adagrad, {"eps": 0.01}),
        ("adam", optim.Adam, {"eps": 0.001}),
        ("adamw", optim.AdamW, {"eps": 0.001}),
        ("adadelta", optim.Adadelta, {"rho": 0.5, "eps": 0.001}),
        ("rmsprop", optim.RMSprop, {"alpha": 0.5, "eps": 0.01}),
    ],
)
def test_weight_decay_reaches_every_row_as_in_torch(project, caplog, name, reference, options):
    options = {"lr": 0.1, "weight_decay": 0.2} | options
    job = project.job(*both({"type": name} | options))
    with caplog.at_level(logging.INFO, "rec"):
        assert_trains_to(job, by_hand(job, lambda weights: [reference(weights.values(), **options)])[-1])
    assert "tables are trained unfused" in caplog.text
    assert placement(job, GPUS).kernel is None


def test_amsgrad_equals_torch_and_cannot_begin_midway(project):
    adam = both("{type: adam, lr: 0.1, beta2: 0.1, eps: 0.001, amsgrad: true}")
    job = project.job(*adam)
    options = {"lr": 0.1, "betas": (0.9, 0.1), "eps": 0.001, "amsgrad": True}
    assert_trains_to(job, by_hand(job, lambda weights: [optim.Adam(weights.values(), **options)])[-1])
    assert placement(job, GPUS).kernel is None
    project.run_in("plain", *both("adam"), "train.num_steps=1")
    with pytest.raises(rec.RecError, match="adam now needs max_exp_avg_sq"):
        project.run_in("plain", *adam)


class RowByRow:
    def __init__(self, tables, decay):
        self.tables, self.decay = tables, decay
        self.sums = [[0.001] * len(table) for table in tables]

    @torch.no_grad()
    def step(self):
        for table, sums in zip(self.tables, self.sums, strict=True):
            for row in range(len(table)):
                gradient = table.grad[row] + self.decay * table[row]
                sums[row] += (gradient @ gradient).item() / len(gradient)
                table[row] -= 0.1 * gradient / (sums[row] ** 0.5 + 0.01)

    def zero_grad(self):
        for table in self.tables:
            table.grad = None


@pytest.mark.parametrize(
    ("first", "then", "decay"),
    [
        ("table_wise", "data_parallel", 0),
        ("data_parallel", "table_wise", 0),
        ("data_parallel", "data_parallel", 0.2),
    ],
)
def test_rowwise_adagrad_is_the_same_fused_and_unfused(project, first, then, decay):
    options = {"lr": 0.1, "eps": 0.01, "initial_accumulator_value": 0.001, "weight_decay": decay}
    same = [
        f"train.sparse_optimizer={ {'type': 'rowwise_adagrad'} | options }",
        "train.dense_optimizer={type: sgd, lr: 0.1}",
    ]

    def references(weights):
        tables = [value for name, value in weights.items() if "tables" in name]
        layers = [value for name, value in weights.items() if "model" in name]
        return [RowByRow(tables, decay), optim.SGD(layers, 0.1)]

    project.run(*same, f"train.sharding={{'*': {first}}}", "train.num_steps=2")
    job = project.job(*same, f"train.sharding={{'*': {then}}}")
    assert_trains_to(job, by_hand(job, references)[-1])


def test_a_warm_start_keeps_the_sums_of_rows(project):
    same = ["train.sparse_optimizer={type: rowwise_adagrad, lr: 0.1}", "train.dense_optimizer=sgd"]
    project.run_in("old", *same)
    warm = project.run(*same, f"train.warm_start={project.folder / 'old'}")
    longer = project.run_in("long", *same, "train.num_epochs=2")
    torch.testing.assert_close(exported_weights(warm.export_dir), exported_weights(longer.export_dir))


@pytest.mark.parametrize("name", GPU_ONLY)
def test_a_kernel_without_a_torch_form_trains_only_sharded_tables_on_gpus(project, name):
    sparse = f"train.sparse_optimizer={name}"
    with pytest.raises(rec.RecError, match=f"{name} has no fused kernel on cpu, and no unfused form"):
        project.run(sparse)
    for sharding, why in [("data_parallel", "no unfused form"), ("column_wise", "a part of each row")]:
        with pytest.raises(rec.RecError, match=why):
            placement(project.job(sparse, f"train.sharding.user={sharding}"), GPUS)
    for key in (f"dense_optimizer={name}", f"parameter_groups=[{{pattern: bias, optimizer: {name}}}]"):
        with pytest.raises(rec.RecError, match=f"{name} trains only tables"):
            project.job(f"train.{key}")


@pytest.mark.parametrize("name", GPU_ONLY)
def test_gpu_kernels_are_given_their_options_under_fbgemm_names(project, name):
    own = {"momentum": 0.5, "eta": 0.2} if name == "lars" else {"beta1": 0.5, "beta2": 0.6, "eps": 0.1}
    job = project.job(f"train.sparse_optimizer={ {'type': name, 'lookup_decay': 0.3} | own }")
    given = dict(placement(job, GPUS).sharders[0].fused_params)
    assert given.keys() <= inspect.signature(SplitTableBatchedEmbeddingBagsCodegen).parameters.keys()
    assert given.pop("optimizer").name.lower().removesuffix("_sgd") == name
    assert given == own | {"weight_decay": 0.3}


GROUPS = (
    "train.parameter_groups=[{pattern: 'bias$', optimizer: {type: adagrad, lr: 0.2, eps: 0.01}},"
    " {pattern: output, optimizer: {type: sgd, lr: 0.7, momentum: 0.5}}]"
)


def test_the_first_matching_group_trains_a_parameter_and_all_share_one_norm(project):
    def references(weights):
        left = dict(weights)
        biases = [left.pop("model.deep.0.0.bias"), left.pop("model.output.bias")]
        output = optim.SGD([left.pop("model.output.weight")], 0.7, momentum=0.5)
        return [optim.Adagrad(biases, 0.2, eps=0.01), output, optim.SGD(left.values(), 0.1)]

    same = [*both("{type: sgd, lr: 0.1}"), GROUPS, "train.max_gradient_norm=0.02"]
    project.run(*same, "train.num_steps=1")
    job = project.job(*same)
    assert_trains_to(job, by_hand(job, references, max_norm=0.02)[-1])


def test_groups_may_change_their_rates_on_resume_but_not_their_members(project):
    project.run(GROUPS, "train.num_steps=1")
    for change in (
        GROUPS.replace("output", "deep"),
        GROUPS.replace("adagrad", "adam"),
        "train.parameter_groups=[]",
    ):
        with pytest.raises(rec.RecError, match=r"begun by another job:\s+train.parameter_groups"):
            project.run(change)
    assert project.run(GROUPS.replace("0.7", "0.1")).step == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("parameter_groups=[{pattern: tower, optimizer: sgd}]", r"(?s)no parameter.*model\.output\.bias"),
        ("parameter_groups=[{pattern: '(', optimizer: sgd}]", "not a regular expression"),
        ("dense_optimizer={type: sgd, nesterov: true}", "need momentum"),
        ("dense_optimizer={type: sgd, nesterov: true, momentum: 0.9, dampening: 0.1}", "exclude"),
        ("ema_decay=1", "less than 1"),
    ],
)
def test_mistakes_are_refused(project, change, message):
    with pytest.raises(rec.RecError, match=message):
        project.run(f"train.{change}")


def test_the_average_is_evaluated_and_exported_while_the_weights_train_on(project):
    same = [
        *both("{type: sgd, lr: 0.5}"),
        f"data.eval={project.folder / 'eval.parquet'}",
        "train.eval_every_steps=1",
    ]
    job = project.job(*same, "train.ema_decay=0.5")
    first, second, third = by_hand(job, lambda weights: [optim.SGD(weights.values(), 0.5)])
    layers = {
        name: (first[name] + 2 * second[name] + 4 * third[name]) / 7 for name in third if "model" in name
    }
    assert_trains_to(job, third | layers)
    unbroken = rec.run(job)
    assert unbroken.metrics == evaluate(job).metrics

    for name in ("resumed", "turned_off"):
        project.run_in(name, *same, "train.ema_decay=0.5", "train.num_steps=2")
    resumed = exported_weights(project.run_in("resumed", *same, "train.ema_decay=0.5").export_dir)
    torch.testing.assert_close(resumed, exported_weights(unbroken.export_dir), atol=0, rtol=0)
    assert_trains_to(project.job(*same, f"model_dir={project.folder / 'turned_off'}"), third)

    still = [
        *both("{type: sgd, lr: 1e-12}"),
        f"train.warm_start={project.model_dir / 'checkpoints'}/step-000000003",
    ]
    assert_trains_to(project.job(*still, f"model_dir={project.folder / 'warm'}"), third | layers)
