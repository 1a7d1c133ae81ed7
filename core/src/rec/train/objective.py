"""What training minimises, as the module that is sharded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rec.errors import RecError
from rec.model.loss import AuxiliaryOutputs
from rec.model.network import Head, Network, Outputs
from rec.model.target import pareto_floors
from rec.runtime.world import World
from rec.train.lockstep import MicroBatch
from rec.train.pareto import gradients_of, pareto_weights


class Objective(nn.Module):
    """TorchRec's pipeline traces `forward` down to the tables, so it only passes values along."""

    def __init__(self, network: Network, device: torch.device, world: World) -> None:
        super().__init__()
        self.network = network
        self.criterion = Criterion(network.head, world)
        # DDP is told to expect parameters without a gradient, and prints a warning if there is none.
        self.unused = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, micro_batch: MicroBatch) -> Any:
        return self.criterion(self.network(micro_batch.batch), micro_batch)


class Criterion(nn.Module):
    """This micro-batch's share of the weighted mean loss over all of the step's rows."""

    def __init__(self, head: Head, world: World) -> None:
        super().__init__()
        # The head belongs to the network. As an attribute here, it would be registered a second time.
        self.targets, self._layers = head.targets, list(head.parameters())
        self._loss_terms = head.model.loss_terms if head.model.has_loss_terms else None
        self._dropouts = list(head.model.group_dropouts.values())
        self._in_training_precision = head.in_training_precision
        self._model_name = type(head.model).__name__
        self._pareto_floors, self._world = pareto_floors(head.targets), world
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
            if self._dropouts:
                penalty = torch.stack([dropout.penalty() for dropout in self._dropouts]).sum()
                terms |= self._shares({"variational_dropout": penalty}, micro_batch)
        # Backward exchanges the gradients of tables between ranks, so each rank must reach every table,
        # whichever terms it has.
        zeros = [tensor[:0].sum() for tensor in outputs.features.tensors()]
        return sum([*terms.values(), *zeros], loss), {name: term.detach() for name, term in terms.items()}

    def _shares(self, terms: Any, micro_batch: MicroBatch) -> dict[str, Tensor]:
        rows = micro_batch.batch.size
        if not isinstance(terms, Mapping):
            what = f"loss_terms gave a {type(terms).__name__}"
            raise RecError(what, where=self._model_name, remedy='Name each term, as in {"mine": tensor}.')
        shares = {}
        for name, term in terms.items():
            if isinstance(term, AuxiliaryOutputs):
                shares[str(name)] = self._of_auxiliary(name, term, micro_batch)
                continue
            if not isinstance(term, Tensor) or term.shape not in ((), (rows,)):
                found = f"has shape {list(term.shape)}" if isinstance(term, Tensor) else "is not a tensor"
                raise RecError(
                    f"the loss term {name!r} {found}, in a batch of {rows} rows",
                    where=self._model_name,
                    remedy="Give a tensor of one number for each row, or their mean.",
                )
            shares[str(name)] = term.float().mean() * (rows / micro_batch.rows)
        return shares

    def _of_auxiliary(self, name: str, term: AuxiliaryOutputs, micro_batch: MicroBatch) -> Tensor:
        target, batch = self.targets[term.task], micro_batch.batch
        if list(term.outputs.shape) != (needed := [target.size(batch), target.loss.outputs]):
            raise RecError(
                f"the outputs of {name!r} have shape {list(term.outputs.shape)}, and the loss needs {needed}",
                where=self._model_name,
                remedy="Size their last layer by the constructor's `outputs`.",
            )
        return target.total_loss(term.outputs.float(), batch) / (micro_batch.total_weights[term.task] or 1)

    def _of_targets(self, outputs: list[Tensor], micro_batch: MicroBatch) -> Tensor:
        while self._mutes:
            self._mutes.pop().remove()
        if micro_batch.is_blank:
            # Backward must still run, for the other ranks. A model may give NaN for a row with nothing
            # in it, and multiplying by zero would not keep that out of their gradients.
            self._mutes = [
                each.register_hook(torch.zeros_like) for each in self._layers if each.requires_grad
            ]
            nothing = torch.stack([output.sum() for output in outputs]).sum().nan_to_num() * 0
            if self._pareto_floors:  # The other ranks wait for this one's gradients.
                self._pareto_weights([nothing.detach()] * len(self._pareto_floors), micro_batch)
            return nothing
        batch = micro_batch.batch
        tasks = zip(self.targets, outputs, micro_batch.total_weights, strict=True)
        if not self._pareto_floors:
            shares = [target.total_loss(output, batch) / (weight or 1) for target, output, weight in tasks]
            return torch.stack(shares).sum()
        shares = [
            part / (weight or 1)
            for target, output, weight in tasks
            for part in target.loss_summands(output, batch)
        ]
        weighted = zip(self._pareto_weights(shares, micro_batch), shares, strict=True)
        return torch.stack([weight * share for weight, share in weighted]).sum()

    def _pareto_weights(self, shares: list[Tensor], micro_batch: MicroBatch) -> list[float]:
        # A common factor does not change the weights, and this one keeps fp16 gradients from vanishing.
        scaled = [share * micro_batch.rows for share in shares]
        gradients = gradients_of(scaled, [each for each in self._layers if each.requires_grad])
        return pareto_weights(gradients, self._pareto_floors, self._world)
