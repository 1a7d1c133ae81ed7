"""What hooks are told during a run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Step:
    """One optimizer step, over all ranks."""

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


@dataclass(frozen=True)
class Evaluation:
    """Metrics over the whole evaluation data, for the weights after `step`."""

    step: int
    rows: int
    metrics: dict[str, float]
    """NaN where the data leaves a metric undefined."""
    notes: tuple[str, ...] = ()
    """What a reader of the metrics should know, such as groups that were skipped."""


@dataclass(frozen=True)
class RunResult:
    """What a run made. The metrics are those of the weights that were exported."""

    step: int
    metrics: dict[str, float]
    """Those of `test` if the job has test rows, else those of `eval`."""
    export_dir: Path | None
    eval: Evaluation | None = None
    """The measurement on the evaluation rows, which may have helped to choose the weights."""
    test: Evaluation | None = None
    """The measurement on the test rows, which chose nothing."""
