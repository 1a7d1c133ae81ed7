"""The figures of all rounds, as a table of medians beside their targets."""

import operator
import os
import platform
import re
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rec.runtime.resources import usable_cores

_MEETS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "±": lambda gap, bound: abs(gap) <= bound}
_FORMATS = {"rows/s": ",.0f", "s": ".2f", "GB": ".2f", "AUC": ".4f", "modules": ".0f"}


class Row(NamedTuple):
    name: str
    unit: str
    target: str
    """Such as `≥ 0.6`."""
    result_format: str


class Sample(NamedTuple):
    ours: float
    theirs: float | None
    result: float
    command_seconds: float | None


class Results:
    """Each row's samples, one from each round."""

    def __init__(self) -> None:
        self.samples: dict[Row, list[Sample]] = defaultdict(list)

    def value(self, name: str, ours: float, unit: str, target: str, seconds: float | None = None) -> None:
        self.samples[Row(name, unit, target, _FORMATS[unit])].append(Sample(ours, None, ours, seconds))

    def ratio(
        self, name: str, ours: float, theirs: float, unit: str, target: str, seconds: float | None = None
    ) -> None:
        self.samples[Row(name, unit, target, ".2f")].append(Sample(ours, theirs, ours / theirs, seconds))

    def difference(self, name: str, ours: float, theirs: float, unit: str, target: str) -> None:
        self.samples[Row(name, unit, target, "+.4f")].append(Sample(ours, theirs, ours - theirs, None))


def markdown(results: Results, rows: int) -> str:
    return "\n".join(
        [
            f"{_hardware()}. Workloads of {rows:,} rows. Medians; a result is the median of the rounds' own.",
            "",
            "| Measure | rec | Against | Result | Each round | Target | Met | Whole command |",
            "|---|--:|--:|--:|---|---|---|--:|",
            *(_line(row, samples) for row, samples in results.samples.items()),
        ]
    )


def _line(row: Row, samples: list[Sample]) -> str:
    ours, theirs, each, seconds = zip(*samples, strict=True)
    relation, bound = row.target.split()
    cells = [
        row.name,
        _median(ours, row.unit),
        _median(theirs, row.unit),
        format(median(each), row.result_format),
        ", ".join(format(result, row.result_format) for result in each) if len(each) > 1 else "",
        row.target,
        "yes" if _MEETS[relation](median(each), float(bound)) else "**no**",
        _median(seconds, "s"),
    ]
    return f"| {' | '.join(cells)} |"


def _median(values: tuple[float, ...], unit: str) -> str:
    return "" if None in values else f"{median(values):{_FORMATS[unit]}} {unit}"


def _hardware() -> str:
    about = Path("/proc/cpuinfo").read_text()
    name = match[1] if (match := re.search(r"model name\s*: (.+)", about)) else platform.machine()
    flags = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "bf16") if flag in about.split()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    threads = f", OMP_NUM_THREADS={count}" if (count := os.environ.get("OMP_NUM_THREADS")) else ""
    software = f"Python {platform.python_version()}, torch {version('torch')}, pyarrow {version('pyarrow')}"
    return f"{usable_cores()} cores of {name} ({', '.join(flags)}){threads}, {memory:.0f} GiB; {software}"
