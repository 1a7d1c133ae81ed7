"""Wide & Deep and DeepFM, whose wide part has vectors in tables of its own."""

from typing import Literal

import torch
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel, RecError
from rec.nn import MLP, MLPConfig
from rec_models.layers.pairwise import pairwise_products


class WideAndDeep(RankModel):
    """Wide & Deep as TorchEasyRec computes it: the wide part is the sum of all numbers in its group.

    Feature groups: `wide` and `deep`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the deep part."""

        final: MLPConfig | None = None
        """An MLP over the concatenated outputs of the model's parts. By default, the parts are added
        instead."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        return {"deep": GroupKind.FLAT, "wide": GroupKind.FLAT}

    def __init__(self, config: Config, inputs: Layout, outputs: int, shallow_width: int = 1) -> None:
        super().__init__(config, inputs, outputs)
        self.deep = MLP(inputs.width("deep"), config)
        self.final = MLP(shallow_width + self.deep.width, config.final) if config.final else None
        self.output = nn.Linear((self.deep if self.final is None else self.final).width, outputs)

    def shallow(self, features: Embedded) -> Tensor:
        """[rows, shallow_width]: all that stands beside the deep part."""
        return features["wide"].sum(dim=1, keepdim=True)

    def predict(self, features: Embedded) -> Tensor:
        shallow, deep = self.shallow(features), self.deep(features["deep"])
        if self.final is None:
            logits: Tensor = shallow.sum(dim=1, keepdim=True) + self.output(deep)
        else:
            logits = self.output(self.final(torch.cat([shallow, deep], dim=1)))
        return logits


class DeepFM(WideAndDeep):
    """DeepFM as TorchEasyRec computes it: `tzrec_wide_and_deep` plus pairwise products within one group.

    An encoded history in that group is a field like any other, and so are dense features of the same width.
    """

    class Config(WideAndDeep.Config):
        """The options of the deep part."""

        fields: Literal["fm", "deep"] | None = None
        """The group whose members are all multiplied in pairs. By default, the model has a group `fm` that
        takes only vectors of one width, as `deepfm` does."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:  # type: ignore[override]
        kind = GroupKind.FLAT if config.fields else GroupKind.FIELDS
        return super().groups(config) | {config.fields or "fm": kind}

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        group = config.fields or "fm"
        first, *others = inputs.groups[group]
        for name in (name for name in others if inputs.dim(name) != inputs.dim(first)):
            raise RecError(
                f"the fields need one width, but {first!r} has {inputs.dim(first)} "
                f"and {name!r} has {inputs.dim(name)}",
                where="fields",
                remedy="Give the model a group fm, of features with one embedding_dim.",
            )
        super().__init__(config, inputs, outputs, 1 + inputs.dim(first))
        self._group, self._shape = group, inputs.fields(group)

    def shallow(self, features: Embedded) -> Tensor:
        pairs = pairwise_products(features[self._group].flatten(1).unflatten(1, self._shape))
        return torch.cat([super().shallow(features), pairs], dim=1)
