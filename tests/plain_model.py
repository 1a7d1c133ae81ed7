"""The toy job's model in plain torch, to check training against."""

import torch

import rec
from rec.runtime.ranks import joined_world
from rec.train.sharding import local_shards
from rec.train.training_state import TrainingState


def initial_weights(job):
    with joined_world() as world:
        training = TrainingState(rec.create_task(job), world)
        training.initialize()
        return {name: next(local_shards(value))[0].clone() for name, value in training.weights().items()}


def plain_deepfm(weights, batch):
    """The model of the toy job, one row and one pair of fields at a time."""
    ids, logits = batch.sparse_features[rec.BASE_DATA_GROUP], []
    per_row = {name: ids[name].to_torchrec().to_dense() for name in ids.keys()}  # noqa: SIM118
    for row in range(batch.size):
        fields = [weights[f"tables.{name}"][per_row[name][row]].sum(0) for name in ("user", "item", "tags")]
        fields[2] = fields[2] / max(len(per_row["tags"][row]), 1)
        pairs = sum(fields[a][:4] @ fields[b][:4] for a in range(3) for b in range(a))
        flat = [field[:4] for field in fields] + [batch.dense_features[rec.BASE_DATA_GROUP]["price"][row]]
        flat.append(torch.zeros(1))  # The price is not missing.
        if "history" in per_row:
            items = weights["tables.item"][per_row["history"][row], :4]
            flat.append(items.sum(0) / max(len(items), 1))
        hidden = (weights["model.deep.0.0.weight"] @ torch.cat(flat) + weights["model.deep.0.0.bias"]).relu()
        deep = weights["model.output.weight"][0] @ hidden + weights["model.output.bias"][0]
        logits.append(sum(field[4] for field in fields) + pairs + deep)
    return torch.stack(logits)
