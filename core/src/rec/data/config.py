"""The `data` block of a job."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from rec.data.endless import BATCH_WAIT_SECONDS
from rec.data.source import Source, TrainingSource
from rec.plugins.config import Component, Config


def _plain_mode(mode: Any) -> Any:
    return mode.lower().removeprefix("fg_") if isinstance(mode, str) else mode


FgMode = Annotated[Literal["dag", "normal", "none", "bucketize"], BeforeValidator(_plain_mode)]


class EncodingConfig(Config):
    """What the columns mean, wherever the rows come from."""

    label_fields: list[str] = []
    """The columns that hold labels."""
    sample_weight_fields: list[str] = []
    """The columns that weigh each row's loss. A single-task model uses the first."""
    fg_mode: FgMode = "dag"
    """How much feature generation the columns still need."""
    fg_engine: Annotated[Any, Component("rec.fg_engines")] = "builtin"
    """What generates the features."""
    fg_threads: PositiveInt = 1
    """Threads that share one batch's features in `fg_mode: dag`."""
    fg_encoded_multival_sep: str = "\x03"
    """What separates the values of one cell in `fg_mode: none`."""


class DataConfig(EncodingConfig):
    """Where rows come from, and how they are batched."""

    train: TrainingSource
    """The rows to train on."""
    eval: Source | None = None
    """The rows to evaluate on."""
    test: Source | None = None
    """Rows that are measured only at the end, with the weights that are exported."""
    batch_size: PositiveInt = 1024
    """Rows per training step on each rank."""
    eval_batch_size: PositiveInt | None = None
    """Rows per batch in evaluation. Unset, `batch_size`."""
    drop_remainder: bool = False
    """Leave out a last training batch that is not full. Evaluation always takes every row."""
    batch_wait_seconds: PositiveFloat = BATCH_WAIT_SECONDS
    """With an endless source, how long a row may wait for its batch to fill."""
    num_workers: NonNegativeInt = 0
    """Loader processes per rank. With 0, threads prefetch."""
    shuffle: bool = False
    """Shuffle the training splits, and the rows within each window, anew in each epoch."""
    shuffle_buffer_size: PositiveInt = 32
    """The size of a shuffled window, in batches."""
    sample_mask_prob: float = Field(0.0, ge=0, le=1)
    """The share of training rows in which the features with `use_mask` take their default."""
