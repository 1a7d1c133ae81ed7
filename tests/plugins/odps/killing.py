"""A plugin that kills its trainer, without warning, after the step that KILL_AT_STEP names."""

import os
import signal

import rec


@rec.hookimpl
def rec_step(step):
    if str(step.step) == os.environ.get("KILL_AT_STEP"):
        os.kill(os.getpid(), signal.SIGKILL)
