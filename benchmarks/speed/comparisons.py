"""What is measured against what, and the targets. The sides of a ratio run one right after the other."""

import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from bench import HERE, RATE, Bench, listed
from commands import run
from report import Results
from versions import CURRENT, RELEASE, Version

TIMED = "train.num_steps=128"
IN_ORDER = "data.shuffle=false"
EACH_STEP = "train.log_every_steps=1"
BF16 = "train.mixed_precision=bf16"
POOLED = ["model.sequences.0.encoder={type: pooling}", "model.sequences.0.query=[]"]


def clicks(bench: Bench, results: Results) -> None:
    """Each run is a whole epoch, since shuffling reads all its rows before the first step."""

    def train_and_score(version: Version) -> tuple[float, float, float]:
        training = bench.train("clicks", by=version)
        bench.predict(training.model_dir, [bench.few_clicks], by=version)  # This compiles its kernels.
        scoring = bench.predict(training.model_dir, bench.files("clicks")[:4], by=version)
        return training.rows_per_second, scoring.number(f"^Scored .*{RATE}"), training.extra_gigabytes

    released, released_scoring, _ = train_and_score(bench.release)
    ours, scoring, gigabytes = train_and_score(CURRENT)
    in_order = bench.train("clicks", IN_ORDER).rows_per_second
    floor = run(sys.executable, HERE / "bare_mlp.py", min(30, 1 + bench.rows // 8192)).number(r"(\d+) rows/s")
    bf16 = bench.train("clicks", BF16).rows_per_second

    results.rate("Training `clicks` from raw strings", ours, RELEASE, released, "≥ 1.25")
    results.rate("The same without shuffling", in_order, RELEASE, released, "≥ 1.25")
    results.rate("Training `clicks`", ours, "its MLP alone", floor)
    results.rate("Training `clicks` in bf16", bf16, "fp32", ours)
    results.rate("`rec predict` on `clicks`", scoring, RELEASE, released_scoring, "≥ 1.4")
    results.memory("`clicks`", gigabytes, "≤ 1")


def histories(bench: Bench, results: Results) -> None:
    released = bench.train("histories", TIMED, by=bench.release).rows_per_second
    ours = bench.train("histories", TIMED)
    results.rate("Training `histories` from raw strings", ours.rows_per_second, RELEASE, released, "≥ 1.4")
    results.memory("`histories`", ours.extra_gigabytes, "≤ 1")


def reading(bench: Bench, results: Results) -> None:
    done = run(sys.executable, HERE / "reading.py", bench.scratch, WORKLOADS=bench.workloads)
    for case, ours, floor in re.findall(r"^(.+): (\d+) against (\d+) rows/s$", done.output, re.MULTILINE):
        target = "" if case.endswith("shuffled") else "≥ 0.55"
        results.rate(f"Files to batches: {case}", float(ours), "pyarrow's decoding", float(floor), target)


def tables(bench: Bench, results: Results) -> None:
    def milliseconds(table_rows: int) -> float:
        ids = bench.random_ids(table_rows, rows=min(bench.rows, 300 * 1024))
        training = bench.run_job(HERE / "jobs/tables.yaml", EACH_STEP, IDS=ids, TABLE_ROWS=table_rows)
        return 1000 * median(training.step_seconds)

    small, large = milliseconds(100_000), milliseconds(3_000_000)
    results.time("A step of `lazy_adam` on tables of 3M rows", large, "100,000 rows", small, "≤ 1.3", "ms")


def checkpoint(bench: Bench, results: Results) -> None:
    """One periodic checkpoint is due half way. It is written when its last file is."""
    due = min(48, bench.rows // 8192 // 2)
    schedule = [f"train.checkpoint.every_steps={due}", f"train.num_steps={2 * due - 1}"]
    training = bench.train("clicks", *schedule, EACH_STEP, "data.eval=null")
    files = min(training.model_dir.glob("checkpoints/step-*")).rglob("*")
    written = max(file.stat().st_mtime for file in files) - training.command.started_at
    writing = written - training.step_ends[due - 1]
    usual, after = median(training.step_seconds[: due - 1]), training.step_seconds[due - 1 :]
    results.time("The wait for a checkpoint of `clicks`", after[0] - usual, "writing it", writing, "≤ 0.3")
    lost = sum(after) - usual * len(after)
    results.time("The same, plus what the steps beside it lose", lost, "writing it", writing)


def sharing(bench: Bench, results: Results) -> None:
    job = bench.demo

    def seconds(names: list[str]) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: bench.run_job(job, name=name), names))
        return time.perf_counter() - start

    alone, together = seconds(["alone"]), seconds(["first", "second"])
    results.time("Two runs of the demo at once", together, "one alone", alone, "≤ 2")


def startup(bench: Bench, results: Results) -> None:
    folder = bench.demo.parent
    header_and_rows = (folder / "data/clicks.csv").read_text().splitlines(keepends=True)[:1001]
    (rows := folder / "thousand.csv").write_text("".join(header_and_rows))
    bench.predict(folder / "runs/demo", [rows])  # This compiles its kernels.
    ours = bench.predict(folder / "runs/demo", [rows]).seconds
    floor = run(sys.executable, "-c", "import torch").seconds
    results.time("`rec predict` on 1,000 rows of the demo", ours, "`import torch`", floor, "≤ 1.6")


def quality(bench: Bench, results: Results) -> None:
    for name, precision in {"`clicks`, encoded": [], "The same in bf16": [BF16]}.items():
        auc = bench.train("clicks", *bench.encoded("clicks"), *precision).metric("auc")
        results.quality(name, "AUC", auc, "≥ 0.77")


def beauty(bench: Bench, results: Results) -> None:
    """Each version runs the example as it ships it, from start to end."""
    seconds = []
    for name, version in {RELEASE: bench.release, "rec": CURRENT}.items():
        training = bench.run_job(version.source / "examples/beauty/job.yaml", by=version, DATA=bench.beauty)
        results.quality(f"Beauty's `sasrec`, by {name}", "HR@10", training.metric("hit_rate@10"))
        seconds.append(training.command.seconds)
    results.time("`rec run` of Beauty's `sasrec`", seconds[1], RELEASE, seconds[0], f"≤ {1 / 1.4:.3f}")


def attention(bench: Bench, results: Results) -> None:
    results.quality("`histories`", "AUC", bench.train("histories").metric("auc"))
    results.quality("The same with pooled histories", "AUC", bench.train("histories", *POOLED).metric("auc"))


def streaming(bench: Bench, results: Results) -> None:
    """The long run reads ten copies of the files. Both have a thin MLP, whose memory no row count changes."""
    copies = bench.scratch / "copies"
    for copy in range(10):
        shutil.copytree(bench.files("clicks")[0].parent, copies / str(copy))
    thin = ["model.hidden_units=[8]", "train.sparse_optimizer.type=rowwise_adagrad"]
    short = bench.train("clicks", *thin)
    results.memory("`clicks` with a thin MLP and `rowwise_adagrad`", short.extra_gigabytes, "≤ 1")
    long = bench.train("clicks", *thin, f"data.train={listed(sorted(copies.rglob('*.parquet')))}")
    results.memory("The same on ten copies of the files", long.extra_gigabytes, "≤ 1")
    shutil.rmtree(copies)


def rechub(bench: Bench, results: Results) -> None:
    file = bench.files("histories", "encoded")[0]
    peer = run(bench.rechub_python, HERE / "rechub.py", file).number(r"(\d+) rows/s")
    ours = bench.train("histories", TIMED).rows_per_second
    results.rate("Training `histories`", ours, "torch-rechub 0.9.0", peer)


EACH_ROUND = (clicks, histories, rechub, reading, tables, checkpoint, sharing, startup)
ONCE = (quality, attention, streaming, beauty)
