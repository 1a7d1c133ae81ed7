"""What training minimises, as the module that is sharded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rec.errors import RecError
from rec.model.network import Head, Network, Outputs
from rec.train.lockstep import MicroBatch


class Objective(nn.Module):
    """TorchRec's pipeline traces `forward` down to the tables, so it only passes values along."""

    def __init__(self, network: Network, device: torch.device) -> None:
        super().__init__()
        self.network = network
        self.criterion = Criterion(network.head)
        # DDP is told to expect parameters without a gradient, and prints a warning if there is none.
        self.unused = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, micro_batch: MicroBatch) -> Any:
        return self.criterion(self.network(micro_batch.batch), micro_batch)


class Criterion(nn.Module):
    """This micro-batch's share of the weighted mean loss over all of the step's rows."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        # The head belongs to the network. As an attribute here, it would be registered a second time.
        self.targets, self._layers = head.targets, list(head.parameters())
        self._loss_terms = head.model.loss_terms if head.model.has_loss_terms else None
        self._in_training_precision = head.in_training_precision
        self._model_name = type(head.model).__name__
        self._mutes: list[RemovableHandle] = []

    def forward(self, outputs: Outputs, micro_batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The share, and for the log the parts of it that are the model's extra terms."""
        loss = self._of_targets(outputs.per_target, micro_batch)
        if self._loss_terms is None:
            return loss, {}
        terms = {}
        if not micro_batch.is_blank:
            with self._in_training_precision():
                given = self._loss_terms(outputs.features, outputs.predicted)
            terms = self._shares(given, micro_batch)
        # Backward exchanges the gradients of tables between ranks, so each rank must reach every table,
        # whichever terms it has.
        zeros = [tensor[:0].sum() for tensor in outputs.features.tensors()]
        return sum([*terms.values(), *zeros], loss), {name: term.detach() for name, term in terms.items()}

    def _shares(self, terms: Any, micro_batch: MicroBatch) -> dict[str, Tensor]:
        rows = micro_batch.batch.size
        if not isinstance(terms, Mapping):
            what = f"loss_terms gave a {type(terms).__name__}"
            raise RecError(what, where=self._model_name, remedy='Name each term, as in {"mine": tensor}.')
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.shape not in ((), (rows,)):
                found = f"has shape {list(term.shape)}" if isinstance(term, Tensor) else "is not a tensor"
                raise RecError(
                    f"the loss term {name!r} {found}, in a batch of {rows} rows",
                    where=self._model_name,
                    remedy="Give a tensor of one number for each row, or their mean.",
                )
        return {str(name): term.float().mean() * (rows / micro_batch.rows) for name, term in terms.items()}

    def _of_targets(self, outputs: list[Tensor], micro_batch: MicroBatch) -> Tensor:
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
            target.total_loss(output, micro_batch.batch) / (total_weight or 1)
            for target, output, total_weight in zip(
                self.targets, outputs, micro_batch.total_weights, strict=True
            )
        ]
        return torch.stack(shares).sum()
