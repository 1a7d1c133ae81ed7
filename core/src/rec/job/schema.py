"""The keys of a job. Importing this module does not load torch."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PrivateAttr, model_validator

from rec.data.config import DataConfig, EncodingConfig
from rec.errors import RecError
from rec.job.training import TrainConfig
from rec.plugins.config import Component, Config, Location
from rec.plugins.registry import Plugins


class ModelJob(Config):
    """The part of a job that defines its model, which is all that an export keeps."""

    plugins: list[Location] = []
    """Python files that add components and hooks."""
    data: EncodingConfig
    """How columns are encoded."""
    features: list[Annotated[Any, Component("rec.features")]] = Field(min_length=1)
    """The model's inputs."""
    feature_groups: dict[str, list[str]] = {}
    """The features of each group that the model takes. A group left out holds all that fit it."""
    model: Annotated[Any, Component("rec.models")]
    """The architecture."""
    loss: Annotated[Any, Component("rec.losses")] = "binary_cross_entropy"
    """What training minimises."""

    _registry: Plugins = PrivateAttr(default_factory=Plugins)

    @property
    def registry(self) -> Plugins:
        """The installed plugins and the job's own."""
        return self._registry


class Job(ModelJob):
    """A whole job file."""

    model_dir: Location
    """The folder for everything that a run writes."""
    seed: NonNegativeInt = 0
    """Seeds initial weights, dropout and shuffling."""
    data: DataConfig
    """Where rows come from, and how they are batched and encoded."""
    metrics: list[Annotated[Any, Component("rec.metrics")]] | None = None
    """What evaluation reports. Unset, the usual ones for the loss."""
    train: TrainConfig = {}  # type: ignore[assignment]
    """How to train."""

    @model_validator(mode="after")
    def _check_across_keys(self) -> Self:
        from rec.job.assemble import create_layout, create_parser
        from rec.job.tasks import check_tasks

        if "://" in self.model_dir or "::" in self.model_dir:
            raise RecError(
                "this must be a folder on a mounted disk", where="model_dir", remedy="Give a plain path."
            )
        check_tasks(self)
        create_layout(self, create_parser(self, "train").specs)
        return self
