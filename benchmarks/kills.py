"""Kill a run at random moments, restart it each time, and compare its weights with an unbroken run's.

The moments are drawn from the unbroken run's own timeline: a step, an evaluation, a save, the export or a
start, and a delay within it. The report says where each kill did land. It runs on the CPU.
"""

import argparse
import functools
import io
import json
import math
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist

import rec
from rec.checkpoint.store import CheckpointStore
from rec.runtime.world import World
from rec.task import commands
from rec.train.evaluator import Evaluator
from rec.train.trainer import Trainer

JOB = {
    "model_dir": "run",
    "data": {
        "train": "train-*.parquet",
        "eval": "eval-*.parquet",
        "label_fields": ["label"],
        "batch_size": 32,
        "eval_batch_size": 256,
        "shuffle": True,
        "shuffle_buffer_size": 4,
        "num_workers": 2,
    },
    "features": [
        {"name": "user", "type": "id", "num_buckets": 100, "embedding_dim": 8},
        {"name": "item", "type": "id", "hash_bucket_size": 1000, "embedding_dim": 8},
        {"name": "price", "type": "raw"},
    ],
    "model": {"type": "deepfm", "hidden_units": [16], "dropout": 0.2},
    "train": {
        "num_epochs": 4,
        "eval_every_steps": 12,
        "early_stopping": {"metric": "log_loss", "patience": 4},
        "checkpoint": {"every_steps": 5},
        "sparse_optimizer": {"type": "adagrad", "lr": 0.05},
        "dense_optimizer": {"type": "adam", "lr": 0.01},
        "tensorboard": False,
        "report": False,
    },
}
AIMS = ("training", "saving", "exporting", "training", "saving", "evaluating", "training", "starting")
SAVE_PHASES = ("saving", "saved")
SILENCE_SECONDS = 120
FORK = multiprocessing.get_context("fork")


class Event(NamedTuple):
    """Rank 0 has entered a phase."""

    phase: str
    step: int
    time: float


class Moment(NamedTuple):
    step: int
    phase: str
    delay: float


def write_job(folder: Path, nproc: int) -> None:
    draws = np.random.default_rng(0)
    for source, count in (("train", 250), ("eval", 100)):
        for part in range(3 * nproc):
            user, item, price = (
                draws.integers(0, 100, count),
                draws.integers(0, 99, count),
                draws.random(count),
            )
            logit = 2.0 * (user % 2) + 2.0 * (item % 3 == 0) - 2.0 * price - 0.7
            label = (draws.random(count) < 1 / (1 + np.exp(-logit))).astype(np.int64)
            rows = pa.table({"user": user, "item": item, "price": price, "label": label})
            pq.write_table(rows, folder / f"{source}-{part}.parquet", row_group_size=100)
    (folder / "job.yaml").write_text(json.dumps(JOB))


def report_phases(events: Connection) -> None:
    step = 0

    def tell(phase: str) -> None:
        events.send(Event(phase, step, time.monotonic()))

    def watch(owner: Any, name: str, during: str, after: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def watched(first: Any, *arguments: Any, **options: Any) -> Any:
            nonlocal step
            step = first._state.step if isinstance(first, Trainer) else step
            tell(during)
            result = original(first, *arguments, **options)
            tell(after)
            return result

        setattr(owner, name, watched)

    watch(Trainer, "_pause", "between phases", "training")
    watch(Evaluator, "evaluate", "evaluating", "between phases")
    watch(CheckpointStore, "save", "saving", "saved")
    watch(commands, "_conclude", "between phases", "finished")
    watch(commands, "export_checkpoint", "exporting", "between phases")
    tell("starting")


def run_quietly(job: Any) -> None:
    with redirect_stderr(io.StringIO()):
        rec.run(job)


def be_rank(job: Any, rank: int, nproc: int, meeting: Path, events: Connection) -> None:
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=nproc)
    if rank == 0:
        report_phases(events)
    run_quietly(job)
    signal.pause()  # A kill that comes late must still find a process.


@contextmanager
def attempt(job: Any, nproc: int, timeline: list[Event]) -> Iterator[Iterator[Event]]:
    """Start the ranks and give their events. Leaving kills them all, and completes `timeline`."""
    ours, theirs = FORK.Pipe(duplex=False)

    def follow() -> Iterator[Event]:
        while not timeline or timeline[-1].phase != "finished":
            if ours not in multiprocessing.connection.wait([ours, *ends], SILENCE_SECONDS):
                raise SystemExit("The run failed or hung by itself.")
            timeline.append(ours.recv())
            yield timeline[-1]

    with ours, theirs, tempfile.TemporaryDirectory() as scratch:
        meeting = Path(scratch, "ranks")
        ranks = [FORK.Process(target=be_rank, args=(job, n, nproc, meeting, theirs)) for n in range(nproc)]
        for process in ranks:
            process.start()
        ends = [process.sentinel for process in ranks]
        try:
            yield follow()
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.join()
        while ours.poll():
            timeline.append(ours.recv())


def run_to_end(job: Any, nproc: int) -> list[Event]:
    with attempt(job, nproc, []) as events:
        return list(events)


def draw_moments(timeline: list[Event], count: int, seed: int) -> list[Moment]:
    draws, moments = random.Random(seed), []
    # A checkpoint is written while other phases go on, so each has a timeline of its own.
    saves = [event for event in timeline if event.phase in SAVE_PHASES]
    others = [event for event in timeline if event.phase not in SAVE_PHASES]
    spans = [(event, after.time - event.time) for each in (saves, others) for event, after in pairwise(each)]
    for index in range(count):
        phase = AIMS[index % len(AIMS)]
        event, seconds = draws.choice([span for span in spans if span[0].phase == phase])
        if phase == "exporting":
            seconds /= 2  # One kill that comes late leaves no export for the others to hit.
        # Every restart is a start, so that kill may come anywhere in the sequence.
        step = draws.randrange(timeline[-1].step) if phase == "starting" else event.step
        moments.append(Moment(step, phase, draws.random() * seconds))
    return sorted(moments, key=lambda moment: math.inf if moment.phase == "exporting" else moment.step)


def run_until(job: Any, nproc: int, moment: Moment) -> Event:
    """The phase in which the kill landed."""
    timeline: list[Event] = []
    with attempt(job, nproc, timeline) as events:
        for event in events:
            is_due = event.step >= moment.step or event.phase in ("starting", "exporting")
            if event.phase == moment.phase and is_due:
                time.sleep(max(0, event.time + moment.delay - time.monotonic()))
                break
    saves = [event for event in timeline if event.phase in SAVE_PHASES]
    if saves and saves[-1].phase == "saving":
        return saves[-1]
    return next(event for event in reversed(timeline) if event.phase not in SAVE_PHASES)


def outcome(model_dir: Path) -> dict[str, Any]:
    """The exported weights and metrics, and the last step's weights and optimizer state, as bytes."""
    files = [*model_dir.glob("export/**/*.safetensors"), model_dir / "metrics.json"]
    job = rec.load_job(model_dir.parent / "job.yaml", [f"model_dir={model_dir}"])
    last = CheckpointStore(job, World()).newest()
    assert last is not None
    tensors = last.read(lambda name: hasattr(last.entries[name], "size"))
    return (
        {str(file.relative_to(model_dir)): file.read_bytes() for file in files}
        | {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
        | {"state": last.state}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--nproc", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_job(folder, options.nproc)

        def job(name: str, *overrides: str) -> Any:
            return rec.load_job(folder / "job.yaml", [f"model_dir={folder / name}", *overrides])

        run_quietly(job("warm-up", "train.num_steps=1"))  # So that no attempt has anything left to import.
        timeline = run_to_end(job("unbroken"), options.nproc)
        landed = Counter[str]()
        for moment in draw_moments(timeline, options.kills, options.seed):
            event = run_until(job("killed"), options.nproc, moment)
            landed[event.phase] += 1
            print(f"killed at step {event.step:3}: {event.phase}", flush=True)
        run_to_end(job("killed"), options.nproc)
        expected, found = outcome(folder / "unbroken"), outcome(folder / "killed")

    where = ", ".join(f"{count} {phase}" for phase, count in landed.most_common())
    print(f"{options.kills} kills in {timeline[-1].step} steps on {options.nproc} rank(s): {where}")
    if differing := [name for name in expected | found if expected.get(name) != found.get(name)]:
        print(f"These differ from the unbroken run: {', '.join(differing)}")
        return 1
    print(f"Bit-identical to the unbroken run: all {len(expected)} files, tensors and records.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
