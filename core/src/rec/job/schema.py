"""The keys of a job. Importing this module does not load torch."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, PrivateAttr

from rec.data.config import DataConfig
from rec.plugins.config import Component, ComponentConfig, Config, Location
from rec.plugins.registry import Plugins


class EarlyStopping(Config):
    """Stop once a metric no longer improves, and keep the best weights."""

    metric: str
    """The metric to watch, by its name in `metrics.json`."""
    patience: PositiveInt = 2
    """How many evaluations in a row may fail to improve on the best."""


class TrainConfig(Config):
    """How to train."""

    num_epochs: PositiveInt = 1
    """Passes over the training data."""
    early_stopping: EarlyStopping | None = None
    """When to stop before the last epoch."""
    log_every_steps: PositiveInt = 100
    """Steps between points in TensorBoard, and between lines of progress off a terminal."""
    tensorboard: bool = True
    """Write TensorBoard events to `model_dir`."""
    dense_optimizer: Annotated[Any, Component("rec.optimizers")] = "adam"
    """Trains the layers."""
    sparse_optimizer: Annotated[Any, Component("rec.optimizers")] = "adagrad"
    """Trains the embedding tables."""


class Job(Config):
    """A whole job file."""

    model_dir: Location
    """The folder for everything that a run writes."""
    seed: NonNegativeInt = 0
    """Seeds initial weights, dropout and shuffling."""
    plugins: list[Location] = []
    """Python files that add components and hooks."""
    data: DataConfig
    features: list[Annotated[ComponentConfig, Component("rec.features")]] = Field(min_length=1)
    """The model's inputs."""
    feature_groups: dict[str, list[str]] = {}
    """The features of each group that the model takes. A group left out holds all that fit it."""
    model: Annotated[ComponentConfig, Component("rec.models")]
    """The architecture."""
    loss: Annotated[ComponentConfig, Component("rec.losses")] = "binary_cross_entropy"
    """What training minimises."""
    metrics: list[Annotated[ComponentConfig, Component("rec.metrics")]] = []
    """What evaluation reports."""
    train: TrainConfig = {}

    _registry: Plugins = PrivateAttr(default_factory=Plugins)

    @property
    def registry(self) -> Plugins:
        """The installed plugins and the job's own."""
        return self._registry
