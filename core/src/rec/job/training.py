"""The `train` block of a job."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from rec.plugins.config import Component, Config


class EarlyStopping(Config):
    """Stop once a metric no longer improves, and keep the best weights."""

    metric: str
    """The metric to watch, by its name in `metrics.json`."""
    patience: PositiveInt = 2
    """How many evaluations in a row may fail to improve on the best."""


class CheckpointConfig(Config):
    """When to save. A run also saves when it ends, and after each best evaluation."""

    every_steps: PositiveInt | None = None
    """Steps between saves."""
    every_epochs: PositiveInt | None = 1
    """Epochs between saves."""
    keep: PositiveInt = 2
    """How many of the newest to keep, besides the best."""


class TrainConfig(Config):
    """How to train."""

    num_epochs: PositiveInt | None = None
    """Passes over the training data. Unset, one, or as many as `num_steps` needs."""
    num_steps: PositiveInt | None = None
    """Stop after this many steps, even within an epoch."""
    eval_every_steps: PositiveInt | None = None
    """Steps between evaluations. Unset, each epoch ends with one."""
    early_stopping: EarlyStopping | None = None
    """When to stop sooner."""
    dense_optimizer: Annotated[Any, Component("rec.optimizers")] = "adam"
    """Trains the layers."""
    sparse_optimizer: Annotated[Any, Component("rec.optimizers")] = "adagrad"
    """Trains the embedding tables."""
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    """When to save."""
    log_every_steps: PositiveInt = 100
    """Steps between points in TensorBoard, and between lines of progress off a terminal."""
    tensorboard: bool = True
    """Write TensorBoard events to `model_dir`."""

    @property
    def epoch_limit(self) -> int | None:
        return self.num_epochs or (None if self.num_steps else 1)
