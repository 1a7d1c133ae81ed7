"""Joining the process group, as one rank of many or alone."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from rec.world import World


def local_device() -> torch.device:
    """This rank's GPU where there is one, else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


@contextmanager
def joined_world() -> Iterator[World]:
    """One process forms a group too, so that it takes the same path as many."""
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    excepthook = sys.excepthook  # torch wraps it with each group that it makes.
    ours = not dist.is_initialized()
    if ours and "MASTER_ADDR" in os.environ and "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    elif ours:
        with _gloo_on_loopback():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    size = dist.get_world_size()
    try:
        yield World(dist.get_rank(), size, dist.new_group(backend="gloo") if size > 1 else None)
    finally:
        if ours:
            dist.destroy_process_group()
            sys.excepthook = excepthook


@contextmanager
def _gloo_on_loopback() -> Iterator[None]:
    """Gloo listens even when alone, and by default on the address of the host's name."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]
