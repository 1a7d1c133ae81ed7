"""Jobs with every kind of table, and what can be seen of their runs from outside."""

import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from toy import JOB, Project, rows

from rec.checkpoint.checkpoint import Checkpoint

_IDS = {"type": "id", "hash_bucket_size": 50, "embedding_dim": 7}
FEATURES = [
    {"name": "user", "type": "id", "num_buckets": 20, "embedding_dim": 7},
    {"name": "tag_sum", "expression": "tags", "separator": "|", **_IDS},
    {"name": "tag_mean", "expression": "tags", "separator": "|", "pooling": "mean", **_IDS},
    {"name": "pairs", "weighted": True, "separator": ",", **_IDS},
    {"name": "item", **_IDS},
    {"name": "history", "sequence_length": 5, "embedding_name": "item", **_IDS},
    {"name": "visits", "expression": "history", "sequence_length": 3, **_IDS},
    {"name": "price", "type": "raw"},
    {"name": "number", "type": "raw"},
]
TABLES = ["user", "tag_sum", "tag_mean", "pairs", "item", "visits"]
METRICS = ["auc", "log_loss", {"type": "grouped_auc", "grouping_key": "segment"}]


def zero_collision(**options):
    """The override that adds the table `mapped`, which is too small for its ids."""
    zch = {"zch_size": 12, "eviction_interval": 2} | options
    feature = {"name": "mapped", "type": "id", "expression": "item", "embedding_dim": 7, "zch": zch}
    return f"features={json.dumps([*FEATURES, feature])}"


def numbered_rows(count, seed=0):
    table = rows(count, seed)
    users = table["user"].to_numpy()
    return (
        table.append_column("number", [np.arange(1, count + 1) / 1000])
        .append_column("segment", [users % 3])
        .append_column("pairs", [[f"a{user}:{user / 10},b:2" if user else None for user in users]])
    )


class Watched(Project):
    def __init__(self, folder):
        super().__init__(folder)
        self.write("train", numbered_rows(60))
        self.write("eval", numbered_rows(60, seed=1))
        self.define(
            plugins=[str(Path(__file__).with_name("witness.py"))],
            features=FEATURES,
            model=JOB["model"] | {"type": "witness", "log": str(folder)},
            metrics=METRICS,
        )

    def write_parts(self, name, parts):
        """A folder with a file for each table."""
        (self.folder / name).mkdir()
        for index, part in enumerate(parts):
            pq.write_table(part, self.folder / name / f"{index}.parquet")
        return self.folder / name

    def start(self, name, *overrides):
        """A run of the one job in a `model_dir` of its own, with its log beside it."""
        (self.folder / f"{name}.log").mkdir(exist_ok=True)
        own = f"*-{dist.get_rank() if dist.is_initialized() else 0}.rows"
        for path in self.folder.glob(own):
            path.unlink()
        # The export would score a sample for its statistics, which the log cannot tell from an evaluation.
        with mock.patch("rec.export.write.statistics_of", return_value=None):
            result = self.run_in(name, *overrides)
        for path in self.folder.glob(own):
            path.rename(self.folder / f"{name}.log" / path.stem)
        return result

    def batches(self, name, mode="train"):
        """By rank, the row numbers of each batch. Reading empties the log."""
        logs = {}
        for path in sorted((self.folder / f"{name}.log").glob(f"{mode}-*")):
            logs[int(path.name.rpartition("-")[2])] = list(map(json.loads, path.read_text().splitlines()))
            path.unlink()
        return logs

    def newest(self, name):
        return max((self.folder / name / "checkpoints").glob("step-*"))

    def tensors(self, name):
        """Weights, optimizer state and id maps."""
        return Checkpoint.open(str(self.newest(name))).read(lambda _: True)

    def planned(self, name):
        """Each table's sharding, by `sharding.txt`."""
        header, *lines = map(str.split, (self.folder / name / "sharding.txt").read_text().splitlines())
        return {line[0]: line[header.index("sharding")] for line in lines}

    def shards(self, name, table):
        """For each saved part of a table, its offsets and the rank that wrote it."""
        stored = dcp.FileSystemReader(self.newest(name)).read_metadata().storage_data
        return {
            tuple(index.offset): int(re.match(r"__(\d+)_", place.relative_path)[1])
            for index, place in stored.items()
            if index.fqn == f"tables.{table}"
        }


def start_each(project, runs):
    """For `run_on_ranks`: the result of each run, by name."""
    results = {}
    for name, overrides in runs.items():
        results[name] = project.start(name, *overrides)
        dist.all_reduce(torch.zeros(1))
    return results


def assert_same_tensors(actual, expected, **tolerance):
    """Only unfused optimizers count their steps, and ids await admission in the order of the ranks."""

    def comparable(tensors):
        return {
            name: value.sort().values if name.endswith("pending_ids") else value
            for name, value in tensors.items()
            if not name.startswith("optimizer.step.tables.")
        }

    torch.testing.assert_close(comparable(actual), comparable(expected), **tolerance)
