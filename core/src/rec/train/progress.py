"""Progress: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import math
import re
import sys
from typing import TYPE_CHECKING

from rec.plugins.hooks import Evaluation, Step, hookimpl
from rec.train.notebook import Panel, current_panel
from rec.train.step_meter import StepMeter

if TYPE_CHECKING:
    from rec.job.schema import Job

_SECONDS_PER_REDRAW = 0.25
_SLICES_IN_FULL = 6
_INPUT_BOUND = 0.2
_SLICE = re.compile(r"([^/]+/[^=]+)=(.+)")


class Progress:
    """Shows steps, evaluations and the speed of training."""

    def __init__(self) -> None:
        self._recent, self._total = StepMeter(), StepMeter()
        self._first = (0.0, 0.0)
        """The first step's seconds, and those that it waited, which go to loading kernels."""
        self._metrics: dict[str, float] = {}
        self._bar: _Bar | Panel | None = None

    # Last, here and below, so that the time of other listeners does not count as training.
    @hookimpl(trylast=True)
    def rec_run_start(self) -> None:
        self._bar = current_panel() or _Bar.on_terminal()
        self._recent, self._total = StepMeter(), StepMeter()
        self._metrics = {}

    @hookimpl
    def rec_step(self, job: "Job", step: Step) -> None:
        self._recent.add(step)
        self._total.add(step)
        self._metrics |= step.metrics
        if self._total.rows == step.rows:
            self._first = (self._total.seconds, step.input_seconds)
        if self._bar is None:
            if step.step % job.train.log_every_steps == 0:
                _say(self._take_line(job, step))
        elif self._recent.seconds >= _SECONDS_PER_REDRAW:
            self._bar.show(self._take_line(job, step), step.epoch_fraction)

    @hookimpl(trylast=True)
    def rec_evaluation(self, evaluation: Evaluation) -> None:
        overall = ""
        sliced: dict[str, dict[str, float]] = {}
        for name, value in evaluation.metrics.items():
            if part := _SLICE.fullmatch(name):
                sliced.setdefault(part[1], {})[part[2]] = value
            else:
                overall += f"  {name} {value:.4f}"
        _say(f"step {evaluation.step:,}  evaluated {evaluation.rows:,} rows{overall}")
        for name, slices in sliced.items():
            _say(f"  {name}: {_describe_slices(slices)}")
        for rule, metrics in evaluation.baselines.items():
            values = "".join(f"  {name} {value:.4f}" for name, value in metrics.items())
            _say(f"  for comparison, {rule}:{values}")
        for note in evaluation.notes:
            _say(f"  {note}")
        self.rec_checkpoint()

    @hookimpl(trylast=True)
    def rec_checkpoint(self) -> None:
        self._recent.skip_pause()
        self._total.skip_pause()

    @hookimpl
    def rec_run_end(self, job: "Job") -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        if (total := self._total).rows:
            speed = f"{total.rows_per_second:,.0f} rows/s"
            _say(f"trained on {total.rows:,} rows in {total.seconds:.1f} s, {speed}")
            seconds, waited = total.seconds - self._first[0], total.input_seconds - self._first[1]
            if seconds and not job.data.train.is_endless:
                _say(_describe_bound(waited / seconds))

    def _take_line(self, job: "Job", step: Step) -> str:
        loss, speed = self._recent.loss, self._recent.rows_per_second
        terms = ", ".join(f"{name} {value:.4g}" for name, value in self._recent.loss_terms.items())
        self._recent.clear()
        including = f" (with {terms})" if terms else ""
        including += "".join(f"  {name} {value:.4f}" for name, value in self._metrics.items())
        limit = f"/{job.train.epoch_limit}" if job.train.epoch_limit else ""
        epoch = "" if job.data.train.is_endless else f"  epoch {step.epoch}{limit}"
        return f"step {step.step:,}{epoch}  loss {loss:.4f}{including}  {speed:,.0f} rows/s"


def _describe_bound(waited: float) -> str:
    share = f"steps waited for rows {min(waited, 1):.0%} of the time"
    if waited < _INPUT_BOUND:
        return f"bound by compute: {share}"
    return f"bound by input: {share}. Try data.num_workers, Parquet, or rec encode."


def _describe_slices(slices: dict[str, float]) -> str:
    """A few in full, and of many the extremes."""
    if len(slices) <= _SLICES_IN_FULL:
        return "  ".join(f"{key} {value:.4f}" for key, value in slices.items())
    parts = [f"{len(slices)} slices"]
    defined = sorted((value, key) for key, value in slices.items() if not math.isnan(value))
    if defined:
        (low, lowest), (high, highest) = defined[0], defined[-1]
        parts.append(f"from {low:.4f} ({lowest}) to {high:.4f} ({highest})")
    if undefined := len(slices) - len(defined):
        parts.append(f"{undefined} undefined")
    return ", ".join(parts)


def _say(line: str) -> None:
    if panel := current_panel():
        panel.say(line)
    else:
        print(line, file=sys.stderr)


class _Bar:
    """The share of the epoch that is done. While it shows, rich puts what is printed above it."""

    @classmethod
    def on_terminal(cls) -> "_Bar | None":
        if not sys.stderr.isatty():
            return None
        from rich.console import Console

        return cls() if Console(stderr=True).is_interactive else None

    def __init__(self) -> None:
        from rich import console, progress

        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=None),
            progress.TaskProgressColumn(),
            console=console.Console(stderr=True, highlight=False, markup=False, emoji=False),
            # No thread of its own: loader workers may be forked while it holds the terminal's lock.
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
            transient=True,
        )
        self._task = self._display.add_task("starting", total=None)
        self._display.start()

    def show(self, text: str, fraction: float | None) -> None:
        total = None if fraction is None else 1
        self._display.update(self._task, description=text, completed=fraction, total=total, refresh=True)

    def close(self) -> None:
        self._display.stop()
