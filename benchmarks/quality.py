"""Train an example several times and print the mean of its metrics.

    DATA=folder python benchmarks/quality.py JOB [--seeds 3] [--models FILE] [KEY=VALUE ...]

With --models, each entry of that file is a list of overrides, and gets a row.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import yaml

import rec


def train(job_file: Path, overrides: list[str], seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        job = rec.load_job(
            job_file,
            [
                f"model_dir={folder}",
                f"seed={seed}",
                "train.tensorboard=false",
                "train.report=false",
                *overrides,
            ],
        )
        start = time.process_time()
        metrics = rec.run(job).metrics
        return metrics | {"CPU seconds": time.process_time() - start}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", type=Path)
    parser.add_argument("--only", help="names among --models, with commas")
    arguments = parser.parse_intermixed_args()

    variants = (
        yaml.safe_load(arguments.models.read_text()) if arguments.models else {arguments.job.parent.name: []}
    )
    for name in arguments.only.split(",") if arguments.only else variants:
        runs = [
            train(arguments.job, [*variants[name], *arguments.overrides], seed)
            for seed in range(arguments.seeds)
        ]
        cells = []
        for metric in runs[0]:
            values = [run[metric] for run in runs]
            spread = f" ({min(values):.4f} to {max(values):.4f})" if len(runs) > 1 else ""
            cells.append(f"{metric} {statistics.mean(values):.4f}{spread}")
        print(name, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
