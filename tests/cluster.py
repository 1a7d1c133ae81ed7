"""Real ranks on this machine, started in a fraction of a second each."""

import faulthandler
import inspect
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import tempfile
import time
import traceback
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch


class RankError(Exception):
    """A rank raised, died, or did not finish in time."""


@cache
def preloaded():
    """The multiprocessing context whose processes are forks of one server, which has run preloading.py."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloading"])
    # The server does not take this process's import path.
    path = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)])
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)):
        forkserver.ensure_running()
    return context


def run_on_ranks(count, function, *args, timeout=240, gpus=False):
    """Call `function(*args)` on `count` processes in one process group, and give their results by rank.

    `function` is at the top level of its file. Arguments and results are pickled. With `gpus`, each rank
    has one of its own.
    """
    context = multiprocessing.get_context("spawn") if gpus else preloaded()
    environment = os.environ | {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    if not gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    # pytest names a test module in a way that another process cannot import.
    call = (inspect.getfile(function), function.__name__, pickle.dumps(args))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            context.Process(target=_be_rank, args=(rank, folder, environment, *call)) for rank in range(count)
        ]
        try:
            for process in ranks:
                process.start()
            _wait_for(ranks, folder, timeout)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(count)]


def _wait_for(ranks, folder, timeout):
    deadline = time.monotonic() + timeout
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        if not (ended := wait(list(running), max(0, deadline - time.monotonic()))):
            for rank in running.values():
                os.kill(ranks[rank].pid, signal.SIGUSR1)
            time.sleep(1)
            raise RankError(f"still running after {timeout} s\n{_reports(folder, 'stack')}")
        for rank in map(running.pop, ended):
            ranks[rank].join()
            if status := ranks[rank].exitcode:
                raise RankError(f"rank {rank} ended with status {status}\n{_reports(folder, 'error')}")


def _reports(folder, kind):
    return "\n".join(f"rank {path.stem}: {path.read_text()}" for path in sorted(folder.glob(f"*.{kind}")))


def _be_rank(rank, folder, environment, file, name, args):
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    stack = (folder / f"{rank}.stack").open("w")
    faulthandler.register(signal.SIGUSR1, stack)
    import torch
    import torch.distributed as dist

    try:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=int(environment["WORLD_SIZE"]),
        )
        result = runpy.run_path(file)[name](*pickle.loads(args))
        (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
        dist.all_reduce(torch.zeros(1))  # No rank leaves while another still talks to it.
        dist.destroy_process_group()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        raise SystemExit(1) from None
