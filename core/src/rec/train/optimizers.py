"""The job's two optimizers, applied to layers, replicated tables and fused tables."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rec.model.lookups import Lookups
from rec.model.optimizer import BaseOptimizer, FusedKernel
from rec.model.tables import Table
from rec.train.sharding import fill_rows, local_shards


class Optimizers:
    """State is named `optimizer.<state>.<parameter>`, whichever kernel holds it."""

    def __init__(
        self,
        head: nn.Module,
        lookups: Lookups,
        dense: BaseOptimizer,
        sparse: BaseOptimizer,
        kernel: FusedKernel | None,
    ) -> None:
        sharded = list(lookups.shardable().values())
        self._fused: list[Any] = [collection.fused_optimizer for collection in sharded]
        described = sparse.fused()
        self._initial_state = (
            {described.state_names[name]: value for name, value in described.initial_state.items()}
            if described
            else {}
        )
        self.fused_state: dict[str, Any] = {}
        replicated: dict[str, nn.Parameter] = {}
        for table, collection, weight in lookups.places():
            if not table.trainable:
                continue
            if collection not in sharded:
                replicated[table.key] = collection.get_parameter(weight)
            elif kernel:
                self._adopt_fused_state(table.key, collection.fused_optimizer, weight, kernel)

        layers = {name: value for name, value in head.named_parameters() if value.requires_grad}
        self._parameters = layers | replicated
        self._unfused = [
            optimizer.build(list(parameters.values()))
            for optimizer, parameters in [(dense, layers), (sparse, replicated)]
            if parameters
        ]
        self.learning_rates = {"dense": dense.config.lr, "sparse": sparse.config.lr}
        for optimizer in self._fused:
            for group in optimizer.param_groups:
                group["lr"] = sparse.config.lr
            optimizer.step()  # A fused optimizer's step only passes the rate on to its kernel.

    def step(self) -> None:
        for optimizer in self._unfused:
            optimizer.step()
            optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        names: dict[Any, str] = {parameter: name for name, parameter in self._parameters.items()}
        return self.fused_state | {
            f"optimizer.{key}.{names[parameter]}": value
            for optimizer in self._unfused
            for parameter, state in optimizer.state.items()
            for key, value in state.items()
        }

    def reset_rows(self, table: Table, rows: torch.Tensor) -> None:
        for key, value in self.state().items():
            _, state_name, parameter = key.split(".", 2)
            if parameter == table.key and hasattr(value, "size") and tuple(value.size()[:1]) == (table.rows,):
                fill_rows(value, rows, self._initial_state.get(state_name, 0.0))

    def holds_unfused(self, key: str) -> bool:
        """Whether a saved state is one for `load_unfused`. Fused state is loaded in place."""
        return key.startswith("optimizer.") and key.split(".", 2)[2] in self._parameters

    def load_unfused(self, saved: Mapping[str, Any], step: int) -> None:
        """torch creates most state at the first step, so there is nothing to load into before it."""
        by_parameter: dict[nn.Parameter, dict[str, Any]] = {}
        for key, value in saved.items():
            _, state_name, parameter = key.split(".", 2)
            by_parameter.setdefault(self._parameters[parameter], {})[state_name] = value
        for optimizer in self._unfused:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {
                # A table that was fused has no count of its own.
                index: {"step": torch.tensor(float(step))} | by_parameter[parameter]
                for index, parameter in enumerate(parameters)
                if parameter in by_parameter
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        for fused in self._fused:
            fused.set_optimizer_step(step)

    def _adopt_fused_state(self, table: str, optimizer: Any, weight: str, kernel: FusedKernel) -> None:
        # A rank that holds no shard of the table has no entry for it.
        for key, value in optimizer.state_dict()["state"].get(weight, {}).items():
            name = key.rpartition(".")[2]
            self.fused_state[f"optimizer.{kernel.state_names.get(name, name)}.{table}"] = value
            if initial := kernel.initial_state.get(name):
                for shard, _ in local_shards(value):
                    shard.fill_(initial)
