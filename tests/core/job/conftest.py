import textwrap

import pytest

import rec

PLUGIN = """
from typing import Any, Literal

from pydantic import PositiveInt, SecretStr, field_validator

import rec
from rec.config.base import Location


class Head(rec.Config):
    units: PositiveInt


class Toy(rec.RankModel):
    class Config(rec.RankModel.Config):
        units: list[PositiveInt] = [4]
        rate: float = 0.5
        words: list[str] = []
        note: str | None = None
        bias: bool = True
        mode: Literal["sum", "mean"] = "sum"
        head: Head | list[Head] | None = None
        weights: Location | None = None
        password: SecretStr | None = None
        extra: dict[str, Any] = {}

        @field_validator("rate")
        @classmethod
        def _below_one(cls, rate):
            if rate >= 1:
                raise rec.RecError("nothing would be left", remedy="Lower it.")
            return rate

    def predict(self, features):
        raise AssertionError("these jobs are only read")


@rec.hookimpl
def rec_components():
    return {"rec.models": {"toy": Toy}}
"""

JOB = """\
model_dir: runs/a
plugins: [toy.py]
data:
  train: train.csv
  label_fields: [label]
features:
  - {name: user, type: id, num_buckets: 10, embedding_dim: 4}
  - {name: age, type: raw, boundaries: [18], embedding_dim: 4}
model: toy
"""


@pytest.fixture
def write_job(tmp_path, monkeypatch):
    """Write a nine-line job with text replaced, in a folder other than the working directory."""
    folder = tmp_path / "jobs"
    folder.mkdir()
    (folder / "toy.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)

    def write(changes=None, *, model=None, more=""):
        text = JOB
        for old, new in (changes or {}).items():
            assert old in text
            text = text.replace(old, new)
        if model:
            options = textwrap.indent(textwrap.dedent(model).strip("\n"), "  ")
            text = text.replace("model: toy", f"model:\n  type: toy\n{options}")
        (folder / "job.yaml").write_text(text + more)
        return "jobs/job.yaml"

    return write


@pytest.fixture
def refusal():
    """The message with which a job is refused."""

    def load(path, *overrides):
        with pytest.raises(rec.RecError) as caught:
            rec.load_job(path, overrides)
        return str(caught.value)

    return load
