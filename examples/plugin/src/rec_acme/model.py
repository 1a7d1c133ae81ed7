"""The bi-interaction layer of neural factorization machines (He and Chua, 2017)."""

from torch import nn

import rec
from rec.nn import MLP, MLPConfig


class BiInteraction(rec.RankModel):
    """An MLP over the sum of the products of all pairs of fields. Group: `fields`."""

    class Config(MLPConfig, rec.RankModel.Config):
        """The options of the MLP."""

    @classmethod
    def groups(cls, config):
        return {"fields": rec.GroupKind.FIELDS}

    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        _, dim = inputs.fields("fields")
        self.mlp = MLP(dim, config)
        self.output = nn.Linear(self.mlp.width, outputs)

    def predict(self, features):
        fields = features["fields"]  # [rows, fields, dim]
        pairs = (fields.sum(1).square() - fields.square().sum(1)) / 2
        return self.output(self.mlp(pairs))
