"""Several processes that serve on one port, and the one that watches over them."""

import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import rec
from rec_serve.metrics import Metrics

logger = logging.getLogger("rec.serve")

Work = Callable[[Metrics, Callable[[str], None]], None]
"""Serves until a signal comes. Once its model is loaded, it calls the function with the model's name."""

_SECONDS_TO_STOP = 45
_SECONDS_BEFORE_RESTART = 1


class Workers:
    """They are forked before any model is loaded, since the threads that loading starts would not survive."""

    def __init__(self, work: Work, folder: Path) -> None:
        self._work, self._folder = work, folder
        self._running: dict[BaseProcess, Connection] = {}

    def start(self, count: int) -> str:
        """Wait until all are ready, and give the name of their model."""
        reports = [self._fork() for _ in range(count)]
        return [_outcome(report) for report in reports][-1]

    def replace_dead(self) -> None:
        """Replace each worker that dies, until a signal comes or none is left that can load the model."""
        while True:
            wait([process.sentinel for process in self._running])
            for process in [process for process in self._running if not process.is_alive()]:
                logger.warning("A worker ended with status %s, and is replaced.", process.exitcode)
                self._forget(process)
                time.sleep(_SECONDS_BEFORE_RESTART)
                try:
                    _outcome(self._fork())
                except rec.RecError as error:
                    if not any(other.is_alive() for other in list(self._running)[:-1]):
                        raise
                    logger.warning("The new worker cannot serve. %s", error)

    def stop(self) -> None:
        """Let each finish its open requests."""
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for process in self._running:
            process.terminate()
        try:
            for process in self._running:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in self._running:
                process.kill()
                process.join()

    def _fork(self) -> Connection:
        context = multiprocessing.get_context("fork")
        report, reporting = context.Pipe(duplex=False)
        with reporting:
            process = context.Process(target=self._serve, args=(reporting,), name="rec-serve-worker")
            process.start()
        self._running[process] = report
        return report

    def _forget(self, process: BaseProcess) -> None:
        self._running.pop(process).close()
        Metrics.forget(process.pid, self._folder)
        shutil.rmtree(self._folder / str(process.pid), ignore_errors=True)

    def _serve(self, reporting: Connection) -> None:
        (own := self._folder / str(os.getpid())).mkdir()
        tempfile.tempdir = str(own)  # Its copies of exports can then be removed, however it ends.
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        with suppress(KeyboardInterrupt):
            try:
                self._work(Metrics(self._folder), reporting.send)
            except rec.RecError as error:
                reporting.send((error.what, error.where, error.remedy))


def _outcome(report: Connection) -> str:
    try:
        message = report.recv()
    except EOFError:
        remedy = "Each worker holds the model, so check that there is memory for all."
        raise rec.RecError("a worker ended while it loaded the export", remedy=remedy) from None
    if isinstance(message, str):
        return message
    what, where, remedy = message
    raise rec.RecError(what, where=where, remedy=remedy)


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
