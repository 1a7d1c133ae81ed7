"""Hooks. Every `rec` command imports this module, so it loads nothing heavy."""

import json
from pathlib import Path

import rec


class Journal:
    """Adds a line to `journal.jsonl` for each start and end of a run. Each run gets a new instance."""

    rows = 0

    @rec.hookimpl
    def rec_run_start(self, job, step):
        _note(job, event="start", step=step)

    @rec.hookimpl
    def rec_step(self, step):
        self.rows += step.rows

    @rec.hookimpl
    def rec_run_end(self, job, result):
        _note(job, event="end" if result else "stop", rows=self.rows)


def _note(job, **entry):
    with Path(job.model_dir, "journal.jsonl").open("a") as file:
        print(json.dumps(entry), file=file)
