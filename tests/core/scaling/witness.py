"""A plugin: a model that writes down the rows that each rank gives it, and an optimizer of whole rows."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import rec
from rec_models.optimizers.adagrad import Adagrad
from rec_models.rank.deepfm import DeepFM


class Witness(DeepFM):
    class Config(DeepFM.Config):
        log: str
        batch_norm: bool = False

    @classmethod
    def groups(cls, config):
        return super().groups(config) | {"numbers": rec.GroupKind.DENSE}

    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.log = Path(config.log)
        if config.batch_norm:
            self.deep.insert(0, nn.BatchNorm1d(inputs.width("deep")))

    def predict(self, features):
        # Rows are numbered from 1, in thousandths, so a blank one has 0.
        numbers = features.flat(["number"])[:, :1]
        if dist.is_initialized():
            rows = [row for row in torch.round(numbers[:, 0] * 1000).int().tolist() if row]
            with (self.log / f"{'train' if self.training else 'eval'}-{dist.get_rank()}.rows").open(
                "a"
            ) as file:
                print(json.dumps(rows), file=file)
        # Like many a real model, it gives NaN for an input that the data never holds.
        return super().predict(features) * (numbers / numbers)


class ByRows(Adagrad):
    def fused(self):
        return rec.FusedKernel(
            "exact_row_wise_adagrad", state_names={"momentum1": "sum"}, needs_whole_rows=True
        )


@rec.hookimpl
def rec_components():
    return {"rec.models": {"witness": Witness}, "rec.optimizers": {"by_rows": ByRows}}
