"""Starting ranks on this machine, with torchrun's launcher."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from rec.cli.failure import Failure
from rec.cli.ranks.failure_store import FailureStore
from rec.cli.ranks.signals import STOP_SIGNALS, handling
from rec.runtime.ranks import LOOPBACK, loopback_interface, require_gpus
from rec.runtime.resources import usable_cores


def launch(arguments: Sequence[str], nproc: int, environment: Mapping[str, str]) -> int:
    """Run `rec` with these arguments on `nproc` ranks, and give the job's exit status."""
    require_gpus(nproc, "--nproc")
    store = _loopback_store()
    failures = FailureStore(store)
    relay = _Relay(failures, nproc)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=nproc,
        run_id="rec",
        rdzv_backend="static",
        rdzv_endpoint=f"{LOOPBACK}:{store.port}",
        rdzv_configs={"rank": 0},
        local_addr=LOOPBACK,
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(os.devnull),
        # Left to torch, SIGTERM and Ctrl-C would give the ranks 30 seconds to save.
        signals_to_handle="SIGQUIT",
    )
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // nproc))
    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback_interface())
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        with _environment({**environment, **interfaces, "OMP_NUM_THREADS": threads}):  # noqa: SIM117
            with handling(relay.forward, *STOP_SIGNALS):
                # -P, or a file in the working directory could stand in for a module.
                elastic_launch(config, sys.executable)("-P", "-m", "rec", *arguments)
    except SignalException as stop:
        return 128 + (relay.signal or stop.sigval)
    except ChildFailedError as error:
        for failure in error.failures.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(failure.pid, signal.SIGKILL)  # This ends whatever the rank had started.
        # Failures are listed as they were seen. The launcher itself ended the later ranks.
        rank, first = next(iter(error.failures.items()))
        return failures.status() or _explain(rank, first.exitcode, failures.last_words(rank), relay.signal)
    return 0


class _Relay:
    """Passes a request to stop on to the ranks, which a terminal's signals do not reach."""

    def __init__(self, failures: FailureStore, nproc: int) -> None:
        self._failures, self._nproc = failures, nproc
        self.signal = 0

    def forward(self, number: int, frame: FrameType | None) -> None:
        # As in one process, a second Ctrl-C is the way not to wait for the save.
        if self.signal and not self.signal == number == signal.SIGINT:
            return
        self.signal = number
        if len(pids := self._failures.pids()) < self._nproc:
            raise SignalException("stopped before the ranks had joined", signal.SIGTERM)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def _explain(rank: int, exit_code: int, last_words: str, requested: int) -> int:
    """The job's status when the first rank to end showed no reason."""
    stops = [128 + number for number in STOP_SIGNALS]
    if requested and (exit_code in stops or -exit_code in STOP_SIGNALS):
        return 128 + requested
    if exit_code in stops:
        return Failure(exit_code, f"rank {rank} was stopped by {signal.Signals(exit_code - 128).name}").show()
    if exit_code > 0:
        return Failure(1, last_words or f"rank {rank} exited with status {exit_code}").show()
    names = {number.value: number.name for number in signal.Signals}
    message = f"rank {rank} was killed by {names.get(-exit_code, f'signal {-exit_code}')}"
    if exit_code == -signal.SIGKILL:
        message += "\n  Most likely memory ran out. Lower --nproc, data.batch_size or the size of the tables."
    return Failure(1, message).show()


def _loopback_store() -> dist.TCPStore:
    """A store on loopback, as torch's own listens on every address. The launcher finds it by its port."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """The launcher has no other way to hand its ranks a variable."""
    earlier = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(earlier)
