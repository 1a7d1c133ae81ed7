"""The job's optimizers, applied to layers, replicated tables and fused tables."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from rec.checkpoint.state import RunState
from rec.embedding.cpu_tables import CpuTables
from rec.embedding.tables import Table
from rec.errors import RecError
from rec.job.training import TrainConfig, group_name
from rec.model.optimizer import BaseOptimizer, FusedKernel, optimizer_state
from rec.model.schedule import BaseLR
from rec.train.cpu_optimizer import CpuOptimizer
from rec.train.row_updates import RowUpdates, needs_row_updates
from rec.train.sharding import fill_rows, local_shards, set_step_counter

if TYPE_CHECKING:
    from rec.embedding.lookups import Lookups

_SCALER = "loss.scaler."


class Optimizers:
    """State is named `optimizer.<state>.<parameter>`, whichever kernel holds it."""

    def __init__(
        self, train: TrainConfig, head: nn.Module, lookups: "Lookups | CpuTables", device: torch.device
    ) -> None:
        self._kinds: dict[str, BaseOptimizer] = {
            name: config.component(config) for name, config in train.optimizers.items()
        }
        sparse = self._kinds["sparse"]
        kernel = sparse.fused()
        self._kernel = kernel or FusedKernel("none")
        self._could_fuse = kernel is not None and kernel.runs_on(device.type)
        self._initial_state = _initial_state(sparse)
        self._batches_per_step = train.gradient_accumulation_steps
        self.scaler = torch.amp.GradScaler(device.type, enabled=train.mixed_precision == "fp16")

        self._batches_done = 0
        self._fused: list[Any] = []
        self._row_updates: RowUpdates | None = None
        self.fused_state: dict[str, Any] = {}
        replicated: dict[str, nn.Parameter] = {}
        if isinstance(lookups, CpuTables):
            self._fused.append(own := CpuOptimizer(self._kernel, lookups))
            self.fused_state = own.state
        else:
            replicated = self._adopt_tables(lookups, device)

        groups = group_parameters(train, head) | {"sparse": replicated}
        self._parameters = {name: value for group in groups.values() for name, value in group.items()}
        self._unfused = {
            name: self._kinds[name].build(list(group.values())) for name, group in groups.items() if group
        }
        self._layers = _Together([each for name, each in self._unfused.items() if name != "sparse"])
        self.set_rates({name: config.lr for name, config in train.optimizers.items()})

    def set_rates(self, rates: dict[str, float]) -> None:
        self.learning_rates = rates
        for name, optimizer in [*self._unfused.items(), *(("sparse", fused) for fused in self._fused)]:
            for group in optimizer.param_groups:
                group["lr"] = rates[name]
        for fused in self._fused:
            fused.step()  # A fused optimizer's step only passes the rate on to its kernel.

    def begin_batch(self) -> None:
        """Take back whatever an evaluation has added to the kernels' counts of batches."""
        self._count_batches(self._batches_done)

    def step_tables(self, *, ends_step: bool) -> None:
        """Replicated tables step as fused ones do. With no kernel to match, they accumulate like layers."""
        if (optimizer := self._unfused.get("sparse")) and (ends_step or self._could_fuse):
            optimizer.step()
            optimizer.zero_grad()
        # An epoch's last step may be short. It counts as a whole one, as it does when a run resumes.
        done = self._batches_done + 1
        self._count_batches(done + -done % self._batches_per_step if ends_step else done)

    def step_layers(self, max_norm: float | None) -> None:
        layers: Any = self._layers
        if layers.param_groups:
            self.scaler.unscale_(layers)
            if max_norm:
                nn.utils.clip_grad_norm_(_parameters_of(layers), max_norm)
            self.scaler.step(layers)
            self.scaler.update()
            layers.zero_grad()

    def state(self) -> dict[str, Any]:
        names: dict[Any, str] = {parameter: name for name, parameter in self._parameters.items()}
        unfused = {
            f"optimizer.{key}.{names[parameter]}": value
            for optimizer in self._unfused.values()
            for parameter, state in optimizer.state.items()
            for key, value in state.items()
        }
        scaler = self.scaler.state_dict()
        return (
            self.fused_state
            | unfused
            | {
                f"{_SCALER}{key}": torch.tensor(scaler[key])
                for key in scaler.keys() & {"scale", "_growth_tracker"}
            }
        )

    def reset_rows(self, table: Table, rows: torch.Tensor) -> None:
        for key, value in self.state().items():
            _, state_name, parameter = key.split(".", 2)
            if parameter == table.key and hasattr(value, "size") and tuple(value.size()[:1]) == (table.rows,):
                fill_rows(value, rows, self._initial_state.get(state_name, 0.0))

    def holds_unfused(self, key: str) -> bool:
        """Whether a saved state is one for `load_unfused`. Fused state is loaded in place."""
        return key.startswith(_SCALER) or (
            key.startswith("optimizer.") and key.split(".", 2)[2] in self._parameters
        )

    def load_unfused(self, saved: Mapping[str, Any], step: int) -> None:
        """torch creates most state at the first step, so there is nothing to load into before it."""
        by_parameter: dict[nn.Parameter, dict[str, Any]] = {}
        for key, value in saved.items():
            _, state_name, parameter = key.split(".", 2)
            if key.startswith(_SCALER):
                self.scaler.load_state_dict(self.scaler.state_dict() | {parameter: value.item()})
            else:
                by_parameter.setdefault(self._parameters[parameter], {})[state_name] = value
        for name, optimizer in self._unfused.items():
            state = {
                # A table that was fused has no count of its own.
                index: {"step": torch.tensor(float(step))} | by_parameter[parameter]
                for index, parameter in enumerate(_parameters_of(optimizer))
                if parameter in by_parameter
            }
            needed = optimizer_state(self._kinds[name], steps=1).keys()
            if lacking := {key for own in state.values() for key in needed - own.keys()}:
                kind = self._kinds[name].config.type
                raise RecError(
                    f"{kind} now needs {', '.join(sorted(lacking))}, which this run has not kept",
                    where="train",
                    remedy="Undo the change to its options, or train in another model_dir.",
                )
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self._count_batches(step * self._batches_per_step)

    def _count_batches(self, done: int) -> None:
        """Tell the kernels how many batches they have learned, for Adam's correction of its bias."""
        self._batches_done = done
        for fused in self._fused:
            if isinstance(fused, CpuOptimizer):
                fused.set_optimizer_step(done)
            else:
                set_step_counter(fused, done)
        if self._row_updates:
            self._row_updates.batches_done = done

    def _adopt_tables(self, lookups: "Lookups", device: torch.device) -> dict[str, nn.Parameter]:
        """Take the optimizers and states of the sharded tables, and give the weights of the others."""
        sharded, replicated = list(lookups.shardable().values()), {}
        self._fused = [collection.fused_optimizer for collection in sharded]
        if self._could_fuse and needs_row_updates(self._kernel, device.type):
            self._row_updates = RowUpdates(self._kernel, self._fused)
        for table, collection, weight in lookups.places():
            if collection in sharded:
                self._adopt_fused_state(table.key, collection, weight)
            elif table.trainable:
                replicated[table.key] = collection.get_parameter(weight)
        return replicated

    def _adopt_fused_state(self, table: str, collection: Any, weight: str) -> None:
        # A rank that holds no shard of the table has no entry for it.
        kept = collection.fused_optimizer.state_dict()["state"].get(weight, {})
        states = {key.rpartition(".")[2]: value for key, value in kept.items()}
        if self._row_updates:
            states = self._row_updates.adopt(collection.state_dict()[weight], states)
        for name, value in states.items():
            self.fused_state[f"optimizer.{self._kernel.state_names.get(name, name)}.{table}"] = value
            if initial := self._kernel.initial_state.get(name):
                for shard, _ in local_shards(value):
                    shard.fill_(initial)


class _Together:
    """Optimizers that share one gradient norm, and that all skip a step in which fp16 overflowed."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        # Fused optimizers skip a step on the device, so the scaler need not wait to learn of an overflow.
        self._step_supports_amp_scaling = all(
            getattr(optimizer, "_step_supports_amp_scaling", False) for optimizer in optimizers
        )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self._optimizers:
            vars(optimizer)["found_inf"] = getattr(self, "found_inf", None)  # The scaler sets it.
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()


def _initial_state(optimizer: BaseOptimizer) -> dict[str, float]:
    """The value at which a table's states start, where that may not be zero."""
    if kernel := optimizer.fused():
        return {kernel.state_names[name]: value for name, value in kernel.initial_state.items()}
    fresh = optimizer_state(optimizer, steps=0)
    return {name: float(state.max()) for name, state in fresh.items() if torch.is_tensor(state)}


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def learning_rate(optimizer: Any, state: RunState, higher_is_better: Mapping[str, bool]) -> float:
    """The rate of the step after `state`, for the config of an optimizer."""
    if not (config := optimizer.schedule):
        return float(optimizer.lr)
    time = state.epochs_done if config.by_epoch else state.step
    if time < config.warmup:
        first = optimizer.lr / (config.warmup + 1) if config.warmup_lr is None else config.warmup_lr
        return float(first + (optimizer.lr - first) * time / config.warmup)
    schedule: BaseLR = config.component(config, optimizer.lr)
    scores = []
    if metric := schedule.metric:
        sign = 1 if higher_is_better[metric] else -1
        scores = [
            sign * reading.value
            for reading in state.readings.get(metric, ())
            if (reading.epoch if config.by_epoch else reading.step) > config.warmup
        ]
    rate = schedule.rate(time - config.warmup, scores)
    if not 0 <= rate < math.inf:
        raise RecError(f"the schedule {config.type} gave a rate of {rate}", where=f"step {state.step + 1}")
    return rate


def group_parameters(train: TrainConfig, head: nn.Module) -> dict[str, dict[str, nn.Parameter]]:
    """The parameters of each optimizer in `train.optimizers` that trains layers."""
    left = {name: value for name, value in head.named_parameters() if value.requires_grad}
    groups = {}
    for index, group in enumerate(train.parameter_groups):
        names = [name for name in left if re.search(group.pattern, name)]
        if not names:
            raise RecError(
                f"{group.pattern!r} matches no parameter{' that earlier groups leave' if index else ''}",
                where=f"train.parameter_groups.{index}.pattern",
                remedy=f"Match some of: {', '.join(left)}." if left else "Remove this group.",
            )
        groups[group_name(index)] = {name: left.pop(name) for name in names}
    return groups | {"dense": left}
