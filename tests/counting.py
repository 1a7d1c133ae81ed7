"""A plugin whose model counts, in its own state, how often it has trained on each row."""

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
import yaml

import rec
from rec.checkpoint.checkpoint import Checkpoint
from rec_models.rank.deepfm import DeepFM


class Counting(DeepFM):
    class Config(DeepFM.Config):
        rows: int

    @classmethod
    def groups(cls, config):
        return super().groups(config) | {"numbers": rec.GroupKind.DENSE}

    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.register_buffer("seen", torch.zeros(config.rows + 1))

    def predict(self, features):
        if self.training:
            # A rank without rows gives a blank one, which has the number 0.
            numbers = features.flat(["number"])[:, 0].long()
            counts = torch.bincount(numbers, minlength=len(self.seen)).float()
            dist.all_reduce(counts)
            self.seen += counts
        return super().predict(features)


@rec.hookimpl
def rec_components():
    return {"rec.models": {"counting": Counting}}


def numbered_rows(first, last):
    """The rows `first` to `last`, both included. Numbers start at 1."""
    numbers = np.arange(first, last + 1)
    return pa.table({"number": numbers, "item": [f"i{n % 7}" for n in numbers], "label": numbers % 7 % 2})


def write_job(folder, source, rows, **train):
    """`folder/job.yaml`, which trains in `folder/run` on up to `rows` `numbered_rows`, 16 at a time."""
    job = {
        "model_dir": "run",
        "plugins": [__file__],
        "data": {"train": source, "label_fields": ["label"], "batch_size": 16},
        "features": [
            {"name": "item", "type": "id", "hash_bucket_size": 50, "embedding_dim": 4},
            {"name": "number", "type": "raw", "normalizer": "none"},
        ],
        "feature_groups": {"deep": ["item"]},
        "model": {"type": "counting", "rows": rows, "hidden_units": [4]},
        "train": {"tensorboard": False, "report": False, **train},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def times_seen(folder):
    """For row 1, 2 and so on, how often the newest checkpoint has trained on it. Empty without one.

    A live run may prune a checkpoint while it is read, so this then tries the next.
    """
    while manifests := sorted(folder.glob("run/checkpoints/step-*/checkpoint.json")):
        try:
            checkpoint = Checkpoint.open(str(manifests[-1].parent))
            return checkpoint.read(lambda name: name == "model.seen")["model.seen"][1:].int().tolist()
        except BaseException:
            if manifests[-1].exists():
                raise
    return []
