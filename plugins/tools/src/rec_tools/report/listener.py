"""The hooks that follow a run and write its report. Importing this loads nothing heavy."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import rec
from rec_tools.report.history import Activity, History

logger = logging.getLogger("rec.report")

_HISTORY = ".report.json"


class Report:
    """Records a run's history. The time between two hooks counts as the activity that the second reports."""

    def __init__(self) -> None:
        self._history: History | None = None
        self._latest: rec.Evaluation | None = None
        self._folder = Path()
        self._since = 0.0
        self._saved_at: float | None = None

    # This runs last, so that the start of other listeners does not count as training.
    @rec.hookimpl(trylast=True)
    def rec_run_start(self, job: "rec.Job", step: int) -> None:
        if job.train.report:
            self._folder = Path(job.model_dir)
            self._history = History.load(self._folder / _HISTORY, step)
            self._since = time.perf_counter()

    @rec.hookimpl
    def rec_step(self, step: rec.Step) -> None:
        if self._history:
            self._history.add_step(step, self._lap(self._history))

    @rec.hookimpl
    def rec_evaluation_start(self) -> None:
        if self._history:  # The weights are saved before they are evaluated.
            self._spend(self._history, "checkpoints")

    @rec.hookimpl
    def rec_evaluation(self, evaluation: rec.Evaluation) -> None:
        if self._history:
            self._spend(self._history, "evaluation")
            self._history.add_evaluation(evaluation)
            self._latest = evaluation

    @rec.hookimpl
    def rec_checkpoint(self) -> None:
        if self._history:
            self._spend(self._history, "checkpoints")
            self._saved_at = time.time()
            with _only_warning("the report's history was not saved"):
                self._history.save(self._folder / _HISTORY)
            self._since = time.perf_counter()

    @rec.hookimpl(trylast=True)
    def rec_run_end(self, job: "rec.Job", result: rec.RunResult | None) -> None:
        history, self._history = self._history, None
        if not history or not (history.stretches or result):
            return
        with _only_warning("the report was not written"):
            if result:
                self._spend(history, "export")
                history.save(self._folder / _HISTORY)
            from rec_tools.report.page import write_page

            logger.info("Wrote a report to %s", write_page(job, history, result, self._latest))

    def _spend(self, history: History, activity: Activity) -> None:
        if activity == "checkpoints" and not history.stretches:
            activity = "compute"  # A model that is fitted without steps reports nothing until it is saved.
        seconds = self._lap(history)
        history.seconds[activity] += seconds

    def _lap(self, history: History) -> float:
        now = time.perf_counter()
        seconds, self._since = now - self._since, now
        saved_at, self._saved_at = self._saved_at, None
        if saved_at is not None:
            # No hook announces an export during training, so its end is read from the time of its folder.
            with suppress(OSError):
                exporting = min(max((self._folder / "export").stat().st_mtime - saved_at, 0), seconds)
                history.seconds["export"] += exporting
                seconds -= exporting
        return seconds


@contextmanager
def _only_warning(what: str) -> Iterator[None]:
    """Turn an error into a warning, since a fault in the report must not end a run."""
    try:
        yield
    except Exception as error:
        logger.warning("%s: %s", what, error)
