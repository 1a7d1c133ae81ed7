"""Ranks with unequal data, and runs that change their number of ranks."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from cluster import run_on_ranks
from core.scaling.watched import Watched, assert_same_tensors, numbered_rows, start_each, zero_collision

import rec
from rec.checkpoint.checkpoint import Checkpoint
from rec.runtime.ranks import joined_world
from rec.task import evaluate
from rec.train.training_state import TrainingState


def rows_in(logs):
    return sorted(row for batches in logs.values() for batch in batches for row in batch)


def log_loss_of_export(project, name, rows):
    model = rec.load_model(project.folder / name / "export", trust_plugins=True)
    scores, labels = model.predict(rows)["score"].to_numpy(), rows["label"].to_numpy()
    return -np.log(np.where(labels, scores, 1 - scores)).mean()


def sharded(kind):
    return f"train.sharding={json.dumps({'*': kind})}"


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    return stop_mid_epoch(tmp_path_factory.mktemp("interrupted"), 2, "column_wise")


def stop_mid_epoch(folder, ranks, sharding, gpus=False):
    """Five steps, which leave some ids awaiting admission."""
    project, rows = Watched(folder), numbered_rows(203)
    source = project.write_parts("parts", [rows.slice(start, 17) for start in range(0, 203, 17)])
    project.overrides = [
        zero_collision(),
        f"data.train={source}",
        "data.batch_size=8",
        "data.shuffle=true",
        "data.shuffle_buffer_size=3",
        "train.num_epochs=1",
    ]
    runs = {"saved": [*project.overrides, sharded(sharding), "data.num_workers=2", "train.num_steps=5"]}
    project.result = run_on_ranks(ranks, start_each, project, runs, gpus=gpus)[0]["saved"]
    project.seen = project.batches("saved")
    assert [len(rows_in({0: batches})) for batches in project.seen.values()] == [40] * ranks
    return project


def reload_and_resume(project, name, overrides):
    """Save again what was loaded, measure it, and finish the epoch."""
    job = project.job(f"model_dir={project.folder / name}", *overrides)
    with joined_world() as world:
        saved, training = (
            Checkpoint.open(str(project.newest(name))),
            TrainingState(rec.create_task(job), world),
        )
        training.restore(saved)
        copy = project.folder / f"{name}-loaded" / "checkpoints" / "step-0"
        Checkpoint.write(str(copy), training.state(), saved.state, saved.job, {}, world)
    metrics = evaluate(job).metrics
    project.start(name, *overrides)
    return metrics


def assert_resumes(project, ranks, sharding, workers, gpus=False):
    name = f"{ranks}-{sharding}"
    shutil.copytree(project.folder / "saved", project.folder / name)
    overrides = [*project.overrides, sharded(sharding), f"data.num_workers={workers}"]
    for metrics in run_on_ranks(ranks, reload_and_resume, project, name, overrides, gpus=gpus):
        assert metrics == pytest.approx(project.result.metrics, abs=1e-6)
    saved = project.tensors("saved")
    assert saved["optimizer.sum.tables.mapped"].any()
    assert len(saved["id_maps.mapped.pending_ids"])
    assert_same_tensors(project.tensors(f"{name}-loaded"), saved, atol=0, rtol=0)
    later = project.batches(name)
    assert [any(batches) for batches in later.values()] == [True] * ranks
    assert sorted(rows_in(project.seen) + rows_in(later)) == list(range(1, 204))
    assert set(project.planned(name).values()) == {sharding}


@pytest.mark.parametrize(
    ("ranks", "sharding", "workers"),
    [(1, "table_wise", 0), (1, "data_parallel", 3), (3, "table_wise", 1), (3, "data_parallel", 0)],
)
def test_a_run_saved_on_two_ranks_goes_on_with_others(interrupted, ranks, sharding, workers):
    assert_resumes(interrupted, ranks, sharding, workers)


@pytest.mark.long
def test_replicated_tables_saved_on_four_ranks_go_on_sharded_on_two(tmp_path):
    assert_resumes(stop_mid_epoch(tmp_path, 4, "data_parallel"), 2, "column_wise", 0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="TorchRec shards by rows only on GPUs")
def test_tables_saved_by_rows_on_two_gpus_go_on_with_one(tmp_path):
    assert_resumes(stop_mid_epoch(tmp_path, 2, "row_wise", gpus=True), 1, "table_wise", 0, gpus=True)


FILES = {"uneven": [9, 9, 1], "single": [1]}
SHARDINGS = ["table_wise", "column_wise", "data_parallel"]


@pytest.fixture(scope="module", params=[2, 3])
def unequal(request, tmp_path_factory):
    project, runs = Watched(tmp_path_factory.mktemp("unequal")), {}
    for files, sizes in FILES.items():
        rows = numbered_rows(sum(sizes))
        source = project.write_parts(files, [rows.slice(9 * at, size) for at, size in enumerate(sizes)])
        common = [f"data.train={source}", f"data.eval={source}", "data.batch_size=4", "model.batch_norm=true"]
        runs |= {f"{files}-{kind}": [*common, sharded(kind)] for kind in SHARDINGS}
    project.runs, project.ranks = runs, request.param
    project.results = run_on_ranks(request.param, start_each, project, runs)
    return project


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("files", FILES)
def test_ranks_with_few_rows_or_none_finish_with_the_metrics_of_one(unequal, files, sharding):
    """The model has batch norm, whose statistics differ by rank until they are settled."""
    name, count = f"{files}-{sharding}", sum(FILES[files])
    for mode in ("train", "eval"):
        logs = unequal.batches(name, mode)
        assert rows_in(logs) == list(range(1, count + 1))
        assert sum(map(any, logs.values())) == min(unequal.ranks, len(FILES[files]))

    model_dir = f"model_dir={unequal.folder / name}"
    alone = evaluate(unequal.job(*unequal.runs[name], model_dir, "data.eval_batch_size=100"))
    assert alone.rows == count
    assert np.isfinite(alone.metrics["grouped_auc"]) == (count > 1)
    for results in unequal.results:
        assert results[name].metrics == pytest.approx(alone.metrics, abs=1e-6, nan_ok=True)
    exported = log_loss_of_export(unequal, name, numbered_rows(count))
    assert exported == pytest.approx(alone.metrics["log_loss"], abs=1e-6)
    means = [value for key, value in unequal.tensors(name).items() if key.endswith("running_mean")]
    assert [bool(mean.any()) for mean in means] == [count > 1]


def count_rows(jobs):
    with joined_world() as world:
        return [sum(batch.size for batch in rec.create_dataloader(job, world=world)) for job in jobs]


@pytest.mark.parametrize("ranks", [2, 3])
def test_one_small_file_is_shared_evenly(project, ranks):
    project.define(features=[{"name": "user", "type": "id", "num_buckets": 20, "embedding_dim": 4}])
    jobs = {}
    for count in (10_000, 80_000):  # MovieLens 100K's rows to evaluate on, and to train on.
        numbers = np.arange(count)
        table = pa.table({"user": numbers % 20, "label": numbers % 2, "text": ["x" * 140] * count})
        for suffix, write in {"csv": pyarrow.csv.write_csv, "parquet": pq.write_table}.items():
            write(table, path := project.folder / f"{count}.{suffix}")
            for shuffle in (False, True):
                overrides = [f"data.train={path}", f"data.shuffle={shuffle}", "data.batch_size=4096"]
                jobs[count, suffix, shuffle] = project.job(*overrides)
    by_rank = run_on_ranks(ranks, count_rows, list(jobs.values()))
    for (count, *case), *shares in zip(jobs, *by_rank, strict=True):
        assert sum(shares) == count
        assert max(shares) <= 1.15 * count / ranks, (case, shares)
