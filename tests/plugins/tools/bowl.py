"""A plugin whose model learns nothing, and has a known error for each setting and seed."""

import json
import os
import signal
import time
from pathlib import Path

from pydantic import SecretStr

import rec


class Bowl(rec.Model):
    task = "bowl"

    class Config(rec.ComponentConfig):
        diary: rec.Location
        x: float = 0.0
        name: str = ""
        seconds: float = 0.0
        token: SecretStr | None = None

    @classmethod
    def search_space(cls, config):
        return {"x": {"low": -5.0, "high": 5.0}}


class BowlTask(rec.BaseTask):
    requires = ()
    takes = ("export",)
    is_measured = True

    @property
    def metric_directions(self):
        return {"error": False}

    def note(self, what):
        entry = {"what": what, "pid": os.getpid(), "x": self.job.model.x, "seed": self.job.seed}
        with Path(self.job.model.diary).open("a") as diary:
            print(json.dumps(entry), file=diary)

    def error(self):
        luck = -10 if self.job.model.name == "lucky" and self.job.seed == 0 else 0
        return (self.job.model.x - 2) ** 2 + luck + 7 * (self.job.model.name == "lucky")

    def fit(self, run):
        model = self.job.model
        self.note("fit")
        time.sleep(model.seconds)
        if model.name == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if model.name.startswith("<"):
            raise ValueError(f"no {model.name} at s3://key:hunter2@bucket/x")
        while model.x == 3 and Path(model.diary).with_name("hold").exists():
            Path(model.diary).with_name("held").touch()
            time.sleep(0.02)
        for step in range(1, 5):
            run.hooks.rec_evaluation(
                job=self.job, evaluation=rec.Evaluation(step, 1, {"error": self.error()})
            )
        run.part("all", lambda folder: (folder / "x").write_text(str(model.x)))

    def evaluate(self, checkpoint, rows, world):
        self.note(rows)
        return rec.Evaluation(checkpoint.step, 1, {"error": self.error() + (rows == "test")})

    def export(self, checkpoint, folder):
        self.note("export")

    def open(self, export):
        raise NotImplementedError


@rec.hookimpl
def rec_components():
    return {"rec.models": {"bowl": Bowl}, "rec.tasks": {"bowl": BowlTask}}
