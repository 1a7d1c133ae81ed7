"""A torch profiler trace of some steps."""

import logging
from pathlib import Path

import torch
from torch.autograd import profiler
from torch.autograd.profiler_util import FunctionEventAvg

logger = logging.getLogger(__name__)

_STEPS = 20
_OPERATORS_SHOWN = 10


class Profiling:
    """Starts after the first step, which builds kernels and is like no other."""

    def __init__(self, *, wanted: bool) -> None:
        self._wanted = wanted
        self._trace: profiler.profile | None = None
        self._is_running = False
        self._steps = 0

    def end_step(self) -> None:
        if self._is_running:
            self._steps += 1
            if self._steps == _STEPS:
                self.stop()
        elif self._wanted and not self._steps:
            device = "cuda" if torch.cuda.is_available() else None
            self._trace = profiler.profile(record_shapes=True, use_kineto=True, use_device=device)
            self._trace.__enter__()
            self._is_running = True

    def stop(self) -> None:
        """Before work that is no step, whose events would swamp the trace. An empty one starts again."""
        if self._trace is not None and self._is_running:
            self._is_running = False
            self._trace.__exit__(None, None, None)

    def write(self, model_dir: str) -> None:
        """It takes seconds, so it waits until training is over."""
        self.stop()
        if self._trace is None or not self._steps:
            if self._wanted:
                logger.warning("--profile needs two steps in a row with no evaluation or save between them.")
            return
        self._trace.export_chrome_trace(str(path := Path(model_dir, "profile.json")))
        operators = sorted(self._trace.key_averages(), key=_own_microseconds, reverse=True)
        lines = [f"{_own_microseconds(each) / 1000:9.1f} ms  {each.key}" for each in operators]
        logger.info(
            "Wrote a trace of %d steps to %s\n%s", self._steps, path, "\n".join(lines[:_OPERATORS_SHOWN])
        )


def _own_microseconds(operator: FunctionEventAvg) -> float:
    return max(operator.self_cpu_time_total, operator.self_device_time_total)
