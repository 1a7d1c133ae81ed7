"""FinalMLP (Mao et al., 2023)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout, RankModel, RecError
from rec.nn import MLP, Linear, MLPConfig


class GateConfig(MLPConfig):
    """The hidden layers between a context and its gate."""

    hidden_units: list[PositiveInt] = [64]
    """The width of each layer."""


class FinalMLP(RankModel):
    """Two MLPs, called streams, whose outputs are fused by a bilinear layer.

    Each stream gates the features in its own way.

    Feature groups: `deep`, and `first_context` and `second_context` as the inputs of the gates.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the first stream."""

        second: MLPConfig = MLPConfig()
        """The MLP of the second stream. The model's own `hidden_units` and related options describe the
        first."""
        gate: GateConfig | None = GateConfig()
        """The MLP that computes each stream's feature weights from its context group. With `null`, the
        features are not gated."""
        heads: PositiveInt = 1
        """The fusion splits each stream's output into this many parts, and multiplies only corresponding
        parts."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        contexts = ["first_context", "second_context"] if config.gate else []
        return dict.fromkeys(["deep", *contexts], GroupKind.FLAT)

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        width = inputs.width("deep")
        self.first = Stream(inputs, "first_context", config.gate, MLP(width, config))
        self.second = Stream(inputs, "second_context", config.gate, MLP(width, config.second))
        self.fusion = BilinearFusion(self.first.width, self.second.width, config.heads, outputs)

    def predict(self, features: Embedded) -> Tensor:
        logits: Tensor = self.fusion(self.first(features), self.second(features))
        return logits


class Stream(nn.Module):
    """An MLP over the `deep` group, each of whose values a gate scales by between 0 and 2."""

    def __init__(self, inputs: Layout, context: str, gate: GateConfig | None, mlp: MLP) -> None:
        super().__init__()
        self.context, self.mlp, self.width = context, mlp, mlp.width
        self.gate: nn.Module | None = None
        if gate:
            hidden = MLP(inputs.width(context), gate)
            self.gate = nn.Sequential(hidden, Linear(hidden.width, inputs.width("deep")), nn.Sigmoid())

    def forward(self, features: Embedded) -> Tensor:
        flat = features["deep"]
        if self.gate is not None:
            flat = 2 * self.gate(features[self.context]) * flat
        hidden: Tensor = self.mlp(flat)
        return hidden


class BilinearFusion(nn.Module):
    """[rows, first] and [rows, second] to [rows, outputs]: b + w · x + v · y + Σ xₕᵀ Wₕ yₕ, over heads h."""

    def __init__(self, first: int, second: int, heads: int, outputs: int) -> None:
        super().__init__()
        if first % heads or second % heads:
            raise RecError(
                f"the streams end at widths {first} and {second}, which {heads} heads cannot split evenly",
                where="heads",
                remedy="Choose a number that divides both.",
            )
        self.heads = heads
        self.linear = nn.Linear(first + second, outputs)
        self.bilinear = nn.Parameter(torch.empty(heads, first // heads, second // heads, outputs))
        nn.init.normal_(self.bilinear, std=(first * second / heads) ** -0.5)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        mapped = torch.einsum("rhx,hxyo->rhyo", first.unflatten(1, (self.heads, -1)), self.bilinear)
        products = (mapped.flatten(1, 2) * second.unsqueeze(2)).sum(dim=1)
        linear: Tensor = self.linear(torch.cat([first, second], dim=1))
        return linear + products
