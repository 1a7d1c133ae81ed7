"""The time of `rec compare` on two exports of the demo's job and a million rows."""

import argparse
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rec

DEMO = Path(__file__).parents[1] / "examples" / "demo"
TRAIN_ROWS, ROWS_PER_USER = 10_000, 10


def prepare(folder: Path, rows: int) -> None:
    log = runpy.run_path(str(DEMO / "generate.py"))["click_log"](TRAIN_ROWS + rows)
    pq.write_table(log[:TRAIN_ROWS], train := folder / "train.parquet")
    # The demo has few users, which would spare the grouped metric and the bootstrap most of their work.
    users = np.random.default_rng(0).integers(max(rows // ROWS_PER_USER, 1), size=rows)
    users = pa.array(np.char.add("u", users.astype(str)))
    pq.write_table(log[TRAIN_ROWS:].set_column(0, "user_id", users), folder / "rows.parquet")
    common = [f"data.train={train}", "data.eval=null", "train.early_stopping=null", "train.num_epochs=1"]
    common += ["train.report=false", "train.tensorboard=false"]
    for seed, name in enumerate(["old", "new"]):
        rec.run(rec.load_job(DEMO / "job.yaml", [*common, f"model_dir={folder / name}", f"seed={seed}"]))


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), rows)
        print(f"| {rows:,} rows | Seconds | CPU seconds |\n|---|---|---|")
        for case, flags in {"overall": [], "and six slices": ["--slice-by", "genre"]}.items():
            command = [
                sys.executable,
                "-m",
                "rec",
                "compare",
                "old",
                "new",
                "--input",
                "rows.parquet",
                *flags,
            ]
            started, used = time.perf_counter(), cpu_seconds_of_children()
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            seconds, cpu_seconds = time.perf_counter() - started, cpu_seconds_of_children() - used
            print(f"| {case} | {seconds:.0f} | {cpu_seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
