"""The jobs that a search makes from the user's, and the files that it keeps."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rec
from rec import RecError
from rec.task import JobFile
from rec_tools.tune.block import Space
from rec_tools.tune.space import Settings, label, settings_of
from rec_tools.tune.workers import Order

Params = Mapping[str, Any]
"""What Optuna has drawn for a trial."""

_HEADER = "# Written by rec tune"
_SIGNATURE = '<meta name="generator" content="rec">'
_OF_TABLES = ("embedding_dim", "pooling", "trainable")
_CHOOSING_ROWS = ("type", "history", "sequences", "models", "num_steps", "warm_start")


@dataclass(frozen=True)
class Plan:
    file: JobFile
    job: rec.Job
    space: Space
    metric: str
    folder: Path

    @property
    def winner_file(self) -> Path:
        return self.folder / "best.yaml"

    @property
    def page_file(self) -> Path:
        return self.folder / "trials.html"

    def claim_folder(self) -> None:
        """Make the folder, unless a search would replace somebody's own files there."""
        try:
            for path, mark in ((self.winner_file, _HEADER), (self.page_file, _SIGNATURE)):
                if path.exists() and mark.encode() not in path.read_bytes():
                    remedy = "Move it away, or give --study another name."
                    raise RecError("rec tune did not write this file", where=str(path), remedy=remedy)
            (self.folder / ".scratch").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RecError(f"cannot write {self.folder}: {error.strerror}", where="model_dir") from None

    def settings(self, params: Params) -> Settings:
        return settings_of(params, self.space)

    def shown(self, params: Params) -> str:
        pairs = [f"{key}={label(value)}" for key, value in self.settings(params).items()]
        return " ".join(pairs) or "the job as written"

    def trial(self, params: Params, scratch: Path, seed: int | None = None) -> Order:
        """A run that leaves nothing behind, and that no tracker hears of."""
        file = self._with(params, str(scratch)).without("export")
        for key in (key for key, block in self.job.blocks.items() if not block.shapes_result):
            file = file.without(key)
        settings: Settings = {"train.report": False, "train.tensorboard": False}
        if issubclass(self.job.model.component, rec.BaseModel):
            settings["train.checkpoint"] = {"every_epochs": None, "keep": 1}
        file = file.changed(settings | ({} if seed is None else {"seed": seed}))
        fitting = sorted((key, value) for key, value in params.items() if self._may_change_fitting(key))
        return Order(file, scratch, repr(fitting), self._encoded_in)

    def final(self, params: Params, number: int) -> Order:
        """The winner's full run. Publishing it is left to the user."""
        file = self._with(params, str(self.folder / f"trial-{number}"))
        file = file.changed({"export.uri": None}) if self.job.export.uri else file
        return Order(file, encoded_in=self._encoded_in)

    def write_winner(self, params: Params, number: int) -> None:
        rec.write_whole(self.winner_file, _header(number) + self._with(params, f"trial-{number}").text())

    def has_winner(self, number: int) -> bool:
        return self.winner_file.exists() and _header(number).encode() in self.winner_file.read_bytes()

    def _with(self, params: Params, model_dir: str) -> JobFile:
        # The place for checkpoints belongs to the user's own run.
        own = {"train.checkpoint.uri": None} if self.job.train.checkpoint.uri else {}
        return self.file.without("tune").changed(self.settings(params) | own | {"model_dir": model_dir})

    def _may_change_fitting(self, key: str) -> bool:
        """Whether a key may change the features' vocabularies and statistics."""
        block, *steps = key.split(".")
        if block in ("model", "train"):
            return not steps or steps[0] in _CHOOSING_ROWS
        if key == "data.batch_size":
            return self.job.train.num_steps is not None
        return not (block == "loss" or (block == "features" and key.endswith(_OF_TABLES)))

    @property
    def _encoded_in(self) -> Path | None:
        return Path(self.job.model_dir) if self.job.data.fg_mode in ("none", "bucketize") else None


def _header(number: int) -> str:
    return f"{_HEADER}, whose trial {number} won.\n"
