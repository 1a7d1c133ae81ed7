"""What training minimises, as the module that is sharded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rec.model.network import Network
from rec.model.task import Task
from rec.train.lockstep import MicroBatch


class Objective(nn.Module):
    """TorchRec's pipeline traces `forward` down to the tables, so it only passes values along."""

    def __init__(self, network: Network, device: torch.device) -> None:
        super().__init__()
        self.network = network
        self.criterion = Criterion(network.tasks, list(network.head.parameters()))
        # DDP is told to expect parameters without a gradient, and prints a warning if there is none.
        self.unused = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, micro_batch: MicroBatch) -> Any:
        return self.criterion(self.network(micro_batch.batch), micro_batch)


class Criterion(nn.Module):
    """This micro-batch's share of the weighted mean loss over all of the step's rows."""

    def __init__(self, tasks: Sequence[Task], layers: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.tasks = tasks
        self._layers = layers
        self._mutes: list[RemovableHandle] = []

    def forward(self, outputs: Sequence[Tensor], micro_batch: MicroBatch) -> Tensor:
        while self._mutes:
            self._mutes.pop().remove()
        if micro_batch.is_blank:
            # Backward must still run, for the other ranks. A model may give NaN for a row with nothing
            # in it, and multiplying by zero would not keep that out of their gradients.
            self._mutes = [
                each.register_hook(torch.zeros_like) for each in self._layers if each.requires_grad
            ]
            return torch.stack([output.sum() for output in outputs]).sum().nan_to_num() * 0
        shares = [
            task.total_loss(output, micro_batch.batch) / (total_weight or 1)
            for task, output, total_weight in zip(self.tasks, outputs, micro_batch.total_weights, strict=True)
        ]
        return torch.stack(shares).sum()
