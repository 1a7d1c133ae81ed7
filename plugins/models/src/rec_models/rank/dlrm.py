"""DLRM (Naumov et al., 2019)."""

import torch
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel, RecError
from rec.nn import MLP, MLPConfig
from rec_models.layers.dense_field import DenseField, DenseFieldConfig


class DLRM(RankModel):
    """An MLP over the pairwise dot products of all fields.

    Each sparse feature's vector is a field, and the dense features together make one more.

    Feature groups: `sparse` and `dense`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the top MLP."""

        dense_mlp: DenseFieldConfig = DenseFieldConfig()
        """The MLP that turns the `dense` group, if it has features, into one more field."""
        keep_fields: bool = True
        """Whether the top MLP also takes the ids' vectors. In the paper it does not."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {"sparse": GroupKind.FIELDS, "dense": GroupKind.DENSE}

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        (sparse, dim), numbers = inputs.fields("sparse"), inputs.width("dense")
        fields = sparse + bool(numbers)
        if fields == 1 and not config.keep_fields:
            what = "one field alone has no dot products"
            raise RecError(what, where="keep_fields", remedy="Set it to true, or add a feature.")
        self.dense = DenseField(numbers, dim, config.dense_mlp) if numbers else None
        self.dots = DotProducts(fields)
        self.first_kept = 0 if config.keep_fields else sparse
        self.top = MLP(self.dots.width + (fields - self.first_kept) * dim, config)
        self.output = nn.Linear(self.top.width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        fields = features["sparse"]
        if self.dense is not None:
            fields = torch.cat([fields, self.dense(features["dense"])], dim=1)
        kept = fields[:, self.first_kept :].flatten(1)
        logits: Tensor = self.output(self.top(torch.cat([self.dots(fields), kept], dim=1)))
        return logits


class DotProducts(nn.Module):
    """[rows, fields, dim] to [rows, self.width]: the dot product of each pair of fields."""

    pairs: Tensor

    def __init__(self, fields: int) -> None:
        super().__init__()
        first, second = torch.triu_indices(fields, fields, offset=1)
        self.register_buffer("pairs", first * fields + second, persistent=False)
        self.width = len(self.pairs)

    def forward(self, fields: Tensor) -> Tensor:
        return (fields @ fields.mT).flatten(1).gather(1, self.pairs.expand(fields.shape[0], -1))
