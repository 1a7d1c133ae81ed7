"""The hooks. Every `rec` command imports this module, so it loads the rest only for a job that asks."""

import logging
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import rec

if TYPE_CHECKING:
    import typer

    from rec_mlflow.config import MlflowConfig
    from rec_mlflow.recorder import Recorder

logger = logging.getLogger("rec.mlflow")


class Listener:
    """Passes a run's events to a recorder, if the job has an `mlflow:` block."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None

    @rec.hookimpl
    def rec_add_commands(self, app: "typer.Typer") -> None:
        import typer

        @app.command("mlflow-send")
        def send(
            job: Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")],
            overrides: Annotated[
                list[str] | None,
                typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of the job's keys."),
            ] = None,
        ) -> None:
            """Send MLflow the records that a run could not deliver before it ended."""
            from rec_mlflow.delivery import send_remainder

            send_remainder(rec.load_job(job, overrides or ()))

    @rec.hookimpl
    def rec_run_start(self, job: "rec.Job", step: int) -> None:
        self._recorder = _recorder_for(job)
        self._record(lambda recorder: recorder.start(step))

    @rec.hookimpl
    def rec_run_confirmed(self, job: "rec.Job", result: "rec.RunResult") -> None:
        self._recorder = _recorder_for(job)
        self._record(lambda recorder: recorder.confirm(result))

    @rec.hookimpl
    def rec_step(self, step: "rec.Step") -> None:
        self._record(lambda recorder: recorder.add_step(step))

    @rec.hookimpl
    def rec_evaluation(self, evaluation: "rec.Evaluation") -> None:
        self._record(lambda recorder: recorder.add_evaluation(evaluation))

    @rec.hookimpl
    def rec_checkpoint(self) -> None:
        self._record(lambda recorder: recorder.add_checkpoint())

    # A wrapper resumes after all other listeners, one of which writes the report.
    @rec.hookimpl(wrapper=True)
    def rec_run_end(self, result: "rec.RunResult | None") -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._record(lambda recorder: recorder.end(result))

    def _record(self, action: "Callable[[Recorder], None]") -> None:
        if (recorder := self._recorder) is None:
            return
        try:
            action(recorder)
        except Exception as error:  # Tracking must not end a run, even when the disk is full.
            logger.warning("The rest of this run is not tracked in MLflow: %s", error)
            self._recorder = None
            recorder.delivery.abandon()


def _recorder_for(job: "rec.Job") -> "Recorder | None":
    if (config := job.blocks.get("mlflow")) is None:
        return None
    from rec_mlflow.recorder import Recorder

    return Recorder(job, cast("MlflowConfig", config))
