"""Tables and layers together: from a batch to each target's outputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from rec.embedding.tables import Block
from rec.embedding.zero_collision import ID_MAPS, IdMaps
from rec.errors import RecError
from rec.model.base import BaseModel
from rec.model.embedded import Embedded
from rec.model.layout import Layout
from rec.model.target import Target
from rec.parsing.batch import Batch

TASK_STATE = ("losses.", "label_scales.")
LAYER_PREFIXES = ("model.", *TASK_STATE, ID_MAPS)
"""How the saved names begin that `load_layer_state` takes."""


class Outputs(NamedTuple):
    """The outputs of a network's layers for one batch."""

    per_target: list[Any]
    """For each target, what its `total_loss` takes."""
    features: Embedded
    """With labels. These two are the arguments of the model's `loss_terms`."""
    predicted: Any


class Network(nn.Module):
    """A model with its embedding tables and targets. Training, evaluation and exports all run this module."""

    head_class: ClassVar[type["Head"] | None] = None

    def __init__(
        self,
        lookups: nn.Module,
        model: BaseModel,
        layout: Layout,
        targets: Sequence[Target],
        device: torch.device,
    ) -> None:
        super().__init__()
        self.lookups = lookups
        self.id_maps = IdMaps(layout.tables, device)
        self.head = (self.head_class or Head)(model, layout, targets, device).to(device)
        self.targets = list(targets)

    def forward(self, batch: Batch) -> Any:
        """`batch` has been through `id_maps`."""
        return self.head(batch, self.lookups(batch))

    def predictions(self, batch: Batch) -> list[Tensor]:
        """Each target's scores."""
        outputs = self(self.id_maps.remap(batch)).per_target
        return [target.predictions(output) for target, output in zip(self.targets, outputs, strict=True)]

    def for_metrics(self, batch: Batch) -> list[Tensor]:
        """What the task's `Measurement` takes for a batch of evaluation rows."""
        return self.predictions(batch)

    def layer_state(self) -> dict[str, Tensor]:
        """The model's weights and buffers, under the names that checkpoints and exports use."""
        return self.head.state_dict()

    def unsaved_task_state(self, saved: Collection[str]) -> set[str]:
        """Earlier releases saved no loss's parameters and no label scale, and used them as they are built."""
        absent = tuple(prefix for prefix in TASK_STATE if not any(name.startswith(prefix) for name in saved))
        return {name for name in self.layer_state() if name.startswith(absent)}

    def load_layer_state(self, tensors: Mapping[str, Tensor], where: str) -> None:
        state = self.layer_state()
        tensors = {name: state[name] for name in self.unsaved_task_state(tensors)} | dict(tensors)
        require_shapes(state, {name: tensor.shape for name, tensor in tensors.items()}, where)
        self.id_maps.load_state(tensors)
        self.head.load_state_dict({name: tensors[name] for name in state})


def require_shapes(tensors: Mapping[str, Any], saved: Mapping[str, Sequence[int] | None], where: str) -> None:
    """Refuse saved weights that do not fit the model, as after an edit to a plugin's code."""
    for name, tensor in tensors.items():
        if name not in saved or (tensor is not None and list(saved[name] or ()) != list(tensor.size())):
            found = f"has shape {list(saved[name] or ())}" if name in saved else "is absent"
            raise RecError(
                f"the model needs {name} with shape {list(tensor.size())}, and the saved one {found}",
                where=where,
                remedy="Use the code that trained these weights, or train in another model_dir.",
            )


class Head(nn.Module):
    """The part of a network that follows the embedding lookups.

    It holds no table, so TorchRec's pipelines do not need to trace it.
    """

    def __init__(
        self, model: BaseModel, layout: Layout, targets: Sequence[Target], device: torch.device
    ) -> None:
        super().__init__()
        self._device_type = device.type
        self.model = model
        self.layout = layout
        self.targets = list(targets)
        # They are keyed by index, since a target's name may hold what a module's may not.
        self.losses = nn.ModuleDict(
            {
                str(index): target.loss
                for index, target in enumerate(targets)
                if isinstance(target.loss, nn.Module)
            }
        )
        self.label_scales = nn.ModuleDict(
            {str(index): target.label_scale for index, target in enumerate(targets) if target.label_scale}
        )
        self.training_dtype: torch.dtype | None = None
        self.on_table_gradient: Callable[[Tensor], Tensor] | None = None
        """Replaces the gradient of looked-up vectors before any table sees it."""

    def forward(self, batch: Batch, pending: Sequence[Any]) -> Outputs:
        looked_up = self.arrived(pending)
        with self.in_training_precision():
            features = Embedded(self.layout, batch, looked_up, self.model)
            predicted = self.model.predict(features)
        outputs = [predicted] if isinstance(predicted, Tensor) else predicted
        if len(outputs) != len(self.targets):
            what = f"predict gave {len(outputs)} outputs for {len(self.targets)} tasks"
            raise RecError(what, where=type(self.model).__name__, remedy="Give a tensor for each, in order.")
        pairs = zip(outputs, self.targets, strict=True)
        checked = [self._checked(each, target, target.size(batch)) for each, target in pairs]
        return Outputs(checked, features.with_labels(), predicted)

    def arrived(self, pending: Sequence[Any]) -> list[Any]:
        looked_up = [each.wait() if hasattr(each, "wait") else each for each in pending]
        if replaced := self.on_table_gradient:
            for tensor in (each for result in looked_up for each in _tensors_of(result)):
                if tensor.requires_grad and tensor.numel():
                    # An output that the model did not read has no gradient.
                    tensor.register_hook(lambda gradient: None if gradient is None else replaced(gradient))
        return looked_up

    def in_training_precision(self) -> torch.autocast:
        dtype = self.training_dtype if self.training else None
        return torch.autocast(self._device_type, dtype, enabled=dtype is not None)

    def _checked(self, outputs: Tensor, target: Target, rows: int) -> Tensor:
        if outputs.ndim == 1:
            outputs = outputs.unsqueeze(1)
        if outputs.shape != (rows, target.loss.outputs):
            raise RecError(
                f"predict gave shape {list(outputs.shape)}, and the loss needs {[rows, target.loss.outputs]}",
                where=type(self.model).__name__,
                remedy="Size the last layer by the constructor's `outputs`.",
            )
        return outputs.float()


def _tensors_of(result: Any) -> list[Tensor]:
    if isinstance(result, Block):
        return [result.vectors, result.first_order]
    return [part.values() for part in (result.values() if isinstance(result, dict) else [result])]
