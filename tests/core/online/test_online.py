"""Training on a source that never ends."""

import json
import os
import signal
import threading
import time
from contextlib import closing
from itertools import islice

import counting
import pyarrow.parquet as pq
import pytest
from cluster import run_on_ranks
from core.online import topic
from core.online.topic import committed, send
from counting import numbered_rows, times_seen, write_job

import rec

SOURCE = {"uri": "topic", "type": "topic"}
AT_ONCE = 1e-4
"""Minutes."""


def load(folder, rows, *overrides, **options):
    return load_written(write_job(folder, SOURCE | options, rows), *overrides)


def load_written(path, *overrides):
    plugins = f"plugins=[{counting.__file__}, {topic.__file__}]"
    return rec.load_job(path, [plugins, "data.batch_wait_seconds=0.05", *overrides])


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_while(job, script):
    """Run `job` here and `script` beside it. When the script ends, this process gets SIGTERM."""
    failures = []

    def direct():
        try:
            script()
        except BaseException as error:
            failures.append(error)
        os.kill(os.getpid(), signal.SIGTERM)

    thread = threading.Thread(target=direct, daemon=True)
    if script:
        thread.start()
    with pytest.raises(rec.Stopped):
        rec.run(job)
    assert not failures


def has_saved(folder, rows):
    return lambda: sum(times_seen(folder)) >= rows


def follow(folder, overrides):
    """Partition 1 is idle throughout, and partition 2 appears late."""

    def script():
        wait_until(has_saved(folder, 40))
        send(folder / "topic", 0, 41, 43)
        wait_until(has_saved(folder, 43))
        send(folder / "topic", 2, 44, 100)
        wait_until(has_saved(folder, 100))

    job = load_written(folder / "job.yaml", f"train.checkpoint.every_minutes={AT_ONCE}", *overrides)
    run_while(job, script if os.environ.get("RANK", "0") == "0" else None)


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, []),
        (1, ["data.num_workers=2", "train.gradient_accumulation_steps=2"]),
        (1, ["train.pipeline=true"]),
        (2, []),
        (3, []),
    ],
)
def test_every_row_is_learned_once_as_it_comes(tmp_path, ranks, overrides):
    send(tmp_path / "topic", 0, 1, 40)
    (tmp_path / "topic/p1").mkdir()
    write_job(tmp_path, SOURCE, 100)
    run_on_ranks(ranks, follow, tmp_path, overrides)
    assert times_seen(tmp_path) == [1] * 100
    assert committed(tmp_path / "topic") == {"p0": 2, "p1": 0, "p2": 1}


def test_a_run_goes_on_from_the_middle_of_a_message_which_is_not_yet_committed(tmp_path):
    send(tmp_path / "topic", 0, 1, 10)
    send(tmp_path / "topic", 0, 11, 64)
    rec.run(load(tmp_path, 64, "train.num_steps=2", "data.drop_remainder=true"))
    assert times_seen(tmp_path) == [1] * 32 + [0] * 32
    assert committed(tmp_path / "topic") == {"p0": 1}
    rec.run(load(tmp_path, 64, "train.num_steps=4", "data.drop_remainder=true"))
    assert times_seen(tmp_path) == [1] * 64


def test_rows_that_come_before_the_first_checkpoint_survive_a_restart(tmp_path):
    send(tmp_path / "topic", 0, 1, 16)
    job = load(tmp_path, 32, "train.num_steps=1", from_end=True)

    def script():
        wait_until(lambda: signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)

    run_while(job, script)
    assert times_seen(tmp_path) == []
    send(tmp_path / "topic", 0, 17, 32)
    rec.run(load(tmp_path, 32, "train.num_steps=1", from_end=True, input_fields=["number", "item", "label"]))
    assert times_seen(tmp_path) == [0] * 16 + [1] * 16


def test_an_evaluation_that_fails_costs_no_training(tmp_path):
    send(tmp_path / "topic", 0, 1, 16)
    pq.write_table(numbered_rows(1, 1).slice(1), tmp_path / "eval.parquet")
    overrides = [f"data.eval={tmp_path / 'eval.parquet'}", f"train.export_every_minutes={AT_ONCE}"]
    with pytest.raises(rec.RecError, match="no rows"):
        rec.run(load(tmp_path, 16, *overrides))
    assert times_seen(tmp_path) == [1] * 16


def test_exports_follow_the_rows_and_are_measured_on_the_newest_evaluation_data(tmp_path):
    send(tmp_path / "topic", 0, 1, 16)
    (tmp_path / "eval").mkdir()
    pq.write_table(numbered_rows(1, 20), tmp_path / "eval/a.parquet")
    metrics, measured = tmp_path / "run/metrics.json", []

    def script():
        for step in (1, 2):
            wait_until(lambda: metrics.exists() and json.loads(metrics.read_text())["step"] == step)  # noqa: B023
            exported = json.loads((tmp_path / "run/export/export.json").read_text())["step"]
            measured.append((exported, json.loads(metrics.read_text())["rows"]))
            if step == 1:
                pq.write_table(numbered_rows(21, 30), tmp_path / "eval/b.parquet")
                send(tmp_path / "topic", 0, 17, 32)

    overrides = [f"data.eval={tmp_path / 'eval'}", f"train.export_every_minutes={AT_ONCE}"]
    run_while(load(tmp_path, 32, *overrides), script)
    assert measured == [(1, 20), (2, 30)]


def publish_each_step(folder):
    overrides = ["train.num_steps=2", "train.export_every_steps=1", f"export.uri={folder / 'published'}"]
    rec.run(load_written(folder / "job.yaml", *overrides))


def test_ranks_on_an_endless_source_publish_increments_by_default(tmp_path):
    send(tmp_path / "topic", 0, 1, 50)
    send(tmp_path / "topic", 1, 51, 100)
    write_job(tmp_path, SOURCE, 100)
    run_on_ranks(2, publish_each_step, tmp_path)
    assert len(json.loads((tmp_path / "published/export.json").read_text())["chain"]) == 1
    published, whole = (
        rec.load_model(tmp_path / name, trust_plugins=True).predict(numbered_rows(1, 100))
        for name in ("published", "run/export")
    )
    assert published.equals(whole)


@pytest.mark.parametrize(("minutes", "steps"), [(1e-9, list(range(1, 11))), (60, [10])])
def test_evaluation_on_a_timer(project, capsys, minutes, steps):
    project.run(f"train.eval_every_minutes={minutes}")
    lines = capsys.readouterr().err.splitlines()
    assert [int(line.split()[1]) for line in lines if "evaluated" in line] == steps


def test_a_bounded_run_reads_the_same_rows_in_each_epoch_though_it_has_committed_them(tmp_path):
    send(tmp_path / "topic", 0, 1, 20)
    send(tmp_path / "topic", 0, 21, 40)
    rec.run(load(tmp_path, 50, "data.shuffle=false", bounded=True))
    assert committed(tmp_path / "topic") == {"p0": 2}
    send(tmp_path / "topic", 0, 41, 50)
    rec.run(load(tmp_path, 50, "train.num_steps=7", "data.shuffle=false", bounded=True))
    assert times_seen(tmp_path) == [3] * 16 + [2] * 24 + [0] * 10
    assert committed(tmp_path / "topic") == {"p0": 2}


def test_fitting_checking_and_evaluating_read_up_to_now(tmp_path, cli):
    send(tmp_path / "topic", 0, 1, 20)
    vocab = ["features.item.hash_bucket_size=null", "features.item.vocab={min_count: 1}"]
    job = load(tmp_path, 20, *vocab, f"data.eval={{uri: {tmp_path / 'topic'}, type: topic}}")
    assert sum(batch.size for batch in rec.create_dataloader(job, "eval")) == 20
    with closing(iter(rec.create_dataloader(job, "train"))) as batches:
        first, second = islice(batches, 2)
    assert (first.size, second.size) == (16, 4)
    assert len(first.sparse_features[rec.BASE_DATA_GROUP].values().unique()) == 7
    status, printed = cli("check", tmp_path / "job.yaml", f"plugins=[{counting.__file__}, {topic.__file__}]")
    assert (status, "20" in printed) == (0, True)


def test_a_reader_alone_takes_partitions_in_turn(tmp_path):
    for partition, first in enumerate((1, 11)):
        send(tmp_path, partition, first, first + 9)
    reader = topic.TopicReader(topic.TopicReader.Config(uri=[str(tmp_path)]))
    with closing(reader.to_batches(5)) as batches:
        numbers = [number for rows in islice(batches, 4) for number in rows["number"].to_pylist()]
    assert sorted(numbers) == list(range(1, 21))


@pytest.mark.parametrize(
    "override",
    [
        "data.shuffle=true",
        "train.num_epochs=2",
        "train.dense_optimizer.schedule={type: cosine, period: 3, by_epoch: true}",
    ],
)
def test_what_needs_an_end_is_refused(tmp_path, override):
    with pytest.raises(rec.RecError, match=rf"{override.partition('=')[0]}.*endless source"):
        load(tmp_path, 1, override)
