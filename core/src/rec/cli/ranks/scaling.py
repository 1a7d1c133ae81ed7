"""`--nproc`: whether this process works alone, starts ranks, or is one."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from rec.cli.ranks.signals import exit_now, stopped_unsaved, unwinding_on_sigterm
from rec.errors import RecError
from rec.runtime.watchdog import watched
from rec.runtime.world import is_launched

Nproc = Annotated[
    int, typer.Option(min=1, metavar="N", help="Processes to start on this machine. With GPUs, one for each.")
]

_LAUNCHER_PID = "REC_LAUNCHER_PID"
_PR_SET_PDEATHSIG = 1


@contextmanager
def on_ranks(context: typer.Context, nproc: int) -> Iterator[bool]:
    """Run the block on every rank, telling it whether it is the one that prints.

    A launcher never enters the block: it has its ranks run the same command line, and exits as they do.
    """
    if not is_launched() and nproc == 1:
        with unwinding_on_sigterm(), watched(_give_up):
            yield True
        return
    # torch reads this as it loads. Its C++ warnings would repeat each failure on every rank.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if not is_launched():
        from rec.cli.ranks.launcher import launch

        raise typer.Exit(launch(context.obj, nproc, {_LAUNCHER_PID: str(os.getpid())}))
    launcher = os.environ.pop(_LAUNCHER_PID, None)
    if launcher or "TORCHELASTIC_RUN_ID" in os.environ:
        _die_with(int(launcher or os.getppid()))
    # Until the ranks have joined there is nothing to save, and they wait where Python sees no signal.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from rec.cli.ranks.rank import as_rank

    with as_rank(own_launcher=bool(launcher)) as world:
        if nproc > 1 and not launcher:
            raise RecError(
                "this process is already a rank, since MASTER_ADDR and WORLD_SIZE are set",
                where="--nproc",
                remedy="Under torchrun, leave it out and use --nproc-per-node.",
            )
        yield world.is_leader


def _give_up(number: int, reason: str) -> None:
    exit_now(stopped_unsaved(number, f"the command was {reason}").show())


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # It died before we asked.
        sys.exit(1)
