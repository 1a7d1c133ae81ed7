"""TensorBoard events in the job's `model_dir`."""

import math
from typing import TYPE_CHECKING

import rec

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class TensorBoard:
    """Records the loss, learning rates, speed and metrics."""

    def __init__(self) -> None:
        self._writer: SummaryWriter | None = None
        self._recent = rec.StepMeter()
        self._last: rec.Step | None = None

    @rec.hookimpl
    def rec_run_start(self, job: "rec.Job", step: int) -> None:
        if job.train.tensorboard is not False:
            from torch.utils.tensorboard import SummaryWriter

            # Points that an earlier run wrote after its last checkpoint are for steps that were lost.
            self._writer = SummaryWriter(job.model_dir, purge_step=step + 1)
            self._recent = rec.StepMeter()

    @rec.hookimpl
    def rec_step(self, job: "rec.Job", step: rec.Step) -> None:
        if self._writer is not None:
            self._recent.add(step)
            self._last = step
            for name, value in step.metrics.items():
                if not math.isnan(value):
                    self._writer.add_scalar(f"train/metrics/{name}", value, step.step)
            if step.step % job.train.log_every_steps == 0:
                self._write_recent(self._writer)

    @rec.hookimpl
    def rec_evaluation(self, evaluation: rec.Evaluation) -> None:
        if self._writer is not None:
            for name, value in evaluation.metrics.items():
                if not math.isnan(value):
                    self._writer.add_scalar(f"eval/{name}", value, evaluation.step)
            self._writer.flush()
            self._recent.skip_pause()

    @rec.hookimpl
    def rec_checkpoint(self) -> None:
        if self._writer is not None:
            self._writer.flush()
            self._recent.skip_pause()

    @rec.hookimpl
    def rec_run_end(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            self._write_recent(writer)
            writer.close()

    def _write_recent(self, writer: "SummaryWriter") -> None:
        if self._last is None or not self._recent.rows:
            return
        writer.add_scalar("train/loss", self._recent.loss, self._last.step)
        for name, value in self._recent.loss_terms.items():
            writer.add_scalar(f"train/loss/{name}", value, self._last.step)
        writer.add_scalar("train/rows_per_second", self._recent.rows_per_second, self._last.step)
        for name, rate in self._last.learning_rates.items():
            writer.add_scalar(f"learning_rate/{name}", rate, self._last.step)
        self._recent.clear()
