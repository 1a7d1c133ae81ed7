"""Wukong (Zhang et al., 2024)."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel, RecError
from rec.nn import MLP, Linear, MLPConfig
from rec_models.layers.dense_field import DenseField, DenseFieldConfig


class WukongLayerConfig(MLPConfig):
    """One layer, and the options of the MLP in its factorization machine block."""

    hidden_units: list[PositiveInt] = [128]
    """The width of each layer of the MLP in the factorization machine block."""
    fm_fields: PositiveInt = 8
    """How many fields the factorization machine block outputs."""
    linear_fields: PositiveInt = 8
    """How many fields the linear compression block outputs."""
    rank: PositiveInt = 8
    """To save work, each field is multiplied with this many learned mixtures of the fields instead of with
    every field."""


class Wukong(RankModel):
    """A stack of factorization machine layers, followed by an MLP.

    Feature groups: `sparse` and `dense`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the top MLP."""

        layers: list[WukongLayerConfig] = Field([WukongLayerConfig()] * 2, min_length=1)
        """The stacked layers. Each doubles the degree of the feature interactions."""
        dense_mlp: DenseFieldConfig = DenseFieldConfig()
        """The MLP that turns the `dense` group, if it has features, into one more field."""
        dense_first: bool = False
        """Whether the field made from the `dense` group comes before the sparse fields instead of after
        them."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {"sparse": GroupKind.FIELDS, "dense": GroupKind.DENSE}

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        (fields, dim), numbers = inputs.fields("sparse"), inputs.width("dense")
        if dim == 1:
            what = "wukong normalizes each vector, which leaves nothing of a single number"
            raise RecError(what, remedy="Give the features an embedding_dim above 1.")
        self.dense = DenseField(numbers, dim, config.dense_mlp) if numbers else None
        fields += bool(numbers)
        self.layers = nn.Sequential()
        for layer in config.layers:
            self.layers.append(WukongLayer(fields, dim, layer))
            fields = layer.fm_fields + layer.linear_fields
        self.top = MLP(fields * dim, config)
        self.output = nn.Linear(self.top.width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        fields = features["sparse"]
        if self.dense is not None:
            dense = self.dense(features["dense"])
            fields = torch.cat([dense, fields] if self.config.dense_first else [fields, dense], dim=1)
        logits: Tensor = self.output(self.top(self.layers(fields).flatten(1)))
        return logits


class WukongLayer(nn.Module):
    """[rows, fields, dim] to [rows, fm_fields + linear_fields, dim]: norm(concat(FMB(X), LCB(X)) + X)."""

    def __init__(self, fields: int, dim: int, config: WukongLayerConfig) -> None:
        super().__init__()
        mlp, given = MLP(fields * config.rank, config), config.fm_fields + config.linear_fields
        self.mixtures = nn.Linear(fields, config.rank, bias=False)
        self.fm = nn.Sequential(
            nn.LayerNorm(fields * config.rank),
            mlp,
            Linear(mlp.width, config.fm_fields * dim),
            nn.Unflatten(1, (config.fm_fields, dim)),
        )
        self.linear = nn.Linear(fields, config.linear_fields, bias=False)
        self.residual = nn.Identity() if given == fields else nn.Linear(fields, given, bias=False)
        self.norm = nn.LayerNorm(dim)

    def forward(self, fields: Tensor) -> Tensor:
        # With the fields last, as [rows, dim, fields], mixing them is one matrix product.
        columns = fields.mT.contiguous()
        dots = fields @ self.mixtures(columns)
        blocks = torch.cat([self.fm(dots.flatten(1)), self.linear(columns).mT], dim=1)
        normalized: Tensor = self.norm(blocks + self.residual(columns).mT)
        return normalized
