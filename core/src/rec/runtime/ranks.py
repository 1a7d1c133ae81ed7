"""Joining the process group, as one rank of many or alone."""

import itertools
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from rec.errors import RecError
from rec.runtime.world import World, is_launched

LOOPBACK = "127.0.0.1"

PATIENCE = timedelta(days=20)
"""How long a rank waits for another, which may be fitting or exporting. A dead one is noticed by its
closed connections, not by this. It is about the most that 32 bits of milliseconds hold."""
_NCCL_PATIENCE = timedelta(minutes=30)
"""NCCL may never notice a dead peer, and the long waits all go through gloo."""

_TORCHREC_WARNINGS = "Please use DTensor instead|`broadcast_buffers` is deprecated"
"""A sharded model raises these because of how TorchRec calls torch, so no user can act on them."""

_joins = itertools.count()


def local_device() -> torch.device:
    """This rank's GPU where there is one, else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    require_gpus(index + 1, "torchrun --nproc-per-node")
    return torch.device("cuda", index)


def require_gpus(ranks: int, setting: str) -> None:
    """On a machine with GPUs, each rank needs its own."""
    if torch.cuda.is_available() and ranks > (gpus := torch.cuda.device_count()):
        raise RecError(
            f"{ranks} ranks need a GPU each, and this machine has {gpus}",
            where=setting,
            remedy=f"Use at most {gpus}. To stay on the CPU, set CUDA_VISIBLE_DEVICES to nothing.",
        )


def loopback_interface() -> str:
    return socket.if_indextoname(1)


def launcher_store() -> dist.Store:
    """The store that the environment names."""
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store


def join(store: dist.Store) -> None:
    """Form the default group with the other ranks that the launcher started."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group(
        _backend(),
        # A later group, or a restarted rank, must not find the addresses of an earlier one.
        store=dist.PrefixStore(f"rec/attempt{attempt}/group{next(_joins)}", store),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=_NCCL_PATIENCE if torch.cuda.is_available() else PATIENCE,
    )


@contextmanager
def joined_world() -> Iterator[World]:
    """Join the ranks for the length of a block. A lone process forms a group too, to run the same code."""
    backend = _backend()
    excepthook = sys.excepthook  # torch wraps it with each group that it makes.
    ours = not dist.is_initialized()
    if ours and is_launched():
        join(launcher_store())
    elif ours:
        with _on_loopback():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    size = dist.get_world_size()
    try:
        group = dist.new_group(backend="gloo", timeout=PATIENCE) if size > 1 else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _TORCHREC_WARNINGS, FutureWarning)
            yield World(dist.get_rank(), size, group)
    finally:
        if ours:
            dist.destroy_process_group()
            sys.excepthook = excepthook


@contextmanager
def second_world(world: World) -> Iterator[World]:
    """The same ranks in a group of their own, for a thread whose messages must not mix with the others."""
    if world.size == 1:
        yield world
        return
    group = dist.new_group(backend="gloo", timeout=PATIENCE)
    try:
        yield World(world.rank, world.size, group)
    finally:
        dist.destroy_process_group(group)


def _backend() -> str:
    """The backend's name. This also makes this rank's GPU the current one, which is the one NCCL uses."""
    if (device := local_device()).type == "cpu":
        return "gloo"
    torch.cuda.set_device(device)
    return "cpu:gloo,cuda:nccl"


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Gloo listens even when alone, and by default on the address of the host's name.

    torch passes no options to gloo, so a variable is set while the group is formed, and then removed.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]
