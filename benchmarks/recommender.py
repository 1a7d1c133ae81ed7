"""The recommender on generated logs: from a file to an export, and then requests by user id."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pyarrow.csv

GENERATOR = Path(__file__).resolve().parents[1] / "examples/shop/generate.py"
REC = [sys.executable, "-m", "rec"]
INIT = "init events.csv --user user_id --item item_id --time time --items items.csv --users users.csv"
EXPORT = "runs/events/export"
K, WARM_UP = 10, 20


def measured(command: list[str], folder: Path) -> tuple[float, float]:
    """Run a command, and give its seconds and the peak memory of its largest process, in GB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@contextmanager
def server(export: Path) -> Iterator[HTTPConnection]:
    command = [*REC, "serve", str(export), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = (re.search(r"http://127.0.0.1:(\d+)", line) for line in process.stderr or ())
            with closing(HTTPConnection("127.0.0.1", int(next(filter(None, ports))[1]))) as connection:
                yield connection
        finally:
            process.terminate()


def batch_lists(folder: Path, count: int) -> dict[str, list[int]]:
    """The lists that `rec recommend` gives to some users of the shop, and to a stranger."""
    everyone = pyarrow.csv.read_csv(folder / "users.csv")["user_id"].to_pylist()
    users = [*np.random.default_rng(0).permutation(everyone)[: count - 1].tolist(), "stranger"]
    (folder / "asked.csv").write_text("\n".join(["user_id", *users]) + "\n")
    measured([*REC, "recommend", EXPORT, "--input", "asked.csv", "--output", "top.csv", "-k", str(K)], folder)
    lists: dict[str, list[int]] = {user: [] for user in users}
    for row in pyarrow.csv.read_csv(folder / "top.csv").sort_by("rank").to_pylist():
        lists[row["user_id"]].append(row["item_id"])
    return lists


def request(connection: HTTPConnection, user: str) -> tuple[list[int], float]:
    """A user's list, and the milliseconds that it took."""
    start = time.perf_counter()
    body = json.dumps({"user": {"user_id": user}, "k": K}).encode()
    connection.request("POST", "/v1/recommend", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    answer = json.load(response)
    if response.status != 200:
        sys.exit(f"The server answered {response.status}: {answer}")
    return [int(item) for item in answer["item_id"]], 1000 * (time.perf_counter() - start)


def benchmark(events: int, requests: int, folder: Path) -> bool:
    """Print one row of the table, and say whether batch and HTTP gave the same lists."""
    measured([sys.executable, str(GENERATOR), ".", str(events)], folder)
    init_seconds, init_memory = measured([*REC, *INIT.split()], folder)
    run_seconds, run_memory = measured([*REC, "run", "job.yaml"], folder)
    ndcg = json.loads((folder / EXPORT).with_name("metrics.json").read_text())["metrics"][f"ndcg@{K}"]
    lists = batch_lists(folder, requests)
    with server(folder / EXPORT) as connection:
        for user in list(lists)[:WARM_UP]:
            request(connection, user)
        answers = {user: request(connection, user) for user in lists}
    same = sum(items == lists[user] and len(items) == K for user, (items, _) in answers.items())
    p50, p99 = np.percentile([taken for _, taken in answers.values()], [50, 99])
    print(
        f"| {events:,} | {init_seconds:.0f} | {run_seconds:.0f} | {max(init_memory, run_memory):.2f} "
        f"| {ndcg:.3f} | {p50:.1f} | {p99:.1f} | {same:,} of {len(lists):,} |",
        flush=True,
    )
    return same == len(lists)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--requests", type=int, default=500)
    options = parser.parse_args()
    print(f"| Events | init, s | run, s | Peak memory, GB | NDCG@{K} | p50, ms | p99, ms | Same lists |")
    print("|---" * 8 + "|", flush=True)
    agreed = []
    for events in options.events:
        with tempfile.TemporaryDirectory() as folder:
            agreed.append(benchmark(events, options.requests, Path(folder)))
    print("\nThe targets on 2 cores are 900 s and 4 GB for 10,000,000 events, and a p50 of 15 ms.")
    if not all(agreed):
        sys.exit("Batch and HTTP gave different lists.")


if __name__ == "__main__":
    main()
