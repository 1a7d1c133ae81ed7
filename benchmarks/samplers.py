"""What a batch's negatives cost as the catalogue grows, and the memory of the workers that draw them.

Linux only: memory is read from /proc.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rec.config.base import validate
from rec.plugins.registry import Plugins
from rec_models.retrieval.catalogue import load_catalogue
from rec_models.retrieval.config import RetrievalConfig

BATCH = 1024
BATCHES = 500
USERS, EDGES_PER_USER = 20_000, 50
SMALL = 100_000


def named(prefix, numbers):
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def write_tables(folder, size):
    rng = np.random.default_rng(0)
    items = {
        "item": named("item-", np.arange(size)),
        "category": rng.integers(1000, size=size),
        "weight": rng.lognormal(size=size),
    }
    pq.write_table(pa.table(items), folder / "items.parquet")
    users = named("user-", np.repeat(np.arange(USERS), EDGES_PER_USER))
    for name in ("positive", "hard"):
        edges = {"user": users, "item": named("item-", rng.integers(size, size=len(users)))}
        pq.write_table(pa.table(edges), folder / f"{name}.parquet")


def samplers(folder):
    """Each case's name, its sampler, and the seconds that reading and building took."""
    edges = {f"{name}_edges": folder / f"{name}.parquet" for name in ("positive", "hard")}
    block = {"item_id_field": "item", "user_id_field": "user", "weight_field": "weight"}
    for options in ({"type": "negative"}, {"type": "hard_unseen_negative", "num_hard_sample": 4, **edges}):
        block |= {"items": folder / "items.parquet", "sampler": {**options, "num_sample": BATCH}}
        config, start = validate(RetrievalConfig, block, Plugins()), time.perf_counter()
        sampler = config.sampler.component(config.sampler, load_catalogue(config, ["category"], config.items))
        yield options["type"], sampler, time.perf_counter() - start
        del sampler


def median_milliseconds(sampler, seed=0):
    """To draw a batch's negatives, and take their rows and expected counts."""
    rng, catalogue, seconds = np.random.default_rng(seed), sampler.catalogue, []
    for _ in range(BATCHES):
        items = catalogue.index.find(named("item-", rng.integers(len(catalogue), size=BATCH)))
        users = named("user-", rng.integers(USERS, size=BATCH))
        start = time.perf_counter()
        drawn = sampler.sample(items, users, rng)
        catalogue.take(drawn.shared if drawn.hard is None else np.append(drawn.shared, drawn.hard))
        sampler.expected_counts(drawn.shared)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


def mebibytes(pid, *kinds):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(kinds)) / 1024


def memory_with(workers, sampler):
    """The proportional set size of all processes, and the most that is a worker's alone, after drawing."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(workers + 1, timeout=300)

    def work(seed):
        median_milliseconds(sampler, seed)
        barrier.wait()
        barrier.wait()

    processes = [context.Process(target=work, args=(seed,)) for seed in range(workers)]
    for process in processes:
        process.start()
    barrier.wait()
    total = sum(mebibytes(pid, "Pss:") for pid in ["self", *(process.pid for process in processes)])
    own = max(
        (mebibytes(process.pid, "Private_Clean:", "Private_Dirty:") for process in processes), default=0
    )
    barrier.wait()
    for process in processes:
        process.join()
    return total, own


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=10_000_000, help="the size of the large catalogue")
    large = parser.parse_args().items
    memory = {}
    print("| Sampler | Items | Reading and building, s | A batch, ms |\n|---|--:|--:|--:|")
    for size in (SMALL, large):
        with tempfile.TemporaryDirectory() as folder:
            write_tables(Path(folder), size)
            for name, sampler, seconds in samplers(Path(folder)):
                print(
                    f"| {name} | {size:,} | {seconds:.1f} | {median_milliseconds(sampler):.2f} |", flush=True
                )
                if size == large and name != "negative":
                    pa.default_memory_pool().release_unused()
                    memory = {workers: memory_with(workers, sampler) for workers in (0, 1, 4)}
                del sampler
    print("\n| Workers | All processes (PSS), MiB | A worker's own (USS), MiB |\n|--:|--:|--:|")
    for workers, (total, own) in memory.items():
        print(f"| {workers} | {total:,.0f} | {own:,.0f} |")


if __name__ == "__main__":
    main()
