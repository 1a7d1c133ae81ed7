"""An incremental export of a table of 10M rows of which 1% changed: its size, and a server that takes it."""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from serve import server

import rec
from rec.task import update_model

STEPS, CLIENTS, MOST_SHARE = 10, 4, 0.03
Answers = Counter[tuple[str | None, tuple[float, ...]]]
"""How often each step gave each list of scores. A lost request has no step."""


def write_job(folder: Path, table_rows: int) -> tuple[Path, list[int]]:
    """Each half of the training rows has another 1% of the ids, scattered over the table."""
    random, changed = np.random.default_rng(0), table_rows // 100
    users = random.choice(table_rows, 2 * changed, replace=False)
    rows = {"user": users, "hour": users % 24, "label": random.integers(0, 2, len(users))}
    pq.write_table(pa.table(rows), folder / "train.parquet")
    data = {"train": "train.parquet", "label_fields": ["label"], "shuffle": False}
    job = {
        "model_dir": "run",
        "data": data | {"batch_size": changed // STEPS},
        "features": [
            {"name": "user", "type": "id", "num_buckets": table_rows, "embedding_dim": 16},
            {"name": "hour", "type": "id", "num_buckets": 24, "embedding_dim": 16},
        ],
        "model": {"type": "deepfm", "hidden_units": [256, 128]},
        "train": {"sparse_optimizer": {"type": "sgd", "lr": 100}, "report": False, "tensorboard": False},
        "export": {"increments": 20},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml", users[:: len(users) // 100].tolist()


def ask_until(stop: Event, port: int, body: str, answers: Answers) -> None:
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    while not stop.is_set():
        try:
            connection.request("POST", "/v1/predict", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            scores = np.float32(json.loads(response.read())["score"]).tolist()
            answers[response.getheader("Rec-Step"), tuple(scores)] += 1
        except (OSError, HTTPException, KeyError, ValueError):
            answers[None, ()] += 1
            connection.close()


def under_load(port: int, rows: list[dict[str, int]], publish: Callable[[], object]) -> Answers:
    """Clients ask without a pause, from before the publication until after the new step has answered."""
    stop, each = Event(), [Answers() for _ in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        for answers in each:
            pool.submit(ask_until, stop, port, json.dumps({"rows": rows}), answers)
        try:
            time.sleep(1)
            publish()
            deadline = time.monotonic() + 60
            while len(each[0]) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
            time.sleep(1)
        finally:
            stop.set()
    return sum(each, Answers())


def increments_taken(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "/metrics")
    return b"rec_model_increments_total 1.0" in connection.getresponse().read()


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (job, users), published = write_job(folder, parser.parse_args().rows), folder / "published"
        rows = [{"user": user, "hour": user % 24} for user in users]

        def run(steps: int, *options: str) -> Any:
            return rec.run(rec.load_job(job, [f"train.num_steps={steps}", *options]))

        def answer_of(export: Path) -> tuple[str, tuple[float, ...]]:
            model = rec.load_model(export)
            return str(model.step), tuple(model.predict(pa.Table.from_pylist(rows))["score"].to_pylist())

        expected = {answer_of(run(STEPS, f"export.uri={published}").export_dir)}
        expected.add(answer_of(run(2 * STEPS).export_dir))
        first = rec.load_model(published)
        with server(published, "--poll", "0.2") as port:
            answers = under_load(port, rows, lambda: run(2 * STEPS, f"export.uri={published}"))
            was_applied = increments_taken(port)
        whole, increment = (
            sum(file.stat().st_size for file in version.rglob("*") if file.is_file())
            for version in sorted(published.glob("versions/*"))
        )
        applying = cpu_seconds(lambda: update_model(first, published))
        loading = cpu_seconds(lambda: rec.load_model(folder / "run/export", copy=True))
    lost, share = answers.pop((None, ()), 0), increment / whole
    wrong = sum(count for answer, count in answers.items() if answer not in expected)
    print(f"Whole export {whole / 1e6:,.1f} MB, increment {increment / 1e6:,.1f} MB: {share:.2%}.")
    print(f"CPU seconds to apply it {applying:.2f}, and to load the whole export {loading:.2f}.")
    print(f"{answers.total():,} requests answered, {lost} lost, {wrong} unlike the whole export's scores.")
    is_met = share <= MOST_SHARE and was_applied and not lost and answers.keys() == expected
    print(f"The target of {MOST_SHARE:.0%}, with no request lost, is {'met' if is_met else 'missed'}.")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
