"""The processes that train. Each runs one job after another, and one that dies costs only its trial."""

import logging
import multiprocessing
import os
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal

import torch

import rec
from rec.task import JobFile, run_trial, usable_cores

logger = logging.getLogger("rec.tune")


@dataclass(frozen=True)
class Order:
    """A job for a worker."""

    file: JobFile
    scratch: Path | None = None
    """A trial's `model_dir`, which is removed afterwards. Without it, the job is run in full."""
    fitting: str = ""
    """Trials with the same text here have the same vocabularies."""
    encoded_in: Path | None = None
    """The `model_dir` that holds what `rec encode` fitted, if the job reads encoded rows."""


@dataclass(frozen=True)
class Outcome:
    state: Literal["complete", "pruned", "failed", "stopped"]
    evaluations: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of a `rec.Evaluation`, under `eval` and, after a full run, `test`."""
    error: str = ""


ShouldPrune = Callable[[dict[str, float]], bool]
"""Is told the metrics of each evaluation during training."""


@dataclass
class Running:
    order: Order
    on_end: Callable[[Outcome, float], None]
    """Is told the outcome, and how many seconds it took."""
    should_prune: ShouldPrune = lambda metrics: False
    since: float = field(default_factory=time.monotonic)


class Workers:
    """At most `size` processes, which start when they are first needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._processes: dict[Connection, Any] = {}
        self._running: dict[Connection, Running] = {}
        self._warnings: set[str] = set()

    @property
    def busy(self) -> int:
        return len(self._running)

    def start(self, running: Running) -> None:
        idle = [pipe for pipe in self._processes if pipe not in self._running]
        pipe = idle[0] if idle else self._new_worker()
        self._running[pipe] = running
        with suppress(OSError):  # Listening finds that the worker has died.
            pipe.send(running.order)

    def listen(self, seconds: float) -> None:
        """Handle what the workers say, after waiting at most this long for it."""
        ready = wait(list(self._running), max(seconds, 0))
        for pipe, running in list(self._running.items()):
            try:
                if pipe in ready:
                    self._handle(pipe, running, pipe.recv())
                elif not self._processes[pipe].is_alive() and not pipe.poll():
                    raise EOFError  # Its loader's processes hold the pipe open.
            except (EOFError, ConnectionError):
                error = f"its process ended with status {self._kill(pipe)}, perhaps for lack of memory"
                self._end(pipe, Outcome("failed", error=error))

    def stop_running(self) -> None:
        for pipe in list(self._running):
            self._kill(pipe)
            self._end(pipe, Outcome("stopped"))

    def close(self) -> None:
        for pipe in list(self._processes):
            self._kill(pipe)
        for pipe in list(self._running):
            self._end(pipe, Outcome("stopped"))

    def _handle(self, pipe: Connection, running: Running, message: Outcome | str | dict[str, float]) -> None:
        if isinstance(message, Outcome):
            self._end(pipe, message)
        elif isinstance(message, dict):
            pipe.send(running.should_prune(message))
        elif message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)

    def _end(self, pipe: Connection, outcome: Outcome) -> None:
        running = self._running.pop(pipe)
        if running.order.scratch:
            shutil.rmtree(running.order.scratch, ignore_errors=True)
        running.on_end(outcome, time.monotonic() - running.since)

    def _new_worker(self) -> Connection:
        # A fork inherits the imports, but cannot use CUDA.
        gpus = torch.cuda.device_count()
        context: Any = multiprocessing.get_context("spawn" if gpus else "fork")
        taken = [int(process.name) for process in self._processes.values()]
        slot = next(slot for slot in range(self.size) if slot not in taken)
        threads = min(torch.get_num_threads(), max(usable_cores() // self.size, 1))
        ours, theirs = multiprocessing.Pipe()
        arguments = (theirs, os.getpid(), threads, slot % (gpus or 1))
        self._processes[ours] = context.Process(target=_work, name=str(slot), args=arguments)
        self._processes[ours].start()
        theirs.close()
        return ours

    def _kill(self, pipe: Connection) -> int:
        process = self._processes.pop(pipe)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
        pipe.close()
        return int(process.exitcode)


class _Pruned(BaseException):
    """Not an `Exception`, for which the trainer would first save a checkpoint."""


class _Reporter(logging.Handler):
    """Passes a trial's evaluations and warnings on to the command."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(logging.WARNING)
        self._pipe, self._pid = pipe, os.getpid()

    def send(self, message: Any) -> None:
        with self.lock:  # type: ignore[union-attr]
            self._pipe.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._pid:
            self.send(record.getMessage())

    @rec.hookimpl
    def rec_evaluation(self, evaluation: rec.Evaluation) -> None:
        self.send(evaluation.metrics)
        if self._pipe.recv():
            raise _Pruned


def _work(pipe: Connection, parent: int, threads: int, gpu: int) -> None:
    os.setpgid(0, 0)  # Ctrl-C reaches only the command, which ends this process with those of its loaders.
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    os.environ["LOCAL_RANK"] = str(gpu)
    torch.set_num_threads(threads)
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    reporter, fitted = _Reporter(pipe), dict[str, Any]()
    logging.getLogger("rec").handlers = [reporter]
    for order in _orders(pipe):
        try:
            outcome = Outcome("complete", _carry_out(order, reporter, fitted))
        except _Pruned:
            outcome = Outcome("pruned")
        except Exception as error:
            kind = "" if isinstance(error, rec.RecError) else f"{type(error).__name__}: "
            outcome = Outcome("failed", error=kind + re.sub(r"\S+", _without_credentials, str(error)))
        reporter.send(outcome)


def _without_credentials(word: re.Match[str]) -> str:
    return rec.without_credentials(word[0])


def _orders(pipe: Connection) -> Iterator[Order]:
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def _carry_out(order: Order, reporter: _Reporter, fitted: dict[str, Any]) -> dict[str, dict[str, Any]]:
    job = order.file.load()
    if order.encoded_in and (order.encoded_in / "fitted").is_dir():
        shutil.copytree(order.encoded_in / "fitted", Path(job.model_dir, "fitted"), dirs_exist_ok=True)
    if order.scratch:
        for key in list(fitted)[:-3]:  # A tuned vocabulary must not fill the memory with its versions.
            del fitted[key]
        return {"eval": asdict(run_trial(job, reporter, fitted, order.fitting))}
    result = rec.run(job)
    return {key: asdict(each) for key, each in {"eval": result.eval, "test": result.test}.items() if each}


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)
