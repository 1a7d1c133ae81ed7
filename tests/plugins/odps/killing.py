"""A plugin that kills its trainer, without warning, once it has saved the step in KILL_AT_STEP."""

import os
import signal

import rec


@rec.hookimpl
def rec_checkpoint(step):
    if str(step) == os.environ.get("KILL_AT_STEP"):
        os.kill(os.getpid(), signal.SIGKILL)
