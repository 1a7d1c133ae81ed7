"""What training minimises, as the module that is sharded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rec.model.network import Network
from rec.model.task import Task
from rec.train.lockstep import Turn


class Objective(nn.Module):
    """TorchRec's pipeline traces `forward` down to the tables, so it only passes values along."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.criterion = Criterion(network.tasks)

    def forward(self, turn: Turn) -> Any:
        return self.criterion(self.network(turn.batch), turn)


class Criterion(nn.Module):
    """This turn's share of the weighted mean loss over all of the step's rows."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()
        self.tasks = tasks

    def forward(self, outputs: Sequence[Tensor], turn: Turn) -> Tensor:
        if turn.is_blank:
            return torch.stack([output.sum() for output in outputs]).sum() * 0
        shares = [
            task.total_loss(output, turn.batch) / (total_weight or 1)
            for task, output, total_weight in zip(self.tasks, outputs, turn.total_weights, strict=True)
        ]
        return torch.stack(shares).sum()
