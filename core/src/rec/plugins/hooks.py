"""The hooks that a plugin may implement, and what they are told. A run calls them on rank 0."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from rec.plugins.results_html import metrics_html


@dataclass(frozen=True)
class Step:
    """What hooks are told about one optimizer step. The figures cover all ranks."""

    step: int
    """Steps taken so far, those before a resume included."""
    epoch: int
    """From 1."""
    rows: int
    loss: float
    learning_rates: dict[str, float]
    epoch_fraction: float | None
    """How much of the epoch's data has been trained on, where the reader can tell."""
    input_seconds: float = 0.0
    """How long the step waited for its rows, as a mean over the ranks."""
    loss_terms: dict[str, float] = field(default_factory=dict)
    """The model's extra terms, by name. `loss` includes them."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The values of `train.metrics`, if this step ends one of their windows."""


@dataclass(frozen=True)
class Evaluation:
    """Metrics over the whole evaluation data, for the weights after `step`."""

    step: int
    rows: int
    metrics: dict[str, float]
    """NaN where the data leaves a metric undefined."""
    notes: tuple[str, ...] = ()
    """What a reader of the metrics should know, such as groups that were skipped."""
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    """The same metrics for simple rules on the same rows, by the rule's name, such as `popular`."""

    def _repr_html_(self) -> str:
        return metrics_html(f"The weights of step {self.step:,}.", {"model": self})


@dataclass(frozen=True)
class RunResult:
    """The result of `run`. Its metrics are those of the weights that were exported."""

    step: int
    metrics: dict[str, float]
    """Those of `test` if the job has test rows, else those of `eval`."""
    export_dir: Path | None
    eval: Evaluation | None = None
    """The measurement on the evaluation rows, which may have helped to choose the weights."""
    test: Evaluation | None = None
    """The evaluation on the test rows, which had no part in choosing the weights."""

    def _repr_html_(self) -> str | None:
        if self.export_dir is None:
            return None
        measured = {name: each for name, each in {"eval": self.eval, "test": self.test}.items() if each}
        return metrics_html(f"The weights of step {self.step:,} are exported to {self.export_dir}.", measured)


if TYPE_CHECKING:
    import typer

    from rec.export.portable import PortableNetwork
    from rec.job.feature_rows import FeatureRows
    from rec.job.schema import EncodeJob, Job

hookspec = pluggy.HookspecMarker("rec")
hookimpl = pluggy.HookimplMarker("rec")
"""The decorator that marks a function or method as the implementation of one of rec's hooks."""


@hookspec
def rec_add_commands(app: "typer.Typer") -> None:
    """Add commands to `rec`."""


@hookspec
def rec_components() -> Mapping[str, Mapping[str, type[Any]]] | None:
    """Name components without entry points: `{"rec.models": {"mine": MyModel}}`."""


@hookspec(firstresult=True)
def rec_write_network(job: "Job", network: "PortableNetwork", file: Path) -> bool | None:
    """Write `network` to `file` in the form that `job.export.network` names, and return True.

    Return None to leave it to another plugin. It is also called before training, with random weights.
    """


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
    """The checkpoint of `step` is complete. Training may have gone on while it was written."""


@hookspec
def rec_run_end(job: "Job", result: RunResult | None) -> None:
    """The run is over. `result` is None if it failed or was stopped."""


@hookspec
def rec_run_confirmed(job: "Job", result: RunResult) -> None:
    """A run that had nothing left to train was run again. It calls no other hook of a run."""


@hookspec
def rec_check(
    job: "Job | EncodeJob",
    feature_rows: "Mapping[str, FeatureRows]",
    table_bytes: Mapping[tuple[str, ...], int],
    limit: int,
) -> None:
    """`rec check` has tried the job, and is about to print its summary.

    `feature_rows` gives at most `limit` rows of each source, `data.train` first. `table_bytes` gives the
    memory that each table takes in training, by the names of the features that share it.
    """
