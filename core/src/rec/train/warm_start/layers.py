"""Which layers still read what they did, once a model's features have changed.

A model does not declare how its layers use its groups. So it is run twice, on the former features and on
the present ones, with values that mark each column by its origin. What reaches a layer then tells where
each of its former inputs now lies.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from rec.model.layout import GroupKind, Layout
from rec.nn.jagged import Jagged

Columns = list[int | None]
"""For each of a layer's inputs, its former place. None for a new one."""

_ROWS = 16
BY_COLUMN = (nn.BatchNorm1d, nn.LayerNorm)


class MarkedFeatures:
    """Stands in for `Embedded`. Only a feature among `kept` has the same values on either `side`."""

    def __init__(self, layout: Layout, outputs: int, kept: Collection[str], side: str) -> None:
        self._layout, self._outputs = layout, outputs
        self._origins = {
            name: name if name in kept else f"{side}/{name}" for name in (*layout.specs, *layout.sequences)
        }

    def __getitem__(self, group: str) -> Tensor:
        names = self._layout.groups[group]
        match self._layout.kinds[group]:
            case GroupKind.FIELDS:
                return torch.stack([self._vectors(name) for name in names], dim=1)
            case GroupKind.FIRST_ORDER:
                marks = [_marks(f"first/{self._origins[name]}", (_ROWS, self._outputs)) for name in names]
                return torch.stack(marks, dim=1)
            case _:
                return self.flat(names)

    def flat(self, features: Sequence[str]) -> Tensor:
        return torch.cat([torch.empty(_ROWS, 0), *map(self._vectors, features)], dim=1)

    def history(self, features: Sequence[str]) -> Jagged:
        return Jagged(self.flat(features), torch.ones(_ROWS, dtype=torch.int64))

    def widths_changed_from(self, before: "MarkedFeatures") -> set[int]:
        """The width and the count of features of each group whose members are not as they were."""
        return {
            width
            for group, names in self._layout.groups.items()
            if self._members(group) != before._members(group)
            for width in (self._layout.width(group), len(names))
        }

    def _members(self, group: str) -> list[tuple[str, int]]:
        return [(self._origins[name], self._layout.dim(name)) for name in self._layout.groups[group]]

    def _vectors(self, feature: str) -> Tensor:
        origin, spec = self._origins[feature], self._layout.specs.get(feature)
        # The flag of a missing number is an input of its own, which only one of the two models may have.
        flags = int(spec is not None and spec.marks_missing)
        numbers = _marks(origin, (_ROWS, self._layout.dim(feature) - flags))
        return torch.cat([numbers, _marks(f"missing/{origin}", (_ROWS, flags))], dim=1)


def layers_of(model: nn.Module) -> dict[str, list[str]]:
    """The names of a model's saved tensors, by the module that holds them."""
    layers = defaultdict(list)
    for name in model.state_dict():
        layers[name.rpartition(".")[0]].append(name)
    return dict(layers)


@torch.no_grad()
def follow_inputs(
    former: Any, before: MarkedFeatures, present: Any, now: MarkedFeatures, saved: Collection[str]
) -> dict[str, Columns | None]:
    """The layers among `saved` that can be kept, each with its columns, or None if it reads the same.

    Both models are spoilt by this.
    """
    old, new = former.state_dict(), present.state_dict()
    alike = {name: value for name, value in old.items() if name in new and new[name].shape == value.shape}
    present.load_state_dict(alike, strict=False)
    layers = layers_of(present)
    seen: dict[str, list[list[Any]]] = defaultdict(list)
    found: dict[str, Columns | None] = {}
    lost = set(layers) - set(saved)

    def record(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        seen[name].append([*args, *kwargs.values()])
        return _marked_output(name, module, seen[name][-1], output)

    def compare(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        inputs, then = [*args, *kwargs.values()], seen[name].pop(0) if seen[name] else None
        if then is not None and _are_equal(then, inputs) and alike.keys() >= set(layers[name]):
            columns = None
        elif not (then and (columns := _columns(module, former.get_submodule(name), then[0], inputs[0]))):
            lost.add(name)
            columns = None
        if found.setdefault(name, columns) != columns:
            lost.add(name)
        return _marked_output(f"fresh/{name}" if name in lost else name, module, inputs, output)

    for model, features, hook in ((former, before, record), (present, now, compare)):
        for name in layers_of(model):
            model.get_submodule(name).register_forward_hook(partial(hook, name), with_kwargs=True)
        outputs = model.eval().predict(features)
        # This reaches layers that only training runs. Terms that need labels or training mode fail here.
        with suppress(Exception):
            model.loss_terms(features, outputs)
    # A layer as wide as a changed group may give an output for each input, as a cross layer or a gate does,
    # and those are now out of order. It is cleared if the next layer reads just what it did.
    widths = now.widths_changed_from(before) - {1}
    for name, following in zip_longest(found, list(found)[1:]):
        is_cleared = following is not None and following not in lost and found[following] is None
        if getattr(present.get_submodule(name), "out_features", None) in widths and not is_cleared:
            lost.add(name)
    # Tensors that no call of their module uses cannot be followed. Single numbers have no order to lose.
    for name in layers.keys() - found.keys():
        if all(new[key].numel() == 1 and key in alike for key in layers[name]):
            found[name] = None
    return {name: columns for name, columns in found.items() if name not in lost}


def rearranged(module: nn.Module, saved: Mapping[str, Tensor], columns: Columns) -> dict[str, Tensor]:
    """A layer's tensors for its present inputs. A linear layer starts by ignoring the new ones."""
    places = [place for place, former in enumerate(columns) if former is not None]
    formers = [former for former in columns if former is not None]
    tensors = dict(saved)
    is_linear = isinstance(module, nn.Linear)
    for name, fresh in module.state_dict().items():
        if name == "weight" if is_linear else fresh.ndim:
            tensors[name] = torch.zeros_like(fresh, device="cpu") if is_linear else fresh.cpu().clone()
            tensors[name][..., places] = saved[name][..., formers]
    return tensors


def _marks(origin: str, shape: Sequence[int]) -> Tensor:
    """Positive, so that they pass a ReLU, and coarse, so that their sums are exact in any order."""
    generator = torch.Generator().manual_seed(zlib.crc32(origin.encode()))
    return torch.randint(1, 17, tuple(shape), generator=generator) / 16


def _marked_output(origin: str, module: nn.Module, inputs: list[Any], output: Any) -> Any:
    if isinstance(module, nn.Linear):
        return _marks(f"layer/{origin}", output.shape)
    return inputs[0].clone() if isinstance(module, BY_COLUMN) else output


def _are_equal(then: Any, now: Any) -> bool:
    if isinstance(then, Tensor) and isinstance(now, Tensor):
        return torch.equal(then, now)
    if isinstance(then, Jagged) and isinstance(now, Jagged):
        return torch.equal(then.values, now.values)
    if isinstance(then, list | tuple) and isinstance(now, list | tuple):
        return len(then) == len(now) and all(map(_are_equal, then, now))
    return isinstance(then, int | float | str | None) and then == now


def _columns(module: nn.Module, former: nn.Module, then: Any, now: Any) -> Columns | None:
    if isinstance(module, nn.Linear):
        if module.out_features != former.out_features:
            return None
    elif not isinstance(module, BY_COLUMN) or now.ndim != 2:
        return None
    places = defaultdict(list)
    for place, column in enumerate(then.flatten(0, -2).T.tolist()):
        places[tuple(column)].append(place)
    candidates = [places[tuple(column)] for column in now.flatten(0, -2).T.tolist()]
    columns: Columns = [each.pop(0) if each else None for each in candidates]
    return columns if any(place is not None for place in columns) else None
