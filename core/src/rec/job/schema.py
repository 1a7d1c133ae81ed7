"""The keys of a job. Importing this module does not load torch."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    model_validator,
)

from rec.config.base import Component, Config, Location, plugins_of
from rec.config.blocks import JobBlock, is_block, read_blocks
from rec.config.mistakes import Mistake, Mistakes, mistakes_in, without_misspelt
from rec.errors import RecError
from rec.io.source import Source
from rec.io.writer import Sink
from rec.job.training import TrainConfig
from rec.loading.config import DataConfig, EncodingConfig
from rec.plugins.registry import Plugins

if TYPE_CHECKING:
    from rec.task.base import BaseTask

BlockT = TypeVar("BlockT", bound=JobBlock)


def _on_disk(folder: str) -> str:
    if "://" in folder or "::" in folder:
        raise RecError("this must be a folder on a mounted disk", remedy="Give a plain path.")
    return folder


Folder = Annotated[Location, AfterValidator(_on_disk)]
Precision = Literal["fp32", "fp16", "int8"]


class FeatureJob(Config):
    """The part of a job that turns columns into features."""

    plugins: list[Location] = []
    """Python files that add components and hooks."""
    data: EncodingConfig
    """How columns are encoded."""
    features: list[Annotated[Any, Component("rec.features")]] = Field(min_length=1)
    """The model's inputs."""

    _registry: Plugins = PrivateAttr(default_factory=Plugins)

    @property
    def registry(self) -> Plugins:
        """The installed plugins and the job's own."""
        return self._registry


class ModelJob(FeatureJob):
    """The part of a job that defines its model, which is all that an export keeps."""

    # The extra keys are plugins' blocks, which `_read_blocks` has checked.
    model_config = ConfigDict(extra="allow")

    data: EncodingConfig = {}  # type: ignore[assignment]
    """How columns are encoded."""
    features: list[Annotated[Any, Component("rec.features")]] = []
    """The model's inputs. Required, unless the model's task takes none."""
    feature_groups: dict[str, list[str]] = {}
    """For each of the model's feature groups, the names of its features. A group that is not listed gets
    every feature that fits it."""
    model: Annotated[Any, Component("rec.models")]
    """The model to train, with its options."""
    loss: Annotated[Any, Component("rec.losses")] = "binary_cross_entropy"
    """The loss that training minimises. For a retrieval model, the default is a softmax over its
    negatives."""

    @property
    def task_class(self) -> "type[BaseTask]":
        """The task that the model names."""
        return _task_of(self.model.component, self.registry)

    @property
    def blocks(self) -> Mapping[str, JobBlock]:
        """The blocks of plugins that this job has, by their keys. Each is also an attribute."""
        return {key: block for key, block in (self.model_extra or {}).items() if block is not None}

    def block(self, kind: type[BlockT]) -> BlockT | None:
        """The block of a class, if the job has one. Unlike the attribute, this has a static type."""
        return next((block for block in self.blocks.values() if isinstance(block, kind)), None)

    if not TYPE_CHECKING:  # Type checkers would otherwise accept any attribute.

        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:
                if name.startswith("_") or not is_block(name, self.registry):
                    raise
                return None

    @classmethod
    def required_keys(cls, options: Mapping[str, Any], plugins: Plugins) -> Collection[str]:
        """The dotted keys that the schema leaves optional, but that a job with these raw `options` needs."""
        model = options.get("model")
        name = model.get("type") if isinstance(model, Mapping) else getattr(model, "type", model)
        try:
            required = _task_of(plugins.load("rec.models", str(name)), plugins).requires
        except RecError:  # Validating the model reports it. What an unknown model needs cannot be told.
            is_unknown = isinstance(name, str) and name not in plugins.names("rec.models")
            required = () if is_unknown else ("data.train", "features")
        # An export leaves out the sources, and the blocks that only training needs.
        return [key for key in required if issubclass(cls, Job) or key == "features"]

    @model_validator(mode="wrap")
    @classmethod
    def _read_blocks(cls, options: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if not isinstance(options, Mapping):
            return handler(options)
        plugins, keys = plugins_of(info), list(cls.model_fields)
        blocks, mistakes = read_blocks(options, plugins, own_keys=keys, in_export=not issubclass(cls, Job))
        mistakes = [*_missing(options, cls.required_keys(options, plugins)), *mistakes]
        try:
            job = handler({key: options[key] for key in keys if key in options} | blocks)
        except ValidationError as error:
            mistakes = [*mistakes_in(error, options, keys), *mistakes]
        if mistakes:
            mistakes = without_misspelt(mistakes, DataConfig.model_fields, ("data",))
            raise Mistakes(without_misspelt(mistakes, keys))
        return job

    @model_validator(mode="after")
    def _complete(self) -> Self:
        return self.task_class.completed(self)


def _task_of(model: type[Any], plugins: Plugins) -> "type[BaseTask]":
    if not isinstance(name := getattr(model, "task", None), str):
        remedy = "Derive it from rec.RankModel, or set its `task` to the name of one in rec.tasks."
        raise RecError(f"{model.__qualname__} names no task", where="model", remedy=remedy)
    try:
        return plugins.load("rec.tasks", name)
    except RecError as error:
        raise error.within("model") from None


def _missing(options: Mapping[str, Any], required: Collection[str]) -> Iterator[Mistake]:
    for key in required:
        value: Any = options
        path: tuple[str, ...] = ()
        for step in key.split("."):
            if isinstance(value, Mapping):
                value, path = value.get(step), (*path, step)
        if value is None:
            yield Mistake(path, "this key is required", kind="missing")
        elif key == "features" and isinstance(value, list) and not value:
            yield Mistake(path, "should have at least 1 item, not a list of 0")


class ExportConfig(Config):
    """The form of the export, and where it is published."""

    tables: Precision = "fp32"
    """The number format in which the export stores embedding tables. Metrics are always computed with the
    `fp32` weights."""
    network: Literal["pt2", "onnx"] | None = None
    """Also write the network for other runtimes, as a `torch.export` program or as ONNX."""
    uri: Location | None = None
    """A URI or folder to which each export is also published. Whoever loads from there always gets a complete
    version."""
    increments: NonNegativeInt | None = None
    """How many exports in a row may be published as increments, which hold only the changed rows of the
    embedding tables. By default, 20 with an endless source, such as a Kafka topic."""

    @model_validator(mode="after")
    def _check_increments(self) -> Self:
        if self.increments and self.network:
            raise ValueError("a network's file holds all the tables, so it cannot be sent in increments")
        return self


class Job(ModelJob):
    """A job that trains a model."""

    model_dir: Folder
    """The folder for everything that a run writes."""
    seed: NonNegativeInt = 0
    """The random seed for initial weights, dropout, shuffling and masks."""
    data: DataConfig = {}  # type: ignore[assignment]
    """Where rows come from, and how they are batched and encoded."""
    metrics: list[Annotated[Any, Component("rec.metrics")]] | None = None
    """The metrics that evaluation reports. By default, the usual ones for the loss."""
    train: TrainConfig = {}  # type: ignore[assignment]
    """How to train."""
    export: ExportConfig = {}  # type: ignore[assignment]
    """The form of the export, and where it is published."""

    @property
    def most_increments(self) -> int:
        """`export.increments`, or its default for this job."""
        if self.export.increments is not None:
            return self.export.increments
        return 20 if self.data.train and self.data.train.is_endless and not self.export.network else 0

    @model_validator(mode="after")
    def _check_across_keys(self) -> Self:
        for block in self.blocks.values():
            if check := getattr(block, "check_job", None):
                check(self)
        self.task_class(self).validate()
        return self


class EncodeConfig(Config):
    """What encoding writes."""

    to: Literal["none", "bucketize"] = "none"
    """The `fg_mode` of the job that will read the output. `none` writes finished ids, and `bucketize` writes
    values that still have to be turned into ids."""
    keep: list[str] | Literal["ALL_COLUMNS"] = []
    """Input columns to copy, besides labels and sample weights."""


class EncodeDataConfig(DataConfig):
    """Where rows come from, and how they are encoded."""

    train: Source | None = None  # type: ignore[assignment]
    """The rows to fit vocabularies on and, for `rec run`, to encode."""


class EncodeJob(FeatureJob):
    """A job that only generates features."""

    model_dir: Folder | None = None
    """Where fitted vocabularies and statistics are kept, for later encoding and for training."""
    seed: NonNegativeInt = 0
    """It has no effect, because encoding uses no randomness. It is accepted so that a training job still runs
    when you remove its model."""
    data: EncodeDataConfig = {}  # type: ignore[assignment]
    """Where rows come from, and how they are encoded."""
    encode: EncodeConfig = {}  # type: ignore[assignment]
    """What is written."""
    output: Sink | None = None
    """Where `rec run` writes the encoded rows."""

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        from rec.job.prepared import feature_parser  # It loads torch.

        feature_parser(self, label_fields=self.data.label_fields)
        return self
