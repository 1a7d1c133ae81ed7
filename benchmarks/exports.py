"""Train a job once, export it at each precision, and print the size and the AUC on data.eval.

python benchmarks/exports.py JOB [KEY=VALUE ...]

The job has one task, with labels of 0 and 1.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import get_args

import numpy as np
from sklearn.metrics import roc_auc_score

import rec
from rec.job.schema import Precision


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        common = [
            f"model_dir={folder}",
            "train.tensorboard=false",
            "train.report=false",
            *arguments.overrides,
        ]
        exact = None
        for precision in get_args(Precision):
            job = rec.load_job(arguments.job, [*common, f"export.tables={precision}"])
            export = rec.run(job).export_dir
            model, batches = rec.load_model(export), list(rec.create_dataloader(job, "eval"))
            labels = np.concatenate([batch.labels[job.data.label_fields[0]] for batch in batches])
            seconds = []
            for _ in range(5):
                start = time.process_time()
                scores = np.concatenate([model.score(batch)["score"] for batch in batches])
                seconds.append(time.process_time() - start)
            exact = scores if exact is None else exact
            print(
                precision,
                f"tables {megabytes(export / 'tables'):.3f} MB",
                f"export {megabytes(export):.3f} MB",
                f"AUC {roc_auc_score(labels, scores):.6f}",
                f"largest change of a score {abs(scores - exact).max():.1e}",
                f"{1e6 * min(seconds) / len(scores):.1f} CPU µs a row",
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    main()
