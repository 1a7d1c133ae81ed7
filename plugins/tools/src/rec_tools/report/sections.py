"""The sections that a task adds to the report of its runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points

import rec

Cell = str | int | float | None
"""Text is shown as text, never as markup. None is a value that is not defined."""


@dataclass(frozen=True)
class Table:
    """A table on a card of its own. The first cell of each row is the row's heading."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    about: str = ""
    has_bars: bool = False
    """Whether the numbers of the second column are also drawn as bars."""


@dataclass(frozen=True)
class Section:
    """A part of the page, with a link at the top."""

    title: str
    about: str
    tables: Sequence[Table]
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The two ends of 95% intervals for the metrics at the top, from a task that resamples its own users."""


def task_sections(job: rec.Job, result: rec.RunResult) -> list[Section]:
    """What the functions that are registered under the name of the job's task make of a finished run."""
    entries = entry_points(group="rec_tools.report", name=job.model.component.task)
    return [section for entry in entries for section in entry.load()(job, result)]
