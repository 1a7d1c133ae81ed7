"""`rec serve` on MovieLens: the latency of one user and 200 items, and a load test with a swap midway."""

import argparse
import csv
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPException
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import rec

SHARED = Path(__file__).resolve().parents[2] / "shared"
USER = {"user_id": 374, "age": 36, "gender": "M", "occupation": "executive", "zip_code": "78746"}
ROUNDS, WARM_UP = 10, 10


def train(job: Path, folder: Path, steps: int) -> Path:
    options = [
        f"model_dir={folder}",
        f"train.num_steps={steps}",
        "train.num_epochs=null",
        "train.report=false",
    ]
    return Path(rec.run(rec.load_job(job, [*options, "train.tensorboard=false"])).export_dir)


@contextmanager
def server(export: Path, *options: str) -> Iterator[int]:
    """Gives its port."""
    command = [sys.executable, "-m", "rec", "serve", str(export), "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = (re.search(r"http://127.0.0.1:(\d+)", line) for line in process.stderr or ())
            yield int(next(filter(None, ports))[1])
        finally:
            process.terminate()


def post(connection: HTTPConnection, body: bytes) -> tuple[int, str | None]:
    """The status, and the step of the model that answered."""
    connection.request("POST", "/v1/predict", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    response.read()
    return response.status, response.getheader("Rec-Step")


def milliseconds(work: Callable[[], object], times: int) -> list[float]:
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        taken.append(1000 * (time.perf_counter() - start))
    return taken


def report_latency(
    forward: Callable[[], object], requests: dict[str, Callable[[], object]], times: int
) -> None:
    """They take turns, so that a change in the machine's speed touches them all."""
    works = {"the bare forward pass": forward} | requests
    taken: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(ROUNDS):
        for name, work in works.items():
            taken[name] += milliseconds(work, WARM_UP + times // ROUNDS)[WARM_UP:]
    print("| One user, 200 items | p50, ms | p99, ms |\n|---|---|---|")
    for name, each in taken.items():
        print(f"| {name} | {np.median(each):.2f} | {np.percentile(each, 99):.2f} |")
    target = 2 * np.median(taken["the bare forward pass"]) + 2
    verdict = "met" if all(np.median(taken[name]) <= target for name in requests) else "missed"
    print(f"\nThe target for p50, twice the forward pass plus 2 ms, is {target:.2f} ms: {verdict}.")


def load_test(port: int, body: bytes, export: Path, newer: Path, clients: int, seconds: float) -> bool:
    end = time.monotonic() + seconds

    def client(_: int) -> Counter[tuple[int, str | None]]:
        connection, answers = HTTPConnection("127.0.0.1", port, timeout=10), Counter[tuple[int, str | None]]()
        while time.monotonic() < end:
            try:
                answers[post(connection, body)] += 1
            except (OSError, HTTPException):
                answers[0, None] += 1
                connection.close()
        return answers

    with ThreadPoolExecutor(clients) as pool:
        results = pool.map(client, range(clients))
        time.sleep(seconds / 4)
        previous = export.rename(export.with_name("previous"))
        newer.rename(export)
        shutil.rmtree(previous)
        answers = sum(results, Counter[tuple[int, str | None]]())
    by_step = {step: count for (status, step), count in answers.items() if status == 200}
    lost = answers.total() - sum(by_step.values())
    rate = answers.total() / seconds
    print(f"\n{clients} clients for {seconds:g} s: {rate:,.0f} requests a second, {lost} lost.")
    print(", ".join(f"Step {step} answered {count:,}" for step, count in by_step.items()))
    return not lost and len(by_step) == 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", type=Path, default=SHARED / "jobs/movielens.yaml")
    parser.add_argument("--items", type=Path, default=SHARED / "data/movielens-100k/items.csv")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=8)
    options = parser.parse_args()
    torch.set_num_threads(1)

    with options.items.open(encoding="utf-8") as file:
        items = [
            {"item_id": int(row["item_id"]), "release_year": row["release_year"], "genres": row["genres"]}
            for row in islice(csv.DictReader(file), 200)
        ]
    in_full = json.dumps({"user": USER, "items": items}).encode()
    by_id = json.dumps({"user": USER, "items": [item["item_id"] for item in items]}).encode()

    with tempfile.TemporaryDirectory() as folder:
        export, newer = (train(options.job, Path(folder, str(steps)), steps) for steps in (20, 40))
        model, table = rec.load_model(export), pa.Table.from_pylist(items)
        columns = {name: pa.array([value]) for name, value in USER.items()}
        tensors = model.parser.parse(columns | {name: table[name] for name in items[0]})
        # TorchRec keeps a part of a pass's work on the batch, so each pass gets a new one, made beforehand.
        batches = [model.parser.to_batch(tensors) for _ in range(options.requests + ROUNDS * WARM_UP)]
        with server(export, "--poll", "0") as plain, server(export, "--items", str(options.items)) as holding:
            requests: dict[str, Callable[[], object]] = {
                "a request with full item rows": partial(post, HTTPConnection("127.0.0.1", plain), in_full),
                "a request with ids, `--items`": partial(post, HTTPConnection("127.0.0.1", holding), by_id),
            }
            assert all(request() == (200, "20") for request in requests.values())
            report_latency(lambda: model.score(batches.pop()), requests, options.requests)
            if not load_test(holding, by_id, export, newer, options.clients, options.seconds):
                sys.exit("The load test failed.")


if __name__ == "__main__":
    main()
