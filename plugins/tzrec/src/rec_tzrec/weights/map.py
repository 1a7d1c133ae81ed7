"""How a model says which of TorchEasyRec's weights become which of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rec import Job
from rec_tzrec.convert.block import Block
from rec_tzrec.weights.saved import SavedWeights


class Recipe(NamedTuple):
    """One of rec's tensors is `make` of the checkpoint's tensors under `keys`."""

    keys: Sequence[str]
    make: Callable[..., Tensor]


@dataclass
class Plan:
    """All that the maps of one model have said."""

    saved: SavedWeights
    built: dict[str, Tensor]
    """The layers of a new model, under their names in an export."""
    recipes: dict[str, Recipe] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    """The keys that were read, or that have no effect."""
    parts: dict[str, Callable[[Path], None]] = field(default_factory=dict)


@dataclass(frozen=True)
class WeightMap:
    """Each method takes our name first, and then theirs, which is a key without its leading `model.`.

    Both are relative to the map's scope. One of ours that starts with `/` is a whole name of the export's
    layers, such as `/losses.0.scale`. A weight that no call covers, on either side, is an error.
    """

    plan: Plan
    task: Any
    """The job's task, which writes the export."""
    config: Block
    """The config's `model_config`."""
    ours: Any
    """The module in scope. It is None where the model has none."""
    our_scope: str = "model"
    their_scope: str = ""

    @property
    def job(self) -> Job:
        job: Job = self.task.job
        return job

    def under(self, ours: str, theirs: str) -> "WeightMap":
        """The map of one of our modules, and of theirs that corresponds to it."""
        module = self.ours
        for name in filter(None, ours.split(".")):
            module = getattr(module, name) if module is not None else None
        return replace(self, ours=module, our_scope=self._our(ours), their_scope=self._their(theirs))

    def copy(
        self, ours: str, theirs: str | Sequence[str], transform: Callable[..., Tensor] | None = None
    ) -> None:
        """One tensor. `transform` is given a tensor for each of `theirs`. By default, they are joined."""
        keys = [self._their(key) for key in ([theirs] if isinstance(theirs, str) else theirs)]
        self.plan.recipes[self._our(ours)] = Recipe(keys, transform or _joined)
        self.plan.used.update(keys)

    def module(self, ours: str, theirs: str) -> None:
        """Every tensor of our module, from the one of the same name in theirs."""
        inner = self.under(ours, theirs)
        for name in inner.ours.state_dict() if inner.ours is not None else ():
            inner.copy(name, name)

    def mlp(self, ours: str, theirs: str) -> None:
        """The layers of an MLP. In each, the steps that have weights are paired in order."""
        inner = self.under(ours, f"{theirs}.mlp".lstrip("."))
        for index, layer in enumerate(inner.ours if inner.ours is not None else ()):
            steps = [name for name, _ in layer.named_children()]
            inner.under(str(index), f"{index}.perceptron").steps(steps)

    def steps(self, ours: Sequence[str]) -> None:
        """These modules of ours, from the numbered steps of the layer in their scope."""
        # Their numbers skip a norm that is absent, and count the transposes around one.
        numbers = iter(sorted({key.partition(".")[0] for key in self.names()}))
        for place, name in enumerate(ours):
            if self.under(name, "").ours.state_dict():
                self.step(name, next(numbers, str(place)))

    def step(self, ours: str, theirs: str) -> None:
        """One step of an MLP's layer: its linear map, its norm or its activation."""
        for name in self.under(ours, theirs).ours.state_dict():  # Only Dice has a norm within it.
            self.copy(f"{ours}.{name}", f"{theirs}.{name.replace('norm.', 'bn.')}")

    def fill(self, ours: str, value: float) -> None:
        """A tensor that they lack, with this value throughout."""
        built = self.plan.built[self._our(ours)]
        self.copy(ours, [], lambda: torch.full_like(built, value))

    def keep(self, ours: str) -> None:
        """A tensor, or all of a module's, that stays as it is built."""
        for name in _within(self._our(ours), list(self.plan.built)):
            self.copy(f"/{name}", [], self.plan.built[name].clone)

    def drop(self, theirs: str) -> None:
        """A key, or all the keys of a module, that has no effect on any score. It need not exist."""
        self.plan.used.update(_within(self._their(theirs), self.plan.saved.keys))

    def has(self, theirs: str) -> bool:
        """Whether the checkpoint has this key, or a module of this name."""
        return bool(_within(self._their(theirs), self.plan.saved.keys))

    def names(self) -> list[str]:
        """Their keys in this scope."""
        keys = _within(self.their_scope, self.plan.saved.keys)
        return [key.removeprefix(self.their_scope).removeprefix(".") for key in keys]

    def read(self, theirs: str) -> Tensor:
        """One of their tensors, now. Prefer `copy`, which also checks the shape."""
        if (key := self._their(theirs)) not in self.plan.saved.keys:
            raise self.plan.saved.misfit([f"it lacks model.{key}"])
        self.plan.used.add(key)
        return self.plan.saved.read(key)

    def part(self, name: str, write: Callable[[Path], None]) -> None:
        """For a task without a network: what fills the empty folder of one of its saved parts."""
        self.plan.parts[name] = write

    def _our(self, name: str) -> str:
        return name[1:] if name.startswith("/") else f"{self.our_scope}.{name}".strip(".")

    def _their(self, key: str) -> str:
        return f"{self.their_scope}.{key}".strip(".")


def _within(scope: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if not scope or name == scope or name.startswith(f"{scope}.")]


def _joined(*tensors: Tensor) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
