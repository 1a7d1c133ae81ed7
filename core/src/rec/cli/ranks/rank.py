"""Running a command as one rank of many. Of all the ranks' errors, only the first is shown."""

import logging
import os
import re
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch.distributed as dist
import typer

from rec.cli.failure import Failure
from rec.cli.ranks.failure_store import FailureStore
from rec.cli.ranks.signals import (
    STOP_SIGNALS,
    Terminated,
    exit_now,
    handling,
    stopped_unsaved,
    unwinding_on_sigterm,
)
from rec.errors import Stopped
from rec.runtime.ranks import join, joined_world, launcher_store
from rec.runtime.watchdog import watched
from rec.runtime.world import World

_LOST_PEER = re.compile(r"gloo/transport|Connection closed by peer|ncclRemoteError|DistNetworkError")
_SECONDS_FOR_CAUSE = 2


@contextmanager
def as_rank(*, own_launcher: bool) -> Iterator[World]:
    """Join the others for the whole command, so that none sees this rank leave before it has said why."""
    store, rank = launcher_store(), int(os.environ["RANK"])
    failures = FailureStore(store)
    if rank:
        logging.getLogger("rec").setLevel(logging.ERROR)
        # What a reader or a writer meets, such as an outage, is this rank's alone.
        logging.getLogger("rec.io").setLevel(logging.WARNING)
    status = 0
    try:
        join(store)
        with joined_world() as world:
            world.from_leader(failures.clear)
            with (
                unwinding_on_sigterm(),
                handling(signal.default_int_handler, signal.SIGINT),
                watched(
                    partial(_give_up, failures, rank, own_launcher),
                    partial(failures.exchange, rank, world.size),
                ),
            ):
                failures.sign_in(os.getpid())
                try:
                    yield world
                except Stopped as stop:
                    status = 128 + stop.signal
                # A launcher ends all ranks once one exits with a status, and rank 0 may have more to write.
                with handling(lambda *_: None, *STOP_SIGNALS if status else ()):
                    world.gather(None)
    except KeyboardInterrupt:
        exit_now(128 + signal.SIGINT)
    except Terminated:
        exit_now(128 + signal.SIGTERM)
    except BaseException as error:
        exit_now(_report(failures, rank, error, own_launcher))
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    dist.destroy_process_group()
    if status:
        raise typer.Exit(status)


def _give_up(failures: FailureStore, rank: int, own_launcher: bool, number: int, reason: str) -> None:
    reason = reason if reason.startswith("rank ") else f"rank {rank} was {reason}"
    status = failures.report(stopped_unsaved(number, reason))
    # torch would wait 30 seconds for a frozen rank. Only our own launcher's ranks are all on this machine.
    for pid in set(failures.pids() if own_launcher else ()) - {os.getpid()}:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    exit_now(status)


def _report(failures: FailureStore, rank: int, error: BaseException, own_launcher: bool) -> int:
    if not _LOST_PEER.search("".join(traceback.format_exception(error))):
        return failures.report(Failure.of_rank(rank, error))
    # Most likely another rank's failure caused this error, and that one should be shown.
    if status := failures.status(wait=_SECONDS_FOR_CAUSE):
        return status
    detail = str(error).strip().partition("\n")[0]
    if own_launcher:  # It knows how each rank ended.
        failures.leave_last_words(rank, f"rank {rank} lost contact with another rank\n  {detail}")
        return 1
    message = f"rank {rank} lost contact with another rank, whose log has the cause\n  {detail}"
    return failures.report(Failure(1, message))
