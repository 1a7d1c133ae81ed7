"""A torch profiler trace of some steps."""

import logging
from pathlib import Path

import torch

from rec.job.schema import Job
from rec.plugins.hookspecs import hookimpl

logger = logging.getLogger(__name__)

_STEPS = 20
_OPERATORS_SHOWN = 10


class Profiling:
    """Starts after the first step, which builds kernels and is like no other."""

    def __init__(self) -> None:
        self._profiler: torch.profiler.profile | None = None
        self._steps = -1

    @hookimpl
    def rec_step(self, job: Job) -> None:
        self._steps += 1
        if not self._steps:
            self._profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()
        elif self._steps == _STEPS:
            self._finish(job)

    @hookimpl
    def rec_run_end(self, job: Job) -> None:
        self._finish(job)

    def _finish(self, job: Job) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        profiler.stop()
        profiler.export_chrome_trace(str(path := Path(job.model_dir, "profile.json")))
        operators = sorted(profiler.key_averages(), key=_own_microseconds, reverse=True)
        lines = [f"{_own_microseconds(each) / 1000:9.1f} ms  {each.key}" for each in operators]
        logger.info(
            "Wrote a trace of %d steps to %s\n%s", self._steps, path, "\n".join(lines[:_OPERATORS_SHOWN])
        )


def _own_microseconds(operator: torch.autograd.profiler_util.FunctionEventAvg) -> float:
    return max(operator.self_cpu_time_total, operator.self_device_time_total)
