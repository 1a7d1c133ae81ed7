"""A command in a process of its own: what it printed and when, and its peak memory."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Finished:
    lines: list[tuple[float, str]]
    """Those of stdout and stderr, each after the seconds from the start at which it came."""
    started_at: float
    """Unix time, as files have it."""
    seconds: float
    peak_bytes: int

    def number(self, pattern: str) -> float:
        """What the pattern's group holds, in the first line that has it."""
        for _, line in self.lines:
            if match := re.search(pattern, line):
                return float(match[1].replace(",", ""))
        sys.exit(f"{self.output}\nNo line above matches {pattern!r}.")

    @property
    def output(self) -> str:
        return "".join(line for _, line in self.lines)


def run(*arguments: object, **variables: object) -> Finished:
    """Linux starts a child's peak memory at its parent's, so this process must stay small."""
    command = [str(argument) for argument in arguments]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    started_at, start = time.time(), time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        lines = [(time.perf_counter() - start, line) for line in process.stdout]
        _, ending, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ending)
    finished = Finished(lines, started_at, time.perf_counter() - start, usage.ru_maxrss * 1024)
    if process.returncode:
        sys.exit(f"{finished.output}\n{' '.join(command)} ended with status {process.returncode}.")
    return finished
