"""A retrieval job so plain that a test can redo its arithmetic: every vector is a row of a known table."""

import numpy as np
import pyarrow as pa
import torch
from toy import Project

ITEMS = [f"i{number}" for number in range(12)]
SHARED, HARD = [1, 4, 4, 7, 9], {0: [2, 3], 3: [11]}
VECTORS = {
    name: np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    for seed, (name, rows) in enumerate([("user", 6), ("item", 2 + len(ITEMS))])
}

PLUGIN = f"""
import numpy as np
import torch
import rec


class Plain(rec.MatchModel):
    def __init__(self, config, inputs):
        super().__init__(config, inputs)
        self.scale = torch.nn.Parameter(torch.ones(1))

    def user_vectors(self, features):
        return features["user"] * self.scale

    def item_vectors(self, items):
        return items


class Markov(rec.SequentialModel):
    def __init__(self, config, inputs):
        super().__init__(config, inputs)
        self.scale = torch.nn.Parameter(torch.ones(1))

    def states(self, history):
        return history.values * self.scale

    def item_vectors(self, items):
        return items


class Fixed(rec.BaseSampler):
    def sample(self, items, users, rng):
        excluded = np.zeros((len(items), {len(SHARED)}), bool)
        excluded[1, 3] = True
        return rec.Negatives(np.array({SHARED}), excluded, np.array([2, 3, 11]), np.array([0, 0, 3]))

    def expected_counts(self, items):
        return (items + 1) / 10


@rec.hookimpl
def rec_components():
    return {{"rec.models": {{"plain": Plain, "markov": Markov}}, "rec.samplers": {{"fixed": Fixed}}}}
"""

USER = {"name": "user", "type": "id", "num_buckets": 6, "embedding_dim": 4, "pretrained": "user.npy"}
ITEM = {"name": "item", "type": "id", "vocab_list": ITEMS, "embedding_dim": 4, "pretrained": "item.npy"}
HISTORY = ITEM | {"name": "history", "sequence_length": 3, "embedding_name": "item"}
ROWS = {
    "user": [0, 1, 2, 3, 4, 5, 0, 1],
    "item": ["i4", "i0", "i4", "i5", "gone", "i9", "i1", "i7"],
    "history": ["i1;i2", "i7", "", "i4;i9;i4;i0", "i3", "i10;i11", "i1", "i2;i3;i6"],
    "weight": [1.0, 2.0, 1.0, 0.5, 1.0, 1.0, 3.0, 1.0],
    "label": [1, 1, 1, 1, 1, 0, 1, 1],
}


class Shop(Project):
    def __init__(self, folder):
        super().__init__(folder)
        for name, vectors in VECTORS.items():
            np.save(self.folder / f"{name}.npy", vectors)
        (self.folder / "plain.py").write_text(PLUGIN)
        self.write("items", pa.table({"item": ITEMS, "price": np.arange(12.0), "tags": [["a", "b"], []] * 6}))
        self.write("train", pa.table(ROWS))
        self.write("eval", pa.table(ROWS))

    def define(self, **keys):
        usual = {
            "plugins": ["plain.py"],
            "data": {"train": "train.parquet", "eval": "eval.parquet", "batch_size": 8, "shuffle": False},
            "retrieval": {
                "item_id_field": "item",
                "user_id_field": "user",
                "seen_field": "history",
                "items": "items.parquet",
            },
            "features": [USER, ITEM],
            "model": {"type": "plain"},
            "train": {
                "sparse_optimizer": {"type": "sgd", "lr": 1.0},
                "dense_optimizer": {"type": "sgd", "lr": 0.5},
                "tensorboard": False,
                "report": False,
            },
        }
        super().define(**usual | keys)

    def make_sequential(self):
        self.define(features=[ITEM, HISTORY], model={"type": "markov", "history": ["history"]})


def tables():
    return {name: torch.tensor(vectors, requires_grad=True) for name, vectors in VECTORS.items()}
