"""The sparse optimizer of tables that one process holds whole on a CPU."""

import math

import numpy as np
import torch

from rec.columns.jit import FloatsOut, Ints
from rec.embedding import cpu_kernels
from rec.embedding.cpu_tables import CpuTables, aligned_floats
from rec.embedding.tables import Table
from rec.model.optimizer import FusedKernel

_RULES = {
    "exact_sgd": (cpu_kernels.SGD, set[str]()),
    "exact_adagrad": (cpu_kernels.ADAGRAD, {"eps", "weight_decay"}),
    "exact_row_wise_adagrad": (cpu_kernels.ROWWISE_ADAGRAD, {"eps", "weight_decay"}),
    "adam": (cpu_kernels.ADAM, {"eps", "weight_decay", "beta1", "beta2"}),
}
"""By the name of FBGEMM's kernel, the rule that does the same and the options that it knows."""
_DEFAULTS = {"eps": 1e-8, "weight_decay": 0.0, "beta1": 0.9, "beta2": 0.999}


def has_cpu_rule(kernel: FusedKernel) -> bool:
    return kernel.name in _RULES and kernel.options.keys() <= _RULES[kernel.name][1]


def options_of(kernel: FusedKernel) -> dict[str, float]:
    """A kernel's options, with FBGEMM's defaults for those that it leaves out."""
    return _DEFAULTS | dict(kernel.options)


class CpuOptimizer:
    """Updates rows during backward. It has the methods of TorchRec's fused optimizers, and the same state."""

    def __init__(self, kernel: FusedKernel, lookups: CpuTables) -> None:
        self._rule, self._options = _RULES[kernel.name][0], options_of(kernel)
        self.param_groups = [{"lr": 0.0}]
        self._batches = 0
        self.state: dict[str, torch.Tensor] = {}
        """By the names that it has in a checkpoint."""
        self._arrays: dict[str, list[FloatsOut]] = {}
        count = {cpu_kernels.SGD: 0, cpu_kernels.ADAM: 2}.get(self._rule, 1)
        for table in (table for table in lookups.tables if table.trainable):
            arrays = [lookups.weights[table.key].numpy().ravel(), aligned_floats(0), aligned_floats(0)]
            shape = (table.rows,) if self._rule == cpu_kernels.ROWWISE_ADAGRAD else (table.rows, table.width)
            for index in range(1, count + 1):
                name, arrays[index] = f"momentum{index}", aligned_floats(math.prod(shape))
                state = torch.from_numpy(arrays[index].reshape(shape)).fill_(
                    kernel.initial_state.get(name, 0)
                )
                self.state[f"optimizer.{kernel.state_names.get(name, name)}.{table.key}"] = state
            self._arrays[table.name] = arrays
        lookups.update = self._update

    def step(self) -> None:
        """Each update reads the rate by itself."""

    def set_optimizer_step(self, batches: int) -> None:
        """Say how many batches have been learned, which Adam needs to correct the bias of its moments."""
        self._batches = batches

    def _update(self, table: Table, rows: Ints, gradients: FloatsOut) -> None:
        given = self._options
        betas = given["beta1"], given["beta2"]
        options = [self.param_groups[0]["lr"], given["eps"], given["weight_decay"]]
        options += [1 - beta for beta in betas] + [1 / (1 - beta ** (self._batches + 1)) for beta in betas]
        arrays = self._arrays[table.name]
        cpu_kernels.update(self._rule, np.array(options, np.float32), rows, gradients, table.width, *arrays)
