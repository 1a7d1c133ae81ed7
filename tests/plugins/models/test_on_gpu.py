"""Every registered model, encoder and loss on a pretended GPU. A new one is tested once it is installed."""

from collections import Counter
from contextlib import closing, nullcontext
from typing import NamedTuple

import numpy as np
import pytest
import torch
from pretend_gpu import CUDA, DeviceError, pretend_gpu
from toy import HISTORY, JOB, Project, rows

import rec
from rec.plugins.registry import Plugins
from rec.runtime.ranks import joined_world
from rec.train.evaluator import Evaluator
from rec.train.lockstep import lockstep
from rec.train.stepper import Stepper
from rec.train.training_state import TrainingState


def installed(group):
    return {name: Plugins().load(group, name) for name in Plugins().names(group)}


MODELS = {name: model for name, model in installed("rec.models").items() if issubclass(model, rec.BaseModel)}
RETRIEVERS = [name for name, model in MODELS.items() if issubclass(model, rec.MatchModel)]
USER, ITEM, TAGS, PRICE = JOB["features"]
KNOWN = {"hash_bucket_size": None, "vocab_list": [f"i{number}" for number in range(20)]}
REQUIRED_OPTIONS = {
    "grouping_key": "user",
    "num_classes": 3,
    "losses": ["binary_cross_entropy", "focal"],
    "num_sample": 4,
    "num_hard_sample": 2,
    "positive_edges": "eval.parquet",
    "hard_edges": "train.parquet",
}


def block(name, component):
    required = [key for key, field in component.Config.model_fields.items() if field.is_required()]
    return {key: REQUIRED_OPTIONS[key] for key in required if key != "type"} | {"type": name}


def with_encoder(name):
    encoder = Plugins().load("rec.encoders", name)
    query = ["item"] if encoder.takes_query else []
    sequence = {"history": ["history"], "query": query, "encoder": block(name, encoder)}
    return {"features": [*JOB["features"], HISTORY], "model": JOB["model"] | {"sequences": [sequence]}}


def ranker(name):
    keys = with_encoder("din")
    return keys | {
        "model": {"type": name, "sequences": keys["model"]["sequences"]},
        "data": {"label_fields": ["label", "bought"]},
    }


def retriever(name, **retrieval):
    is_sequential = "history" in MODELS[name].Config.model_fields
    return {
        "features": [ITEM, HISTORY] if is_sequential else [USER, ITEM, HISTORY],
        "model": {"type": name} | ({"history": ["history"]} if is_sequential else {}),
        "data": {"label_fields": []},
        "retrieval": {"item_id_field": "item", "user_id_field": "user", **retrieval},
    }


def transducer(name):
    numbers = {"name": "times", "type": "raw", "expression": "user:times", "sequence_length": 5}
    events = {
        "history": ["history"],
        "times": "times",
        "periods": [{"unit": 2, "units": 3}],
        "actions": {"feature": "times", "masks": [1], "projection": {"units": 4, "from_context": True}},
        "truncation": {"after_layers": 1, "keep": 2},
    }
    if name == "hstu_match":
        return retriever(name) | {
            "features": [USER, ITEM, HISTORY, numbers],
            "model": {"type": name, **events},
        }
    histories = {"channels": [events | {"interleave": True}]} if name == "ultra_hstu" else events
    return {
        "features": [USER, ITEM | {"sequence_delim": ";"}, HISTORY, numbers],
        "model": {"type": name, "candidates": ["item"], **histories},
    }


JOBS = {
    **{name: retriever(name) if name in RETRIEVERS else ranker(name) for name in MODELS},
    "tdm": retriever("tdm") | {"model": ranker("tdm")["model"], "tree": {"branching": 3, "beam": 2}},
    "rq_vae": {"model": {"type": "rq_vae", "codebook": [3, 2]}, "data": {"label_fields": []}},
    **{name: transducer(name) for name in ("dlrm_hstu", "ultra_hstu", "hstu_match")},
    **{f"encoder {name}": with_encoder(name) for name in installed("rec.encoders")},
    **{f"loss {name}": {"loss": block(name, each)} for name, each in installed("rec.losses").items()},
    **{
        f"{model} with {name}": retriever(model, sampler=block(name, each))
        for name, each in installed("rec.samplers").items()
        for model in ("dssm", "sasrec")
        if "unseen" not in name or model == "dssm"
    },
    "weights": {
        "data": {"sample_weight_fields": ["weight"]},
        "loss": {"type": "jrc", "grouping_key": "user"},
    },
    "missing numbers": {"features": [USER, ITEM, PRICE | {"expression": "discount"}]},
    "zero collision": {
        "features": [
            USER,
            {
                "name": "item",
                "type": "id",
                "embedding_dim": 4,
                "zch": {"zch_size": 12, "eviction_interval": 3},
            },
        ]
    },
    "histories side by side": {
        "features": [ITEM | KNOWN, HISTORY | KNOWN, HISTORY | {"name": "again", "embedding_name": "again"}],
        "model": JOB["model"]
        | {"sequences": [{"history": ["history", "again"], "encoder": "self_attention", "max_length": 2}]},
    },
    "sasrec with unknown items": retriever("sasrec") | {"features": [ITEM | KNOWN, HISTORY | KNOWN]},
    "sasrec with labels": retriever("sasrec") | {"data": {}},
    "clipping": {"train": {"max_gradient_norm": 0.1, "max_table_gradient": 0.01, "ema_decay": 0.9}},
    "accumulation": {"train": {"gradient_accumulation_steps": 2}},
    "fp16": {"train": {"mixed_precision": "fp16"}},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("gpu"))
    for seed, part in enumerate(["train", "eval"]):
        table = rows(24, seed).append_column("bought", [[0, 0, 1] * 8])
        table = table.append_column("times", [[x.as_py().replace("i", "") for x in table["history"]]])
        project.write(part, table.append_column("discount", [[0.5, None, 0.1] * 8]))
    return project


def define(project, keys):
    data = JOB["data"] | {"batch_size": 12, "shuffle": False} | keys.get("data", {})
    train = JOB["train"] | {"sharding": {"*": "data_parallel"}} | keys.get("train", {})
    project.define(**keys | {"data": data, "train": train})


class Trial(NamedTuple):
    losses: list[float]
    metrics: dict[str, float]
    waits: Counter[str]
    """Those of the second batch. The first also sets up the optimizers."""


def train_and_evaluate(job, *, on_gpu):
    """An epoch of two batches and an evaluation, without the files that make a whole run slow."""
    task = rec.create_task(job)
    with joined_world() as world, pretend_gpu() if on_gpu else nullcontext() as gpu:
        task.prepare(world)
        training = TrainingState(task, world)
        training.initialize()
        assert (training.device == CUDA) == on_gpu
        waits, losses = gpu.waits if on_gpu else [], []
        with closing(task.loader("train", world).batches()) as batches:
            micro_batches = lockstep(
                batches,
                task.blank_batch(),
                world,
                targets=training.network.targets,
                batches_per_step=job.train.gradient_accumulation_steps,
            )
            for _, loss in Stepper(job, training, world).learn(micro_batches):
                losses.append(loss)
                training.average.update(len(losses))
                of_batch = Counter(waits)
                waits.clear()
        return Trial(losses, Evaluator(task, world).evaluate(training, 2).metrics, of_batch)


@pytest.mark.parametrize("name", JOBS)
def test_it_trains_without_waiting_for_the_gpu_and_is_evaluated_there(project, name):
    define(project, JOBS[name])
    trial = train_and_evaluate(project.job(), on_gpu=True)
    assert len(trial.losses) == 2
    assert trial.metrics
    assert not trial.waits, list(trial.waits)


@pytest.mark.parametrize("name", ["histories side by side", "sasrec with unknown items", "mind", "weights"])
def test_shapes_that_are_found_on_the_host_give_what_the_cpu_does(project, name):
    define(project, JOBS[name])
    job = project.job(*["model.dropout=0"] * ("sasrec" in name))
    on_gpu, on_cpu = (train_and_evaluate(job, on_gpu=on_gpu) for on_gpu in (True, False))
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-4)
    assert on_gpu.metrics == pytest.approx(on_cpu.metrics, rel=1e-3)


def test_pareto_weights_wait_once_and_give_what_the_cpu_does(project):
    define(project, JOBS["mmoe"])
    job = project.job("model.pareto_weights=true")
    on_gpu, on_cpu = (train_and_evaluate(job, on_gpu=on_gpu) for on_gpu in (True, False))
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-4)
    assert on_gpu.waits.total() == 1


@pytest.mark.parametrize("name", ["zero collision", "sasrec with unknown items"])
def test_a_whole_run_resumes_and_its_export_scores_as_on_the_cpu(project, name, tmp_path):
    define(project, JOBS[name])
    with pretend_gpu():
        project.run(f"model_dir={tmp_path}", "train.num_steps=3")
        result = project.run(f"model_dir={tmp_path}", "train.num_steps=6")
        model = rec.load_model(result.export_dir)
        assert model.device == CUDA
        on_gpu = model.predict(project.eval_rows)
        lists = model.recommend(project.eval_rows, k=3) if "sasrec" in name else None
    model = rec.load_model(result.export_dir)
    np.testing.assert_allclose(on_gpu.column(0), model.predict(project.eval_rows).column(0), atol=1e-5)
    if lists is not None:
        assert lists.column(0) == model.recommend(project.eval_rows, k=3).column(0)


@pytest.mark.parametrize(
    ("operation", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[: x.long().sum()], 1),
        (lambda x: x.cpu().numpy(), 1),
        (lambda x: x + torch.tensor([1.0, 2.0], device=x.device), 1),
        (lambda x: x.repeat_interleave(x.long()), 1),
        (lambda x: x.repeat_interleave(x.long(), output_size=2), 0),
        (lambda x: x * torch.tensor(2.0) + torch.ones(2).to(x.device, non_blocking=True), 0),
        (lambda x: x + torch.ones(2), DeviceError),
        (lambda x: torch.ones(2)[x.long()], DeviceError),
        (lambda x: x[:1].numpy(), DeviceError),
    ],
)
def test_the_pretended_gpu_counts_waits_and_refuses_mixed_devices(operation, waits):
    with pretend_gpu() as gpu, pytest.raises(waits) if waits is DeviceError else nullcontext():
        operation(torch.ones(2, device="cuda"))
        assert len(gpu.waits) == waits
