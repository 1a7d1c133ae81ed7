"""SIGTERM while a source does not answer: the run saves at once, and resumes as if it had never stopped."""

import os
import signal
import threading
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest
from cluster import run_on_ranks
from counting import numbered_rows, times_seen, write_job
from interruptions import on_call

import rec
from rec.checkpoint import staging
from rec.cli.main import main
from rec.runtime import stopping
from rec.train.stepper import Stepper
from rec_parquet import ParquetReader


@contextmanager
def outage(method, after_steps, file=""):
    """From a step on, the reader's method hangs. SIGTERM comes while it does."""
    original, has_begun, has_ended = getattr(ParquetReader, method), threading.Event(), threading.Event()
    terminate = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM))
    first = threading.Lock()

    def hanging(reader, *arguments):
        if has_begun.is_set() and file in reader.config.uri[0]:
            if first.acquire(blocking=False):
                terminate.start()
            assert has_ended.wait(60), "the run waited for the outage to end"
        return original(reader, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ParquetReader, method, hanging)
        patch.setattr(stopping, "GRACE_SECONDS", 0.1)
        on_call(patch, Stepper, "step", after_steps, has_begun.set)
        try:
            yield
        finally:
            has_ended.set()


def two_epochs(folder, **train):
    for name, first in {"1.train": 1, "2.train": 33, "eval": 10}.items():
        pq.write_table(numbered_rows(first, first + 31), folder / f"{name}.parquet")
    job = write_job(folder, ["1.train.parquet", "2.train.parquet"], 64, num_epochs=2, **train)
    return ["run", str(job), f"data.eval={folder}/eval.parquet", "data.shuffle=false"]


@pytest.mark.parametrize(
    ("method", "file"),
    [
        ("read_split", "train.parquet"),
        ("read_split", "eval.parquet"),
        ("is_outdated", "train.parquet"),
        ("is_outdated", "eval.parquet"),
        ("contents", "train.parquet"),
        ("on_checkpoint", "train.parquet"),
    ],
)
def test_sigterm_saves_while_a_reader_hangs(tmp_path, cli, monkeypatch, method, file):
    monkeypatch.setattr(staging, "free_memory", lambda: 0)  # So the reader is told before the next step.
    arguments = two_epochs(tmp_path, checkpoint={"every_epochs": 1 if method == "on_checkpoint" else None})
    with outage(method, 4, file):
        status, printed = cli(*arguments)
    assert status == 143, printed
    assert times_seen(tmp_path) == [1] * 64
    assert cli(*arguments)[0] == 0
    assert times_seen(tmp_path) == [2] * 64


def stop_in_an_outage(arguments, method, rank):
    job = rec.load_job(arguments[1], arguments[2:])
    steps = 2 if int(os.environ["RANK"]) == rank else 99
    with outage(method, steps, "train.parquet"), pytest.raises(rec.Stopped):
        rec.run(job)


@pytest.mark.parametrize(("method", "rank"), [("read_split", 1), ("is_outdated", 0)])
def test_all_ranks_save_when_one_of_them_hangs(tmp_path, method, rank):
    arguments = two_epochs(tmp_path, checkpoint={"every_epochs": None})
    run_on_ranks(2, stop_in_an_outage, arguments, method, rank)
    assert times_seen(tmp_path) == [1] * 64  # The other rank had a batch, and made no step with it alone.
    assert main(arguments) == 0
    assert times_seen(tmp_path) == [2] * 64
