"""Ways to cut a run short, and to compare it with one that was not."""

import multiprocessing
import os
import sys

import torch
from toy import exported_weights

from rec.cli.main import main


def assert_same_export(found, expected):
    torch.testing.assert_close(exported_weights(found), exported_weights(expected), atol=0, rtol=0)


def on_call(monkeypatch, owner, name, count, action):
    """Do `action` just before the `count`th call of `owner.name`."""
    original, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == count:
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)


class Child:
    """`rec` in a forked process that first calls `prepare`. It is killed when the block ends."""

    def __init__(self, prepare, *arguments):
        self._printed, writing = os.pipe()

        def work():
            sys.stdout = sys.stderr = os.fdopen(writing, "w", buffering=1)
            prepare()
            os._exit(main([str(argument) for argument in arguments]))

        self.process = multiprocessing.get_context("fork").Process(target=work)
        self.process.start()
        os.close(writing)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.join()
        os.close(self._printed)

    def wait(self):
        """Its exit status and what it printed."""
        self.process.join(120)
        assert self.process.exitcode is not None
        return self.process.exitcode, os.read(self._printed, 1 << 16).decode()
