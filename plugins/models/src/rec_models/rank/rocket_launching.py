"""Rocket Launching (Zhou et al., 2018)."""

from collections.abc import Mapping
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from rec import AuxiliaryOutputs, Embedded, Layout, RankModel
from rec.nn import MLP, MLPConfig

_COSINE_WEIGHT = 0.1


class SharedConfig(MLPConfig):
    """The MLP under both networks."""

    hidden_units: list[PositiveInt] = []
    """The width of each layer. With an empty list, the two networks share only the embedding tables."""


class RocketLaunching(RankModel):
    """A light MLP that gives the scores, and learns in training to imitate a larger MLP, the booster.

    Only the booster trains the embedding tables and the shared layers.

    Feature group: `deep`.
    """

    class Config(MLPConfig, RankModel.Config):
        """The options of the light MLP, and of what it learns from."""

        hidden_units: list[PositiveInt] = [64]
        """The width of each layer of the light MLP."""
        booster: MLPConfig = MLPConfig()
        """The large MLP, which runs only in training."""
        shared: SharedConfig = SharedConfig()
        """The MLP whose output both networks take as their input."""
        hint_weight: NonNegativeFloat = Field(1.0, allow_inf_nan=False)
        """The weight of the hint loss, which is the mean squared difference between the two networks'
        outputs."""
        layer_distillation: Literal["cosine", "euclidean"] | None = None
        """The measure by which each layer of the light MLP is trained to match the booster's first layer of
        the same width."""

        @model_validator(mode="after")
        def _check_pairs(self) -> Self:
            if self.layer_distillation and not {*self.hidden_units} & {*self.booster.hidden_units}:
                raise ValueError("layer_distillation needs a light layer as wide as one of the booster's")
            return self

    config: Config

    def __init__(self, config: Config, inputs: Layout, outputs: int) -> None:
        super().__init__(config, inputs, outputs)
        self.shared = MLP(inputs.width("deep"), config.shared)
        self.light = MLP(self.shared.width, config)
        self.light_output = nn.Linear(self.light.width, outputs)
        self.booster = MLP(self.shared.width, config.booster)
        self.booster_output = nn.Linear(self.booster.width, outputs)

    def predict(self, features: Embedded) -> Tensor:
        logits, shared, hidden = self._light_side(features)
        if self.training:  # A second pass would drop other units, and count twice in a batch norm.
            self._for_loss = shared, hidden
        return logits

    def loss_terms(self, features: Embedded, outputs: Tensor) -> Mapping[str, Tensor | AuxiliaryOutputs]:
        shared, light_layers = (
            vars(self).pop("_for_loss") if self.training else self._light_side(features)[1:]
        )
        last, hidden = _through(self.booster, shared)
        boosted, weights = self.booster_output(last), _relative_weights(features, last)
        gaps = (outputs.float() - boosted.detach().float()).square().mean(dim=1)
        terms: dict[str, Tensor | AuxiliaryOutputs] = {
            "booster": AuxiliaryOutputs(boosted),
            "hint": self.config.hint_weight * weights * gaps,
        }
        widths = self.config.booster.hidden_units if self.config.layer_distillation else []
        for depth, light in enumerate(light_layers):
            if (width := light.shape[1]) in widths:
                teacher = hidden[widths.index(width)].detach()
                terms[f"layer_{depth}"] = self._distance(light.float(), teacher.float(), weights)
        return terms

    def _light_side(self, features: Embedded) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The light network's outputs, its input, and the result of each of its layers."""
        shared = self.shared(features["deep"])
        last, hidden = _through(self.light, shared.detach())
        return self.light_output(last), shared, hidden

    def _distance(self, light: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
        if self.config.layer_distillation == "cosine":
            cosines = (functional.normalize(light) * functional.normalize(teacher)).sum(dim=1)
            return -_COSINE_WEIGHT * weights * cosines
        length: Tensor = torch.linalg.vector_norm((light - teacher) * weights.sqrt().unsqueeze(1))
        return length


def _through(mlp: MLP, values: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The MLP's result, and that of each of its layers."""
    hidden = []
    for layer in mlp:
        hidden.append(values := layer(values))
    return values, hidden


def _relative_weights(features: Embedded, rows: Tensor) -> Tensor:
    """The job's sample weights, scaled to a mean of 1 in the batch."""
    weights = next(iter(features.sample_weights.values()), None)
    if weights is None:
        return torch.ones(len(rows), device=rows.device)
    return (weights / weights.mean()).nan_to_num()
