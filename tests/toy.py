"""A small data set with a planted signal, and jobs on it."""

import copy
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from safetensors.torch import load_file

import rec

JOB = {
    "model_dir": "run",
    "data": {"train": "train.parquet", "eval": "eval.parquet", "label_fields": ["label"], "batch_size": 64},
    "features": [
        {"name": "user", "type": "id", "expression": "user:user", "num_buckets": 20, "embedding_dim": 4},
        {"name": "item", "type": "id", "hash_bucket_size": 200, "embedding_dim": 4},
        {"name": "tags", "type": "id", "separator": "|", "vocab_list": list("abcd"), "pooling": "mean",
         "embedding_dim": 4},
        {"name": "price", "type": "raw"},
    ],
    "model": {"type": "deepfm", "hidden_units": [8]},
    "train": {
        "sparse_optimizer": {"type": "adagrad", "lr": 0.1},
        "dense_optimizer": {"type": "adam", "lr": 0.01},
        "tensorboard": False,
        "report": False,
    },
}  # fmt: skip

HISTORY = {
    "name": "history",
    "type": "id",
    "expression": "user:history",
    "sequence_length": 5,
    "hash_bucket_size": 200,
    "embedding_dim": 4,
    "embedding_name": "item",
}


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    user, item, price = random.integers(0, 20, count), random.integers(0, 30, count), random.random(count)
    logit = 2.0 * (user % 2) + 2.0 * (item % 3 == 0) - 2.0 * price - 0.7
    return pa.table(
        {
            "row": np.arange(count),
            "user": user,
            "item": [f"i{number}" for number in item],
            "tags": ["|".join(random.choice(list("abcde"), random.integers(0, 4))) for _ in range(count)],
            "history": [
                ";".join(f"i{n}" for n in random.integers(0, 30, random.integers(0, 7))) for _ in range(count)
            ],
            "price": price,
            "weight": random.integers(0, 4, count).astype(float),
            "label": (random.random(count) < 1 / (1 + np.exp(-logit))).astype(np.int64),
        }
    )


class Project:
    """A folder with training data, evaluation data and a job file."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.job_file = self.folder / "job.yaml"
        self.model_dir = self.folder / "run"
        self.export = self.model_dir / "export"
        self.write("train", rows(640))
        self.write("eval", rows(200, seed=1))
        self.define()

    def write(self, name, table, **options):
        setattr(self, f"{name}_rows", table)
        pq.write_table(table, self.folder / f"{name}.parquet", **options)

    def replace(self, name, column, values):
        table = getattr(self, f"{name}_rows")
        self.write(
            name,
            table.select([other for other in table.column_names if other != column]).append_column(
                column, pa.array(values)
            ),
        )

    def define(self, **keys):
        """Write the job file, with these top-level keys in place of the usual ones."""
        self.job_file.write_text(yaml.safe_dump(copy.deepcopy(JOB) | keys, sort_keys=False))

    def manifest(self):
        return json.loads((self.export / "export.json").read_text())

    def job(self, *overrides):
        return rec.load_job(self.job_file, overrides)

    def run(self, *overrides):
        return rec.run(self.job(*overrides))

    def run_in(self, name, *overrides):
        return self.run(f"model_dir={self.folder / name}", *overrides)

    def checkpoint_steps(self):
        return sorted(
            int(path.parent.name[5:]) for path in self.model_dir.glob("checkpoints/*/checkpoint.json")
        )


def exported_weights(export):
    """Every tensor of an export, read with safetensors alone."""
    tables = json.loads((export / "export.json").read_text())["tables"]
    return load_file(export / "layers.safetensors") | {
        f"tables.{name}": load_file(export / table["file"])["weight"] for name, table in tables.items()
    }
