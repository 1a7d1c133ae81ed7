"""What `rec tune` gains on test rows, against the untuned job on the same split.

    python benchmarks/tuning.py job.yaml --by user_id item_id --minutes 15 --jobs 2 --folder runs/tuning

The job needs a `data.eval`. A tenth of its training rows is held out to test on. The untuned job runs only
after the search has ended, on several seeds, to show how much of a difference is noise.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import optuna


def rec(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "rec", *map(str, arguments)], check=True, stdout=sys.stderr)


def measured(model_dir: Path, metric: str) -> float:
    return float(json.loads((model_dir / "metrics.json").read_text())["metrics"][metric])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job")
    parser.add_argument("--by", nargs="+", required=True, help="the columns that tell rows apart")
    parser.add_argument("--folder", type=Path, required=True, help="a new folder for the runs")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--metric", default="auc")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(parents=True)
    job = [options.job, f"data.holdout={{by: {json.dumps(options.by)}, test_fraction: 0.1}}"]

    since = time.monotonic()
    budget = ["--minutes", options.minutes, "--jobs", options.jobs, "--metric", options.metric]
    rec("tune", *job, f"model_dir={folder}", *budget)
    seconds, usage = time.monotonic() - since, resource.getrusage(resource.RUSAGE_CHILDREN)
    study = optuna.load_study(study_name="tune", storage=f"sqlite:///{folder}/tune/study.db")
    states = Counter("stopped" if t.user_attrs.get("stopped") else t.state.name.lower() for t in study.trials)
    tuned = measured(folder / "tune" / f"trial-{study.user_attrs['result']['winner']}", options.metric)
    print(f"search: {seconds:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU s, trials {dict(states)}")
    print(f"tuned: test {options.metric} {tuned:.4f}", flush=True)

    untuned = []
    for seed in range(options.seeds):
        model_dir = folder / f"untuned-{seed}"
        rec("run", *job, f"model_dir={model_dir}", f"seed={seed}", "train.report=false")
        untuned.append(measured(model_dir, options.metric))
        print(f"untuned, seed {seed}: {untuned[-1]:.4f}, gain {tuned - untuned[-1]:+.4f}", flush=True)
    print(f"gain over their mean: {tuned - statistics.mean(untuned):+.4f}")


if __name__ == "__main__":
    main()
