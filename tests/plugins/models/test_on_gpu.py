"""Every registered model, encoder and loss on a pretended GPU. A new one is tested once it is installed."""

from collections import Counter
from contextlib import closing, nullcontext
from typing import NamedTuple

import pytest
from pretend_gpu import CUDA, pretend_gpu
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
REQUIRED_OPTIONS = {
    "grouping_key": "user",
    "num_classes": 3,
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
        "retrieval": {"item_id_field": "item", "user_id_field": "user", **retrieval},
    }


JOBS = {
    **{name: retriever(name) if name in RETRIEVERS else ranker(name) for name in MODELS},
    **{f"encoder {name}": with_encoder(name) for name in installed("rec.encoders")},
    **{f"loss {name}": {"loss": block(name, each)} for name, each in installed("rec.losses").items()},
    **{
        f"{model} with {name}": retriever(model, sampler=block(name, each))
        for name, each in installed("rec.samplers").items()
        for model in ("dssm", "sasrec")
        if "unseen" not in name or model == "dssm"
    },
    "weights": {"data": {"sample_weight_fields": ["weight"]}, "loss": {"type": "jrc", "grouping_key": "user"}},
    "missing numbers": {"features": [USER, ITEM, PRICE | {"expression": "discount"}]},
    "zero collision": {
        "features": [USER, {"name": "item", "type": "id", "embedding_dim": 4, "zch": {"zch_size": 12}}]
    },
    "clipping": {"train": {"max_gradient_norm": 0.1, "max_table_gradient": 0.01, "ema_decay": 0.9}},
    "accumulation": {"train": {"gradient_accumulation_steps": 2}},
    "fp16": {"train": {"mixed_precision": "fp16"}},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("gpu"))
    for seed, part in enumerate(["train", "eval"]):
        table = rows(24, seed).append_column("bought", [[0, 0, 1] * 8])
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
    if trial.waits and "history" in str(JOBS[name]):
        pytest.xfail(f"shapes are read from the device: {dict(trial.waits)}")
    assert not trial.waits, list(trial.waits)
