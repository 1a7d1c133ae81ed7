"""The real command line, in processes that a test can watch and signal."""

import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
from cluster import preloaded

REC = "rec"
"""The command, forked from a process that has already imported torch."""
PYTHON = "python"
"""Python, forked likewise. It takes `-m MODULE`, `-c CODE` or a script."""
INSTALLED_REC = str(Path(sys.executable).with_name("rec"))
"""The command in a new interpreter, for tests of what happens while torch loads. It takes seconds."""


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def write_parts(folder, table, sizes):
    """Several files, since a small one is not shared between ranks."""
    folder.mkdir()
    for number, size in enumerate(sizes):
        pq.write_table(table.slice(sum(sizes[:number]), size), folder / f"{number}.parquet")


class Fork:
    """Python in a forked process, with as much of `subprocess.Popen` as tests and torch's launcher use."""

    def __init__(self, context, arguments, environment, folder=None, logs=()):
        self._process = context.Process(target=_be_python, args=(arguments, environment, folder, logs))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(REC, timeout)
        return self.poll()


def _be_python(arguments, environment, folder, logs):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    def start_rank(_, command, environment):
        return Fork(multiprocessing.get_context("fork"), ["-m", *command[command.index(REC) :]], environment)

    os.setsid()
    os.chdir(folder or ".")
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for descriptor, path in enumerate(logs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    logging.getLogger("rec").handlers.clear()  # A rank would inherit its launcher's.
    SubprocessHandler._popen = start_rank
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__")
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")


class Command:
    """Runs within a `with` block, on the CPU. Its descendants are known by the stderr that they inherit."""

    def __init__(self, folder, program, *arguments, **environment):
        name, arguments = uuid.uuid4().hex, list(map(str, arguments))
        self._out, self._err = logs = folder / f"{name}.out", folder / f"{name}.err"
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment
        environment = {name: value for name, value in environment.items() if value is not None}
        with self._out.open("w") as out, self._err.open("w") as err:
            if program in (REC, PYTHON):
                arguments = ["-m", REC, *arguments] if program == REC else arguments
                self.process = Fork(preloaded(), arguments, environment, folder, logs)
            else:
                self.process = subprocess.Popen(
                    [program, *arguments], cwd=folder, env=environment, stdout=out, stderr=err
                )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    def pids(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/fd/2"):
            with suppress(OSError):
                if path.readlink() == self._err:
                    found.append(int(path.parts[2]))
        return found

    def stderr(self):
        return self._err.read_text()

    def wait_for(self, path):
        wait_until(lambda: path.exists() or self.process.poll() is not None)
        assert path.exists(), self._err.read_text()

    def finish(self):
        """The status, stdout and stderr, once no process is left."""
        status = self.process.wait(180)
        wait_until(lambda: not self.pids(), 10)
        return status, self._out.read_text(), self._err.read_text()


def run_rec(folder, *arguments, **environment):
    """The status, stdout and stderr of `rec` in a process of its own."""
    with Command(folder, REC, *arguments, **environment) as command:
        return command.finish()


def run_python(folder, *arguments, **environment):
    """The same for Python."""
    with Command(folder, PYTHON, *arguments, **environment) as command:
        return command.finish()
