"""Widening a model's layers when its features stay, and some of them gain the flag of a missing number.

Cross layers and gates have an output for each input, so following their inputs alone cannot keep them.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rec.model.layout import Layout
from rec.train.warm_start.layers import BY_COLUMN, MarkedFeatures


class _Flagged(MarkedFeatures):
    """Each new flag is NaN, which shows in every column that it reaches."""

    def __init__(self, layout: Layout, outputs: int, flagged: Collection[str]) -> None:
        super().__init__(layout, outputs, (), "now")
        self._flagged = flagged

    def _vectors(self, feature: str) -> Tensor:
        vectors = super()._vectors(feature)
        if feature in self._flagged:
            vectors[:, -1] = torch.nan
        return vectors


@torch.no_grad()
def widened(
    model: Any, saved: Mapping[str, Tensor], before: Layout, layout: Layout, outputs: int
) -> dict[str, Tensor] | None:
    """All the tensors of a new `model`, which this spoils. None if a shape has changed in another way."""
    names = [name for group in layout.groups.values() for name in group]
    features = _Flagged(layout, outputs, {name for name in names if layout.dim(name) > before.dim(name)})
    of_inputs = _new_inputs(model, features)
    of_groups = [features.flat(group)[0].isnan() for group in layout.groups.values()]
    tensors = {}
    for name, fresh in model.state_dict().items():
        if name not in saved or saved[name].ndim != fresh.ndim:
            return None
        layer = name.rpartition(".")[0]
        is_linear = isinstance(model.get_submodule(layer), nn.Linear)
        places = []
        for axis, (size, former) in enumerate(zip(fresh.shape, saved[name].shape, strict=True)):
            own = [of_inputs[layer]] if layer in of_inputs and axis == int(is_linear) else []
            found = _old_places(own, size, former) or _old_places(of_groups, size, former)
            if len(found) != 1:
                return None
            places.append(torch.tensor(found.pop(), dtype=torch.int64))
        tensors[name] = tensor = fresh.clone()
        if (
            is_linear
        ):  # The old outputs ignore the new inputs. New outputs stay random, so that they can learn.
            tensor[places[0]] = 0
        tensor[torch.meshgrid(places, indexing="ij") if places else ()] = saved[name]
    return tensors


def _new_inputs(model: Any, features: _Flagged) -> dict[str, Tensor]:
    """For each linear layer and norm, which of its inputs come from a new flag."""
    found = {}

    def record(name: str, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        found[name] = args[0].isnan().flatten(0, -2).any(0)
        return torch.zeros_like(output) if isinstance(module, nn.Linear) else args[0].clone()

    for name, module in model.named_modules():
        if isinstance(module, (nn.Linear, *BY_COLUMN)):
            module.register_forward_hook(partial(record, name))
    model.eval().predict(features)
    return found


def _old_places(marks: list[Tensor], size: int, former: int) -> set[tuple[int, ...]]:
    """Where the `former` entries of an axis may now lie, by each of the `marks` of new entries that fits."""
    if size == former:
        return {tuple(range(size))}
    fitting = (is_new for is_new in marks if len(is_new) == size == former + int(is_new.sum()))
    return {tuple((~is_new).nonzero().flatten().tolist()) for is_new in fitting}
