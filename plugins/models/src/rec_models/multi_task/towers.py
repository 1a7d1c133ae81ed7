"""The layers that belong to one task."""

from collections.abc import Mapping, Sequence

from pydantic import PositiveInt
from torch import nn

from rec import TaskConfig
from rec.nn import MLP, MLPConfig


class TowerConfig(MLPConfig):
    """A small MLP near a task's output."""

    hidden_units: list[PositiveInt] = [64]
    """The width of each layer."""


class TowerTask(TaskConfig):
    """A task with layers of its own."""

    tower: TowerConfig = TowerConfig()
    """The task's own MLP, which comes before its output layer."""


def tower(width: int, config: MLPConfig, outputs: int) -> nn.Module:
    """[rows, width] to [rows, outputs]."""
    mlp = MLP(width, config)
    return nn.Sequential(mlp, nn.Linear(mlp.width, outputs))


def towers(width: int, tasks: Sequence[TowerTask], outputs: Mapping[str, int]) -> nn.ModuleList:
    """A tower for each task, in order."""
    return nn.ModuleList(tower(width, task.tower, outputs[task.name]) for task in tasks)
