"""The hooks that a plugin may implement. An implementation takes only the arguments that it needs.

The hooks of a run are called on rank 0.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pluggy

from rec.plugins.events import Evaluation, RunResult, Step

if TYPE_CHECKING:
    import typer

    from rec.job.schema import Job

hookspec = pluggy.HookspecMarker("rec")
hookimpl = pluggy.HookimplMarker("rec")


@hookspec
def rec_add_commands(app: "typer.Typer") -> None:
    """Add commands to `rec`."""


@hookspec
def rec_components() -> Mapping[str, Mapping[str, type[Any]]] | None:
    """Name components without entry points: `{"rec.models": {"mine": MyModel}}`."""


@hookspec
def rec_run_start(job: "Job", step: int) -> None:
    """Training is about to begin, after `step` earlier steps."""


@hookspec
def rec_step(job: "Job", step: Step) -> None:
    """The optimizers have stepped."""


@hookspec
def rec_evaluation_start(job: "Job", step: int) -> None:
    """An evaluation during training is about to begin. Weights that are due to be saved have been written."""


@hookspec
def rec_evaluation(job: "Job", evaluation: Evaluation) -> None:
    """An evaluation during training has ended."""


@hookspec
def rec_checkpoint(job: "Job", step: int, path: str) -> None:
    """A checkpoint is complete."""


@hookspec
def rec_run_end(job: "Job", result: RunResult | None) -> None:
    """The run is over. `result` is None if it failed or was stopped."""
