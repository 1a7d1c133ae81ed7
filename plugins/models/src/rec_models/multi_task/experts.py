"""Experts, and the gates that mix them."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rec.nn import MLP, MLPConfig


class ExpertConfig(MLPConfig):
    """One expert's MLP."""

    hidden_units: list[PositiveInt] = Field([256, 128], min_length=1)
    """The width of each layer of an expert."""


class GateConfig(MLPConfig):
    """The MLP before a gate's softmax."""

    hidden_units: list[PositiveInt] = []
    """The width of each layer. With an empty list, the gate is linear."""


class MixtureConfig(ExpertConfig):
    """Experts of one shape, and a gate for each task."""

    num_experts: PositiveInt = 3
    """How many experts the tasks share."""
    gate: GateConfig = GateConfig()
    """The MLP of each task's gate."""


class Experts(nn.ModuleList):
    """MLPs of one shape over one input."""

    def __init__(self, width: int, count: int, config: ExpertConfig) -> None:
        super().__init__(MLP(width, config) for _ in range(count))

    def forward(self, values: Tensor) -> list[Tensor]:
        return [expert(values) for expert in self]


class Gate(nn.Module):
    """A mean of experts' outputs, weighted by a softmax that depends on the row."""

    def __init__(self, width: int, num_experts: int, config: GateConfig) -> None:
        super().__init__()
        mlp = MLP(width, config)
        self.scores = nn.Sequential(mlp, nn.Linear(mlp.width, num_experts))

    def forward(self, selector: Tensor, experts: list[Tensor]) -> Tensor:
        """[rows, width] and each expert's [rows, units], to [rows, units]."""
        weights: Tensor = self.scores(selector).softmax(dim=1)
        return (weights.unsqueeze(2) * torch.stack(experts, dim=1)).sum(dim=1)


class Mixture(nn.Module):
    """[rows, width] to [rows, self.width] for each task."""

    def __init__(self, width: int, num_tasks: int, config: MixtureConfig) -> None:
        super().__init__()
        self.experts = Experts(width, config.num_experts, config)
        self.gates = nn.ModuleList(Gate(width, config.num_experts, config.gate) for _ in range(num_tasks))
        self.width = config.hidden_units[-1]

    def forward(self, shared: Tensor) -> list[Tensor]:
        experts = self.experts(shared)
        return [gate(shared, experts) for gate in self.gates]
