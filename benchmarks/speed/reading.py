"""Files to batches on one core, against pyarrow's decoding alone: WORKLOADS=DIR reading.py SCRATCH."""

import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from bench import HERE, listed

import rec

FILES, PASSES = 3, 3


def decoded(files: list[Path]) -> Iterator[pa.RecordBatch]:
    for file in files:
        if file.suffix == ".csv":
            yield from pyarrow.csv.open_csv(file, pyarrow.csv.ReadOptions(use_threads=False))
        else:
            yield from pq.ParquetFile(file).iter_batches(use_threads=False)


def timed(sizes: Iterable[int]) -> tuple[int, float]:
    start = time.perf_counter()
    return sum(sizes), time.perf_counter() - start


def compare(case: str, workload: str, form: str, files: list[Path], *, shuffle: bool = False) -> None:
    mode = "dag" if form == "raw" else "none"
    overrides = [f"data.train={listed(files)}", f"data.fg_mode={mode}", f"data.shuffle={shuffle}".lower()]
    loader = rec.create_dataloader(rec.load_job(HERE / "jobs" / f"{workload}.yaml", overrides))
    # Each side counts with its quickest pass, since the first loads kernels and touches fresh memory.
    floor = ours = math.inf
    for _ in range(PASSES):
        rows, decoding = timed(len(batch) for batch in decoded(files))
        batched, batching = timed(batch.size for batch in loader)
        assert batched == rows, f"{case}: {batched} of {rows} rows came out"
        floor, ours = min(floor, decoding), min(ours, batching)
    print(f"{case}: {rows / ours:.0f} against {rows / floor:.0f} rows/s")


def as_csv(file: Path, folder: Path) -> Path:
    if not (copy := folder / f"{file.stem}.csv").exists():
        pyarrow.csv.write_csv(pq.read_table(file), copy)
    return copy


def main(scratch: Path) -> None:
    pa.set_cpu_count(1)
    for workload in ("clicks", "histories"):
        for form in ("raw", "encoded"):
            files = sorted(Path(os.environ["WORKLOADS"], workload, form, "train").iterdir())[:FILES]
            compare(f"`{workload}`, {form}", workload, form, files)
            if (workload, form) == ("clicks", "raw"):
                compare("`clicks`, raw, shuffled", workload, form, files, shuffle=True)
            if (workload, form) == ("clicks", "encoded"):
                compare("`clicks`, encoded, as CSV", workload, form, [as_csv(files[0], scratch)])


if __name__ == "__main__":
    # Before torch loads and any working thread starts, so that they inherit it.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    main(Path(sys.argv[1]))
