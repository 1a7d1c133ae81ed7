"""The files in `model_dir` that hold all that a run has for its tracker, whether sent yet or not."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


class Journal:
    """A run's events, one JSON object on each line, and the files that go with them."""

    def __init__(self, model_dir: Path) -> None:
        self.model_dir = model_dir
        self.folder = model_dir / ".mlflow"
        self.events = self.folder / "events.jsonl"
        self.identity = self.folder / "identity.json"
        """The key by which the MLflow run is found, and the `model_dir` that it was made for."""
        self.checkpointed = self.folder / "checkpointed"
        """Exists once the run has saved a checkpoint."""
        self.result = self.folder / "result.json"
        """What the events say of the run's result. It exists only while they end with one."""
        self.sent = self.folder / "sent.json"
        """How many bytes of the events have reached which MLflow run. Only the sender writes it."""
        self.job = self.folder / "job.yaml"
        self.report = self.folder / "report.html"

    def append(self, kind: str, **content: Any) -> None:
        event = {"kind": kind, "time": int(time.time() * 1000), **content}
        with self.events.open("a") as file:
            # A kill may have cut the last line short, so a start begins a line of its own.
            file.write(("\n" if kind == "start" else "") + json.dumps(event) + "\n")

    def read(self, offset: int) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole event from the byte `offset` on, with the offset of its end."""
        with self.events.open("rb") as file:
            file.seek(offset)
            while (line := file.readline()).endswith(b"\n"):
                offset += len(line)
                try:
                    event = json.loads(line)
                except ValueError:
                    continue
                yield event, offset


def read_json(path: Path) -> dict[str, Any]:
    """The content of one of a journal's small files, or nothing if it is absent or was cut short."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}
