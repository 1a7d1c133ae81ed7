"""The medians of all rounds, as the tables of docs/performance.md."""

import operator
import os
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

from commands import run

_RATES = "| Rows a second | rec | Against | Ratio |\n|---|--:|---|--:|"
_TIMES = "| Time | rec | Against | Ratio |\n|---|--:|---|--:|"
_MEMORY = "| Run | GB |\n|---|--:|"
_QUALITY = "| Run | Metric | Value |\n|---|---|--:|"
_MEETS = {"≥": operator.ge, "≤": operator.le}


class Row(NamedTuple):
    table: str
    name: str
    cells: str
    """A format for the medians of the row's figures."""
    target: str
    """A bound on the last figure, such as `≥ 0.6`, or nothing."""


class Results:
    """Each row's figures, once for each round."""

    def __init__(self) -> None:
        self._rounds: dict[Row, list[tuple[float, ...]]] = defaultdict(list)

    def rate(self, name: str, ours: float, against: str, theirs: float, target: str = "") -> None:
        row = Row(_RATES, name, f"{{:,.0f}} | {against}: {{:,.0f}} | {{:.2f}}", target)
        self._rounds[row].append((round(ours, -2), round(theirs, -2), ours / theirs))

    def time(
        self, name: str, ours: float, against: str, theirs: float, target: str = "", unit: str = "s"
    ) -> None:
        row = Row(_TIMES, name, f"{{:.2f}} {unit} | {against}: {{:.2f}} {unit} | {{:.2f}}", target)
        self._rounds[row].append((ours, theirs, ours / theirs))

    def memory(self, name: str, gigabytes: float, target: str) -> None:
        self._rounds[Row(_MEMORY, name, "{:.2f}", target)].append((gigabytes,))

    def quality(self, name: str, metric: str, value: float, target: str = "") -> None:
        self._rounds[Row(_QUALITY, name, f"{metric} | {{:.4f}}", target)].append((value,))

    def tables(self) -> Iterator[str]:
        for table in (_RATES, _TIMES, _MEMORY, _QUALITY):
            if rows := [row for row in self._rounds if row.table == table]:
                lines = (f"| {row.name} | {row.cells.format(*self._medians(row))} |" for row in rows)
                yield "\n".join([table, *lines])

    def verdicts(self) -> Iterator[str]:
        """A line for each target, with the result of every round."""
        for row, rounds in self._rounds.items():
            if row.target:
                relation, bound = row.target.split()
                verdict = "met" if _MEETS[relation](self._medians(row)[-1], float(bound)) else "MISSED"
                each = ", ".join(f"{figures[-1]:.3f}" for figures in rounds)
                yield f"{verdict:6}  {row.target:7}  {row.name}: {each}"

    def _medians(self, row: Row) -> list[float]:
        return [median(figures) for figures in zip(*self._rounds[row], strict=True)]


def hardware() -> str:
    # Importing rec here would change the environment that the release and the floors inherit.
    code = "from rec.runtime.resources import usable_cores; print(usable_cores())"
    cores = run(sys.executable, "-c", code).number(r"^(\d+)$")
    about = Path("/proc/cpuinfo").read_text()
    name = match[1] if (match := re.search(r"model name\s*: (.+)", about)) else platform.machine()
    flags = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "bf16") if flag in about.split()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    threads = f", OMP_NUM_THREADS={count}" if (count := os.environ.get("OMP_NUM_THREADS")) else ""
    software = f"Python {platform.python_version()}, torch {version('torch')}, pyarrow {version('pyarrow')}"
    return f"{cores:.0f} cores of {name} ({', '.join(flags)}){threads}, {memory:.0f} GiB; {software}"
