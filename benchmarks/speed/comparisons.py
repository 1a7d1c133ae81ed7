"""What is measured against what, and the targets. Both sides of a ratio run one right after the other."""

import re
import shutil
import sys

from bench import HERE, RATE, REC, Bench, Training, listed
from commands import run
from report import Results

GB = 1e9
TIMED_CLICKS = "train.num_steps=128"  # 1M rows
TIMED_HISTORIES = "train.num_steps=128"  # 262k rows
BF16 = "train.mixed_precision=bf16"
ROWWISE = "train.sparse_optimizer.type=rowwise_adagrad"
POOLED = ["model.sequences.0.encoder={type: pooling}", "model.sequences.0.query=[]"]


def clicks(bench: Bench, results: Results) -> None:
    fp32 = bench.train("clicks", TIMED_CLICKS)
    floor = run(sys.executable, HERE / "bare_mlp.py", min(30, 1 + bench.rows // 8192)).number(r"(\d+) rows/s")
    scoring = bench.predict(bench.files("clicks")[:4])
    bf16 = bench.train("clicks", TIMED_CLICKS, BF16, ROWWISE)

    _rate(results, "`clicks` from raw, fp32, against the bare fp32 MLP", fp32, floor, "≥ 0.60")
    _rate(results, "the same with bf16 and `rowwise_adagrad`", bf16, floor, "≥ 1.25")
    name, scored = "`rec predict` on `clicks`, against training", scoring.number(f"^Scored .*{RATE}")
    results.ratio(name, scored, fp32.rows_per_second, "rows/s", "≥ 3", scoring.seconds)
    results.value(
        "`clicks`: peak memory above tables and optimizer state", fp32.extra_bytes / GB, "GB", "≤ 1"
    )


def histories(bench: Bench, results: Results) -> None:
    file = bench.files("histories", "encoded")[0]
    peer = run(bench.rechub_python, HERE / "rechub.py", file).number(r"(\d+) rows/s")
    ours = bench.train("histories", TIMED_HISTORIES)
    _rate(results, "`histories` from raw, fp32, against torch-rechub's DIN from encoded", ours, peer, "≥ 3.5")


def reading(bench: Bench, results: Results) -> None:
    done = run(sys.executable, HERE / "reading.py", bench.scratch, WORKLOADS=bench.workloads)
    for case, ours, floor in re.findall(r"^(.+): (\d+) against (\d+) rows/s$", done.output, re.MULTILINE):
        name = f"files to batches on one core, against pyarrow's decoding: {case}"
        results.ratio(name, float(ours), float(floor), "rows/s", "≥ 0.55")


def startup(bench: Bench, results: Results) -> None:
    done = run(*bench.first_step, f"model_dir={bench.empty_model_dir()}")
    floor = run(sys.executable, "-c", "import torchrec; print('imported', flush=True)")
    ours, data = done.seconds_until("^step 1 "), "MovieLens" if bench.movielens else "the demo, not MovieLens"
    name = f'command to first step on {data}, against `python -c "import torchrec"`'
    results.ratio(name, ours, floor.seconds, "s", "≤ 1.5", done.seconds)
    name = "the same against the import alone, without Python's exit"
    results.ratio(name, ours, floor.seconds_until("^imported"), "s", "≤ 1.5")


def imports(bench: Bench, results: Results) -> None:
    job = bench.scratch / "misspelt.yaml"
    job.write_text((HERE / "jobs/clicks.yaml").read_text().replace("\nmetrics:", "\nmetrcis:"))
    cases = [("`rec --help`", ["--help"], 0), ("a job with a misspelt top-level key", ["run", job], 2)]
    for name, arguments, status in cases:
        done = run(REC, *arguments, status=status, PYTHONPROFILEIMPORTTIME=1, WORKLOADS=bench.scratch)
        count = len(re.findall(r"\| +torch\b", done.output))
        results.value(f"modules of torch imported by {name}", count, "modules", "≤ 0", done.seconds)


def quality(bench: Bench, results: Results) -> None:
    fp32, bf16 = (bench.train("clicks", *bench.encoded("clicks"), *more) for more in ([], [BF16]))
    results.value("encoded `clicks`", fp32.auc, "AUC", "≥ 0.758", fp32.command_seconds)
    results.difference("the same in bf16, against fp32", bf16.auc, fp32.auc, "AUC", "± 0.002")
    din, pooled = bench.train("histories"), bench.train("histories", *POOLED)
    results.difference("`histories`: DIN against pooled histories", din.auc, pooled.auc, "AUC", "> 0")
    name = "`histories`: peak memory above tables and optimizer state"
    results.value(name, din.extra_bytes / GB, "GB", "≤ 1", din.command_seconds)


def memory(bench: Bench, results: Results) -> None:
    """The long run reads ten copies of the files. Both have a thin MLP, whose memory no row count changes."""
    copies = bench.scratch / "copies"
    for copy in range(10):
        shutil.copytree(bench.files("clicks")[0].parent, copies / str(copy))
    thin = ["model.hidden_units=[8]", ROWWISE]
    short = bench.train("clicks", *thin)
    long = bench.train("clicks", *thin, f"data.train={listed(sorted(copies.rglob('*.parquet')))}")
    shutil.rmtree(copies)
    name = f"`clicks` with a thin MLP: peak memory above tables and optimizer state, {10 * bench.rows:,} rows"
    results.value(name, long.extra_bytes / GB, "GB", "≤ 1", long.command_seconds)
    name = f"the same against {bench.rows:,} rows"
    results.ratio(name, long.extra_bytes / GB, short.extra_bytes / GB, "GB", "≤ 1.1")


def _rate(results: Results, name: str, ours: Training, theirs: float, target: str) -> None:
    results.ratio(name, ours.rows_per_second, theirs, "rows/s", target, ours.command_seconds)


EACH_ROUND = (clicks, histories, reading, startup)
ONCE = (imports, quality, memory)
