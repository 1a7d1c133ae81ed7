"""The job's two optimizers, applied to layers, replicated tables and fused tables."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rec.job.training import TrainConfig
from rec.model.lookups import Lookups
from rec.model.optimizer import BaseOptimizer, FusedKernel
from rec.model.tables import Table
from rec.train.sharding import fill_rows, local_shards

_SCALER = "loss.scaler."


class Optimizers:
    """State is named `optimizer.<state>.<parameter>`, whichever kernel holds it."""

    def __init__(self, train: TrainConfig, head: nn.Module, lookups: Lookups, device: torch.device) -> None:
        dense: BaseOptimizer = train.dense_optimizer.component(train.dense_optimizer)
        sparse: BaseOptimizer = train.sparse_optimizer.component(train.sparse_optimizer)
        self._kernel = sparse.fused() or FusedKernel("none")
        self._initial_state = {
            self._kernel.state_names[name]: value for name, value in self._kernel.initial_state.items()
        }
        self.scaler = torch.amp.GradScaler(device.type, enabled=train.mixed_precision == "fp16")

        sharded = list(lookups.shardable().values())
        self._fused: list[Any] = [collection.fused_optimizer for collection in sharded]
        self.fused_state: dict[str, Any] = {}
        replicated: dict[str, nn.Parameter] = {}
        for table, collection, weight in lookups.places():
            if collection in sharded:
                self._adopt_fused_state(table.key, collection.fused_optimizer, weight)
            elif table.trainable:
                replicated[table.key] = collection.get_parameter(weight)

        layers = {name: value for name, value in head.named_parameters() if value.requires_grad}
        self._parameters = layers | replicated
        self._of_layers = [dense.build(list(layers.values()))] if layers else []
        self._of_tables = [sparse.build(list(replicated.values()))] if replicated else []
        self._unfused = self._of_layers + self._of_tables
        self.set_rates({name: config.lr for name, config in train.optimizers.items()})

    def set_rates(self, rates: dict[str, float]) -> None:
        self.learning_rates = rates
        for name, optimizers in (("dense", self._of_layers), ("sparse", self._of_tables + self._fused)):
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = rates[name]
        for optimizer in self._fused:
            optimizer.step()  # A fused optimizer's step only passes the rate on to its kernel.

    def step_tables(self) -> None:
        """Do for replicated tables what backward has done for fused ones."""
        for optimizer in self._of_tables:
            optimizer.step()
            optimizer.zero_grad()

    def step_layers(self, max_norm: float | None) -> None:
        for optimizer in self._of_layers:
            self.scaler.unscale_(optimizer)
            if max_norm:
                nn.utils.clip_grad_norm_(_parameters_of(optimizer), max_norm)
            self.scaler.step(optimizer)
            self.scaler.update()
            optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        names: dict[Any, str] = {parameter: name for name, parameter in self._parameters.items()}
        unfused = {
            f"optimizer.{key}.{names[parameter]}": value
            for optimizer in self._unfused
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
        for optimizer in self._unfused:
            state = {
                # A table that was fused has no count of its own.
                index: {"step": torch.tensor(float(step))} | by_parameter[parameter]
                for index, parameter in enumerate(_parameters_of(optimizer))
                if parameter in by_parameter
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        for fused in self._fused:
            fused.set_optimizer_step(step)

    def _adopt_fused_state(self, table: str, optimizer: Any, weight: str) -> None:
        # A rank that holds no shard of the table has no entry for it.
        for key, value in optimizer.state_dict()["state"].get(weight, {}).items():
            name = key.rpartition(".")[2]
            self.fused_state[f"optimizer.{self._kernel.state_names.get(name, name)}.{table}"] = value
            if initial := self._kernel.initial_state.get(name):
                for shard, _ in local_shards(value):
                    shard.fill_(initial)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
