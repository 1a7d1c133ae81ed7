"""However tables are sharded, the same global batches teach the same weights."""

import json
import re
from types import SimpleNamespace
from unittest.mock import patch

import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from cluster import run_on_ranks
from core.scaling.watched import (
    TABLES,
    Watched,
    assert_same_tensors,
    numbered_rows,
    start_each,
    zero_collision,
)
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from rec import RecError
from rec.train.placement import Placement

BATCH = 8
MIXED = {
    "user": "data_parallel",
    "tag_sum": "column_wise",
    "visits": "data_parallel",
    "item": "column_wise",
    "*": "table_wise",
}
SHARDINGS = {kind: {"*": kind} for kind in ("table_wise", "column_wise", "data_parallel")} | {"mixed": MIXED}
SGD = ["train.sparse_optimizer={type: sgd, lr: 0.3}", "train.dense_optimizer={type: sgd, lr: 0.1}"]
# From zero, Adagrad's first step is the gradient's sign, which would magnify rounding and hide scale.
ADAGRAD = ["train.sparse_optimizer={type: adagrad, lr: 0.1, initial_accumulator_value: 0.01}"]
RECIPES = {
    "sgd": SGD,
    "adagrad": ADAGRAD,
    "weights": [*SGD, "data.sample_weight_fields=[weight]"],
    "zero_collision": [*ADAGRAD, zero_collision()],
    "lru": [*SGD, zero_collision(policy="lru")],
    "random_admission": [*SGD, zero_collision(admission="probabilistic", admission_parameter=0.3)],
    "accumulation": [*SGD, "train.gradient_accumulation_steps=3"],
    "adam": ["train.sparse_optimizer={type: adam, lr: 0.01, eps: 0.001}"],
    "lazy_adam": [
        "train.sparse_optimizer={type: lazy_adam, lr: 0.01, eps: 0.001, lookup_decay: 2}",
        zero_collision(),
    ],
    "decay": [*ADAGRAD, "train.sparse_optimizer.lookup_decay=0.1"],
    "rowwise_decay": [
        *ADAGRAD,
        "train.sparse_optimizer.type=rowwise_adagrad",
        "train.sparse_optimizer.lookup_decay=0.1",
    ],
}
# The second rank's last batch is short, or it has none.
LAST_BATCHES = {"short": (5, 2), "blank": (5, 0)}
CASES = [
    *((recipe, kind, "short", False) for recipe in ("sgd", "adagrad") for kind in SHARDINGS),
    *((recipe, kind, "blank", False) for recipe in ("weights", "zero_collision") for kind in SHARDINGS),
    *(("weights", kind, "blank", True) for kind in SHARDINGS),
    ("lru", "mixed", "short", True),
    ("random_admission", "mixed", "short", False),
    ("accumulation", "mixed", "blank", False),
    ("accumulation", "mixed", "blank", True),
    ("adam", "data_parallel", "blank", False),
    ("adam", "data_parallel", "blank", True),
    ("lazy_adam", "column_wise", "blank", False),
    ("decay", "column_wise", "blank", True),
    ("rowwise_decay", "table_wise", "short", False),
]


def name_of(case):
    recipe, kind, last, pipelined = case
    return f"{recipe}-{kind}-{last}{'-pipelined' * pipelined}"


def twin_project(folder):
    """A file for each of two ranks, and one in which their batches take turns."""
    project = Watched(folder)
    project.global_batches = {}
    for last, (first, second) in LAST_BATCHES.items():
        rows = numbered_rows(6 * BATCH + first + second)
        parts = [rows.slice(0, 3 * BATCH + first), rows.slice(3 * BATCH + first)]
        project.write_parts(f"{last}-apart", parts)
        turns = [part.slice(start, BATCH) for start in range(0, 4 * BATCH, BATCH) for part in parts]
        project.write_parts(f"{last}-together", [pa.concat_tables(turns)])
    return project


def on_two(project, recipe, sharding, last, pipelined):
    return [
        *RECIPES[recipe],
        f"data.train={project.folder / last}-apart",
        f"data.batch_size={BATCH}",
        "data.shuffle=false",
        "data.eval_batch_size=32",
        f"train.sharding={json.dumps(sharding)}",
        f"train.pipeline={pipelined}",
        # An evaluation takes the tables from the pipeline, here before every kind of batch.
        f"train.eval_every_steps={1 if str(pipelined).lower() == 'true' else 'null'}",
        "train.num_epochs=2",
    ]


def assert_same_as_one_rank(project, name, result, recipe, last):
    one = f"{recipe}-{last}-alone"
    if not (project.folder / one).exists():
        source = f"data.train={project.folder / last}-together", "data.shuffle=false"
        project.start(one, *RECIPES[recipe], *source, f"data.batch_size={2 * BATCH}", "train.num_epochs=2")
        project.global_batches[one] = project.batches(one)[0]
    first, second = project.batches(name).values()
    assert [a + b for a, b in zip(first, second, strict=True)] == project.global_batches[one]
    assert len(first[0]) == len(second[0]) == BATCH
    assert_same_tensors(project.tensors(name), project.tensors(one), atol=2e-5, rtol=1e-4)
    expected = json.loads((project.folder / one / "metrics.json").read_text())["metrics"]
    assert result.metrics == pytest.approx(expected, abs=1e-5)


@pytest.fixture(scope="module")
def twins(tmp_path_factory, request):
    """Two ranks run the cases that were selected, one after the other."""
    project = twin_project(tmp_path_factory.mktemp("twins"))
    cases = [item.callspec.params["case"] for item in request.session.items if "twins" in item.fixturenames]
    runs = {name_of(case): on_two(project, case[0], SHARDINGS[case[1]], *case[2:]) for case in cases}
    project.results, others = run_on_ranks(2, start_each, project, runs)
    assert others == project.results
    return project


def marked(case):
    """The mixed sharding holds each of the other kinds, which alone are left to `make bench`."""
    recipe, kind, *_ = case
    is_long = kind != "mixed" and recipe in ("sgd", "adagrad", "weights", "zero_collision")
    return pytest.param(case, marks=[pytest.mark.long] * is_long)


@pytest.mark.parametrize("case", list(map(marked, CASES)), ids=name_of)
def test_two_ranks_learn_what_one_does(twins, case):
    name, (recipe, kind, last, _) = name_of(case), case
    assert_same_as_one_rank(twins, name, twins.results[name], recipe, last)

    planned, writers = twins.planned(name), set()
    assert planned.keys() >= set(TABLES)
    for table, sharding in planned.items():
        assert sharding == SHARDINGS[kind].get(table, SHARDINGS[kind]["*"])
        shards = twins.shards(name, table)
        assert shards.keys() == ({(0, 0), (0, 4)} if sharding == "column_wise" else {(0, 0)})
        writers |= set(shards.values())
    assert kind == "data_parallel" or writers == {0, 1}


def all_gather_by_broadcasts(parts, own, group=None, async_op=False):
    """Unlike NCCL, gloo gathers only parts of one size."""
    parts[dist.get_rank(group)].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)
    return SimpleNamespace(wait=lambda: True) if async_op else None


def start_each_by_rows(project, runs):
    """rec and TorchRec's planner allow on CPUs the shardings that they do on GPUs."""
    on_gpus = EmbeddingBagCollectionSharder().sharding_types("cuda")
    with (
        patch.object(Placement, "_obstacle", return_value=None),
        patch.object(EmbeddingBagCollectionSharder, "sharding_types", return_value=on_gpus),
        patch.object(dist, "all_gather", all_gather_by_broadcasts),
    ):
        return start_each(project, runs)


def test_two_cpu_ranks_with_half_of_the_rows_each_learn_what_one_does(tmp_path):
    project = twin_project(tmp_path)
    cases = [("zero_collision", "row_wise", "short", False), ("weights", "row_wise", "blank", True)]
    runs = {name_of(case): on_two(project, case[0], {"*": case[1]}, *case[2:]) for case in cases}
    results, _ = run_on_ranks(2, start_each_by_rows, project, runs, timeout=400)
    for name, (recipe, _, last, _) in zip(runs, cases, strict=True):
        assert_same_as_one_rank(project, name, results[name], recipe, last)
        for table in ("tag_sum", "tag_mean", "item"):
            assert project.shards(name, table) == {(0, 0): 0, (25, 0): 1}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="TorchRec shards by rows only on GPUs")
@pytest.mark.parametrize("recipe", ["weights", "zero_collision"])
@pytest.mark.parametrize("pipelined", [False, True])
def test_two_gpus_with_half_of_the_rows_each_learn_what_one_does(tmp_path, recipe, pipelined):
    project = twin_project(tmp_path)
    runs = {"rows": on_two(project, recipe, {"*": "row_wise"}, "blank", pipelined)}
    results, _ = run_on_ranks(2, start_each, project, runs, gpus=True)
    assert_same_as_one_rank(project, "rows", results["rows"], recipe, "blank")
    for table in ("tag_sum", "tag_mean", "item"):
        assert project.shards("rows", table) == {(0, 0): 0, (25, 0): 1}


ADAM, FROZEN = "train.sparse_optimizer=adam", "features.user.trainable=false"


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU allows more")
@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.sharding.user=row_wise"], "'user' cannot be row_wise: TorchRec shards by rows only on GPUs"),
        (["train.sharding={'*': table_row_wise}"], "cannot be table_row_wise"),
        ([zero_collision(), "train.sharding.mapped=row_wise"], "'mapped' cannot be row_wise"),
        (["train.sharding.usr=table_wise"], "Did you mean 'user'"),
        (["train.sharding.history=table_wise"], "there is no such table"),
        (["train.sharding.user=table_wise", ADAM], "adam has no fused kernel on cpu"),
        (["train.sharding.user=[table_wise, data_parallel]"], "one choice among several"),
        (["train.sharding.user=column_wise", FROZEN, "features.user.pretrained=v.npy"], "a frozen table"),
        (["train.sharding.user=column_wise", "train.sparse_optimizer=by_rows"], "only a part of each row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_sharding_is_refused_before_any_data_is_read(
    tmp_path, cli, command, overrides, message
):
    project = Watched(tmp_path)
    (tmp_path / "train.parquet").write_text("Reading this would be another error.")
    fitted = "features.item={name: item, type: id, vocab: {min_count: 1}, embedding_dim: 7}"
    unshared = "features.history.embedding_name=visits"
    status, printed = cli(command, project.job_file, fitted, unshared, *overrides)
    assert status == 2
    assert message in " ".join(printed.split())
    assert not project.model_dir.exists()


def refusal(project, overrides):
    with pytest.raises(RecError) as error:
        project.start("refused", *overrides)
    return str(error.value)


@pytest.mark.parametrize("sharding", ["table_wise", "data_parallel"])
def test_every_rank_hears_that_the_tables_do_not_fit(tmp_path, sharding):
    project = Watched(tmp_path)
    overrides = [f"features.user.num_buckets={10**13}", f"train.sharding.user={sharding}"]
    first, second = run_on_ranks(2, refusal, project, overrides)
    assert first == second
    assert re.search("do not fit .* the largest is 'user'", first)


def plan_of_a_billion_rows(project, cli, optimizer, *options):
    """63 numbers and a first-order weight make 238.4 GiB."""
    feature = {"name": "user", "type": "id", "num_buckets": 10**9, "embedding_dim": 63}
    project.define(features=[feature])
    status, printed = cli("plan", project.job_file, f"train.sparse_optimizer={optimizer}", *options)
    if status:
        assert "do not fit" in printed
        return None
    return dict(zip(*map(str.split, printed.splitlines()), strict=True))


@pytest.mark.parametrize(
    ("optimizer", "copies", "sharding"),
    [("sgd", 1, "unsharded"), ("adagrad", 2, "unsharded"), ("adam", 4, "data_parallel")],
)
def test_a_plan_counts_what_the_optimizer_keeps(project, cli, optimizer, copies, sharding):
    """Unfused, Adam keeps two moments and a whole gradient. 15% of the memory is not for tables."""
    size = copies * 10**9 * 64 * 4 / 2**30
    assert plan_of_a_billion_rows(project, cli, optimizer, "--memory", size / 0.85 - 5) is None
    plan = plan_of_a_billion_rows(project, cli, optimizer, "--memory", size / 0.85 + 5)
    assert plan["sharding"] == sharding
    assert float(plan["GiB"]) == pytest.approx(size, abs=0.001)


def test_a_narrow_table_too_large_for_one_machine_is_cut(project, cli):
    plan = plan_of_a_billion_rows(project, cli, "adagrad", "--nodes", 4, "--memory", 256)
    assert (plan["sharding"], plan["ranks"]) == ("column_wise", "0-3")
    assert plan_of_a_billion_rows(project, cli, "adam", "--nodes", 64, "--memory", 256) is None


def test_a_plan_for_gpus_needs_none(project, cli):
    cluster = ["--nproc", 8, "--gpu-memory", 80, "--memory", 64]
    plan = plan_of_a_billion_rows(project, cli, "adagrad", "train.sharding.user=row_wise", *cluster)
    assert (plan["sharding"], plan["kernel"], plan["ranks"]) == ("row_wise", "fused", "0-7")
    assert plan_of_a_billion_rows(project, cli, "adam", *cluster) is None
