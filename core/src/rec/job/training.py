"""The `train` block of a job."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from rec.config.base import Component, Config, Location
from rec.errors import RecError

Sharding = Literal["table_wise", "column_wise", "row_wise", "table_row_wise", "data_parallel"]


def _for_layers(optimizer: Any) -> Any:
    if optimizer.component(optimizer).fused_only:
        options = "" if optimizer.component.fused_only else " with these options"
        raise RecError(
            f"{optimizer.type} trains only tables{options}", remedy="Choose another, such as adam."
        )
    return optimizer


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise RecError(f"this is not a regular expression: {error}") from None
    return pattern


LayerOptimizer = Annotated[Any, Component("rec.optimizers"), AfterValidator(_for_layers)]


class ParameterGroup(Config):
    """Layers with an optimizer of their own."""

    pattern: Annotated[str, AfterValidator(_compiles)]
    """A regular expression that may match any part of a parameter's name, such as `model.output.bias`."""
    optimizer: LayerOptimizer
    """The optimizer for the parameters that match. It inherits no options from `dense_optimizer`."""


def group_name(index: int) -> str:
    return f"group_{index}"


class EarlyStopping(Config):
    """Stop once a metric no longer improves, and keep the best weights."""

    metric: str
    """The metric to watch, by its name in `metrics.json`."""
    patience: PositiveInt = 2
    """How many evaluations in a row may fail to improve on the best value so far."""


class TrainMetricsConfig(Config):
    """Metrics of the training rows, which are shown beside the loss. A bare list stands for its `names`."""

    names: list[str] = Field(min_length=1)
    """Which of the job's metrics to measure, by their names in `metrics.json`."""
    every_steps: PositiveInt | None = None
    """Each reported value covers the rows of this many steps. By default, `log_every_steps`."""
    decay: float = Field(0.0, ge=0, lt=1)
    """Smooths the values with a moving average, in which the previous value has this weight."""


def _read_names(options: Any) -> Any:
    return {"names": options} if isinstance(options, list) else options


_FROM_NAMES = BeforeValidator(_read_names, json_schema_input_type=TrainMetricsConfig | list[str])


class CheckpointConfig(Config):
    """When to save. A run also saves when it ends, and after each best evaluation."""

    every_steps: PositiveInt | None = None
    """Steps between checkpoints."""
    every_epochs: PositiveInt | None = 1
    """Epochs between checkpoints."""
    every_minutes: PositiveFloat | None = None
    """Minutes between checkpoints. By default, 10 with an endless source, such as a Kafka topic."""
    uri: Location | None = None
    """A folder for the checkpoints, on any fsspec storage. By default, `checkpoints` in `model_dir`."""
    keep: PositiveInt = 2
    """How many of the newest to keep. The checkpoint that each of them records as the best so far
    is kept too."""


class TrainConfig(Config):
    """How to train."""

    num_epochs: PositiveInt | None = None
    """Passes over the training data. By default, one, or as many as `num_steps` needs."""
    num_steps: PositiveInt | None = None
    """Stop after this many steps, even within an epoch."""
    eval_every_steps: PositiveInt | None = None
    """Steps between evaluations. By default, the model is evaluated at the end of each epoch."""
    eval_every_minutes: PositiveFloat | None = None
    """Minutes between evaluations. These come in addition to those of `eval_every_steps`."""
    export_every_minutes: PositiveFloat | None = None
    """Minutes between exports during training. With an endless source, such as a Kafka topic, it is 10 unless
    you set an export interval."""
    export_every_steps: PositiveInt | None = None
    """Steps between exports during training."""
    early_stopping: EarlyStopping | None = None
    """Stop training when a metric no longer improves."""
    dense_optimizer: LayerOptimizer = "adam"
    """The optimizer for the model's layers."""
    sparse_optimizer: Annotated[Any, Component("rec.optimizers")] = "adagrad"
    """The optimizer for the embedding tables."""
    parameter_groups: list[ParameterGroup] = []
    """Gives some parameters another optimizer than `dense_optimizer`. A parameter belongs to the first group
    that matches it."""
    ema_decay: float | None = Field(None, gt=0, lt=1)
    """Evaluate and export an exponential moving average of the layers' weights, with this decay per step."""
    warm_start: Location | None = None
    """A checkpoint, an export or a `model_dir` whose weights a new run starts from."""
    mixed_precision: Literal["bf16", "fp16"] | None = None
    """The precision of the layers' arithmetic in training. Weights and tables stay float32."""
    tf32: bool = False
    """In training on a GPU, multiply float32 matrices in TF32, which keeps 10 bits of each mantissa."""
    gradient_accumulation_steps: PositiveInt = 1
    """How many batches make one training step. The layers are updated once per step, but embedding tables
    with a fused optimizer are updated after each batch."""
    max_gradient_norm: PositiveFloat | None = None
    """Clip the gradient of the layers to this norm."""
    max_table_gradient: PositiveFloat | None = None
    """Clip each element of an embedding's gradient to this absolute value."""
    sharding: dict[str, Sharding | Annotated[list[Sharding], Field(min_length=1)]] = {}
    """The ways in which each embedding table may be sharded, by its name. `*` stands for all other tables. By
    default, TorchRec's planner chooses."""
    pipeline: bool | None = None
    """Use TorchRec's training pipeline, which copies and exchanges ids while the model computes. By default,
    it is used on GPUs."""
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    """When and where checkpoints are saved, and how many are kept."""
    log_every_steps: PositiveInt = 100
    """Steps between points in TensorBoard, and between progress lines when the output is not a terminal."""
    metrics: Annotated[TrainMetricsConfig, _FROM_NAMES] | None = None
    """The metrics that are also measured on the training rows."""
    tensorboard: bool | None = None
    """Write TensorBoard events to `model_dir`. By default, they are written if rec-tools is installed."""
    report: bool = True
    """Write `report.html` to `model_dir` when the run ends, if rec-tools is installed."""

    @property
    def epoch_limit(self) -> int | None:
        return self.num_epochs or (None if self.num_steps else 1)

    @property
    def optimizers(self) -> dict[str, Any]:
        """Each optimizer's options, by its name in `Step.learning_rates`."""
        groups = {group_name(index): group.optimizer for index, group in enumerate(self.parameter_groups)}
        return {"dense": self.dense_optimizer, "sparse": self.sparse_optimizer} | groups

    @property
    def schedules(self) -> dict[str, Any]:
        """Each schedule's options, by its key in the job."""
        return {
            f"train.{key}.schedule": each.schedule for key, each in self._keyed_optimizers() if each.schedule
        }

    @property
    def scheduling_metrics(self) -> dict[str, str]:
        """The metrics that schedules watch, each with a key that names it."""
        return {
            metric: f"train.{key}.schedule.metric"
            for key, optimizer in self._keyed_optimizers()
            if (schedule := optimizer.schedule)
            and (metric := schedule.component(schedule, optimizer.lr).metric)
        }

    def _keyed_optimizers(self) -> list[tuple[str, Any]]:
        keyed = [("dense_optimizer", self.dense_optimizer), ("sparse_optimizer", self.sparse_optimizer)]
        for index, group in enumerate(self.parameter_groups):
            keyed.append((f"parameter_groups.{index}.optimizer", group.optimizer))
        return keyed
