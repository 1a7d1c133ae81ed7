"""The `data` block of a job."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from rec.data.source import Source
from rec.plugins.config import Config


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
    fg_encoded_multival_sep: str = "\x03"
    """What separates the values of one cell in `fg_mode: none`."""


class DataConfig(EncodingConfig):
    """Where rows come from, and how they are batched."""

    train: Source
    """The rows to train on."""
    eval: Source | None = None
    """The rows to evaluate on."""
    batch_size: PositiveInt = 1024
    """Rows per training step on each rank."""
    eval_batch_size: PositiveInt | None = None
    """Rows per batch in evaluation. Unset, `batch_size`."""
    drop_remainder: bool = False
    """Leave out a last training batch that is not full. Evaluation always takes every row."""
    num_workers: NonNegativeInt = 0
    """Loader processes per rank. With 0, threads prefetch."""
    shuffle: bool = False
    """Shuffle the training splits, and the rows within each window, anew in each epoch."""
    shuffle_buffer_size: PositiveInt = 32
    """The size of a shuffled window, in batches."""
