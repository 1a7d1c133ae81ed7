"""A copy of a rank's tensors in host memory, from which a checkpoint is written while training goes on."""

import io
import mmap
import os
import socket
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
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
_TOUCHED_AT_ONCE = 16 << 20
_MADV_WIPEONFORK = 18


class Reserve:
    """Memory for the large copies, taken a little early. Its first use can take far longer than a copy."""

    def __init__(self, sizes: list[int]) -> None:
        self._blocks: dict[int, list[mmap.mmap]] = {}
        self.is_wanted = True
        if sum(sizes) * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= _room():
            with suppress(OSError):
                for size in sizes:
                    self._blocks.setdefault(size, []).append(_mapped(size))
        self.size = sum(size * len(blocks) for size, blocks in self._blocks.items())

    def touch(self) -> None:
        """Make the system provide each page, until `is_wanted` is cleared. It must end before any `take`."""
        for block in chain.from_iterable(self._blocks.values()):
            for start in range(0, len(block), _TOUCHED_AT_ONCE):
                if not self.is_wanted:
                    return
                np.frombuffer(block, np.uint8)[start : start + _TOUCHED_AT_ONCE : mmap.PAGESIZE] = 0

    def take(self, like: Tensor) -> Tensor:
        """An empty tensor, whose memory goes back to the system when it is freed."""
        if like.nbytes < _MAPPED_BYTES:
            return torch.empty(like.shape, dtype=like.dtype)
        block = blocks.pop() if (blocks := self._blocks.get(like.nbytes)) else _mapped(like.nbytes)
        return torch.frombuffer(block, dtype=like.dtype).view(like.shape)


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

    @property
    def large_sizes(self) -> list[int]:
        """The bytes of each tensor that is worth a `Reserve`."""
        sizes = (each.nbytes for each in self._data.values() if isinstance(each, Tensor))
        return [size for size in sizes if size >= _MAPPED_BYTES]

    def copy(self, reserve: Reserve, world: World) -> bool:
        """Make the copies, if every machine has room for them. Gives whether all ranks have."""
        tensors = {index: each.detach() for index, each in self._data.items() if isinstance(each, Tensor)}
        size, host = sum(each.nbytes for each in tensors.values()) - reserve.size, socket.gethostname()
        needed = sum(other for its_host, other in world.gather((host, size)) if its_host == host)
        if not all(world.gather(needed <= _room())):
            return False
        is_copied = True
        try:
            self._data |= {index: reserve.take(each).copy_(each) for index, each in tensors.items()}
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


def _room() -> int:
    return (free_memory() - _SPARE_BYTES) // 2


def _mapped(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Huge pages fill several times faster, and a forked loader worker must not keep the copy alive.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with suppress(OSError):
            memory.madvise(advice)
    return memory
