"""The real command line, in processes that a test can watch and signal."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq

REC = str(Path(sys.executable).with_name("rec"))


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


class Command:
    """Runs within a `with` block, on the CPU. Its descendants are known by a variable that they inherit."""

    def __init__(self, folder, *arguments, **environment):
        self._mark = uuid.uuid4().hex
        self._out, self._err = folder / f"{self._mark}.out", folder / f"{self._mark}.err"
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TEST_MARK": self._mark} | environment
        environment = {name: value for name, value in environment.items() if value is not None}
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, arguments)), cwd=folder, env=environment, stdout=out, stderr=err
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    def pids(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"TEST_MARK={self._mark}".encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def wait_for(self, path):
        wait_until(lambda: path.exists() or self.process.poll() is not None)
        assert path.exists(), self._err.read_text()

    def finish(self):
        """The status, stdout and stderr, once no process is left."""
        status = self.process.wait(180)
        wait_until(lambda: not self.pids(), 10)
        return status, self._out.read_text(), self._err.read_text()
