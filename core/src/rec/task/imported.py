"""Exporting weights that were trained elsewhere."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.state import RunState
from rec.export.write import export_checkpoint
from rec.task.base import BaseTask


@dataclass(frozen=True)
class _Imported(Checkpoint):
    weights: Mapping[str, Tensor]
    parts: Mapping[str, Path]

    def read(self, wanted: Callable[[str], bool]) -> dict[str, Any]:
        return {name: self.weights[name] for name in self.weights if wanted(name)}

    def part(self, name: str) -> Path:
        return self.parts[name]


def export_weights(
    task: BaseTask,
    weights: Mapping[str, Tensor],
    folder: Path,
    *,
    step: int = 0,
    parts: Mapping[str, Path] | None = None,
) -> None:
    """Write the export of a task's job with these weights, which no run of rec has trained.

    A network's weights are named as in `Network.layer_state`, and each table by its `key`. The tables are
    asked for one at a time. `parts` are the folders that another kind of task would save with `Run.part`.
    """
    checkpoint = _Imported(str(folder), RunState(step=step), {}, {}, weights, parts or {})
    export_checkpoint(task, checkpoint, folder, source_changes=None)
