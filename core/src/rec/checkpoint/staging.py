"""A copy of a rank's tensors in host memory, from which a checkpoint is written while training goes on."""

import io
import mmap
import socket
from contextlib import suppress
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from rec.errors import explain_failed_allocation
from rec.runtime.resources import free_memory
from rec.runtime.world import World

_SPARE_BYTES = 1 << 30
"""Copies take at most half of the free memory beyond this, since steps and evaluations need some too."""
_MAPPED_BYTES = 1 << 20
_MADV_WIPEONFORK = 18


class StagedTensors(dcp.DefaultSavePlanner):
    """Stands in for the library's planner, and gives its writer copies in place of the live tensors."""

    def __init__(self, tensors: dict[str, Any], world: World) -> None:
        super().__init__()
        super().set_up_planner(tensors, is_coordinator=world.is_leader)
        self._own_plan = super().create_local_plan()
        self._data: dict[MetadataIndex, Tensor | io.BytesIO] = {}
        for item in self._own_plan.items:
            self._data[item.index] = super().resolve_data(item)
        self.state_dict = {}
        self._is_cancelled = False

    def copy(self, world: World) -> bool:
        """Make the copies, if every machine has room for them. Gives whether all ranks have."""
        tensors = {index: each.detach() for index, each in self._data.items() if isinstance(each, Tensor)}
        size, host = sum(each.nbytes for each in tensors.values()), socket.gethostname()
        needed = sum(other for its_host, other in world.gather((host, size)) if its_host == host)
        if not all(world.gather(needed <= (free_memory() - _SPARE_BYTES) // 2)):
            return False
        is_copied = True
        try:
            self._data |= {index: _empty_like(each).copy_(each) for index, each in tensors.items()}
        except (MemoryError, OSError, RuntimeError) as error:  # A limit such as `ulimit -v` shows only now.
            if not explain_failed_allocation(error):
                raise
            is_copied = False
        return all(world.gather(is_copied))

    def cancel(self) -> None:
        """Make the write fail before its next tensor."""
        self._is_cancelled = True

    def release(self) -> None:
        self._data = {}

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """That has been done, with the live tensors."""

    def create_local_plan(self) -> dcp.SavePlan:
        return self._own_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        if self._is_cancelled:
            raise InterruptedError("the save was cancelled")
        return self._data.pop(write_item.index)  # Each copy is freed as soon as it is written.


def _empty_like(tensor: Tensor) -> Tensor:
    if tensor.nbytes < _MAPPED_BYTES:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    # Huge pages fill several times faster, and a forked loader worker must not keep the copy alive.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with suppress(OSError):
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
