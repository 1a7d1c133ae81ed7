"""The contracts for models: layers, and a prediction from embedded features."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor, nn

from rec.config.base import Component, ComponentConfig, Config
from rec.metrics.base import PredictionKind
from rec.model.dropout import DropoutConfig, GroupDropout
from rec.model.embedded import Embedded
from rec.model.encoder import SequenceConfig
from rec.model.layout import GroupKind, Layout
from rec.model.loss import AuxiliaryOutputs
from rec.model.number_vectors import layer_for, layer_name


class Model(ABC):
    """The base class of everything that a job's `model` can name.

    The model's task decides how it is built, fitted, measured and saved.
    """

    task: ClassVar[str]
    """The name of its task, in the entry-point group `rec.tasks`."""
    kinds: ClassVar[tuple[PredictionKind, ...]] = ("probability", "classes", "value")
    """The kinds of prediction that its outputs can stand for, and so the losses that it takes."""

    @classmethod
    def search_space(cls, config: Any) -> Mapping[str, Any]:
        """What `rec tune` tries for a job without a `tune` block: options, each with choices or a range.

        An example is `{"layers": [1, 2, 4], "l2": {"low": 0.1, "high": 100.0, "log": True}}`.
        """
        return {}


class BaseModel(nn.Module, Model):
    """The base class of neural models.

    A model holds only its layers. rec takes care of embedding tables, devices, losses, metrics and saving.
    """

    class Config(ComponentConfig):
        """The model's options."""

        sequences: list[SequenceConfig] = []
        """Histories, such as a user's clicks. Each is encoded as one vector, which is added to one of the
        model's feature groups."""
        variational_dropout: DropoutConfig | None = None
        """Learn a dropout rate for each feature, which ranks the features by importance."""

    task = "ranking"

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        """The feature groups that the model takes."""
        return {"deep": GroupKind.FLAT}

    @classmethod
    def reads(cls, config: Any) -> list[str]:
        """The features that the model reads by name. A group takes one of them only if the job lists it."""
        return []

    @classmethod
    def unscaled(cls, config: Any) -> list[str]:
        """The dense features whose numbers it needs as they are, such as times. None is scaled by default."""
        return []

    def __init__(self, inputs: Layout) -> None:
        super().__init__()
        self.sequence_encoders = nn.ModuleList(
            sequence.encoder.component(sequence.encoder, *inputs.encoder_inputs(sequence))
            for sequence in inputs.sequences.values()
        )
        self.number_vectors = nn.ModuleDict(
            {layer_name(spec.name): layer_for(spec) for spec in inputs.number_vectors}
        )
        self.group_dropouts: Any = nn.ModuleDict(
            {layer_name(group): _dropout_of(group, inputs) for group in inputs.dropped_groups}
        )

    @abstractmethod
    def predict(self, features: Embedded) -> Any: ...

    def loss_terms(self, features: Embedded, outputs: Any) -> Mapping[str, Tensor | AuxiliaryOutputs]:
        """Extra terms of the training loss, by name. They are added to the job's loss, and logged.

        A term is [rows], one number that is a mean over the rows, or `AuxiliaryOutputs`. This is called only
        in training, after `predict`, with what that gave as `outputs`. Only here does `features` have labels.
        """
        return {}

    @property
    def has_loss_terms(self) -> bool:
        return type(self).loss_terms is not BaseModel.loss_terms or bool(self.group_dropouts)


def _dropout_of(group: str, inputs: Layout) -> GroupDropout:
    assert inputs.dropout is not None
    is_stacked = inputs.kinds[group] in (GroupKind.FIELDS, GroupKind.FIRST_ORDER)
    widths = {name: 1 if is_stacked else inputs.dim(name) for name in inputs.groups[group]}
    return GroupDropout(group, widths, inputs.dropout)


class RankModel(BaseModel):
    """The base class of ranking models that score each row for one task. A subclass implements `predict`."""

    def __init__(self, config: Any, inputs: Layout, outputs: int) -> None:
        """`outputs` is how many numbers per row the job's loss needs."""
        super().__init__(inputs)
        self.config = config

    @abstractmethod
    def predict(self, features: Embedded) -> Tensor:
        """Return the raw outputs, [rows, outputs], before any sigmoid or softmax."""


class TaskConfig(Config):
    """One of a model's tasks. A bare name stands for `{name: ...}`."""

    name: str = Field(min_length=1)
    """The task's name, which appears in the names of its score and metrics, as in `score_<name>` and
    `auc_<name>`."""
    label: str | None = None
    """The task's label, which is one of `data.label_fields`. By default, the one with the task's name."""
    loss: Annotated[Any, Component("rec.losses")] | None = None
    """The task's loss. By default, the job's `loss`."""
    metrics: list[Annotated[Any, Component("rec.metrics")]] | None = None
    """The task's metrics. By default, the job's `metrics`, or else the usual ones for the loss."""
    weight: NonNegativeFloat = 1.0
    """The weight of the task's loss. At 0, the task is still scored and measured, but not learned."""
    min_pareto_weight: float = Field(0.0, ge=0, lt=1)
    """The smallest weight that the model's `pareto_weights` may give to this task's loss."""
    sample_weight: str | None = None
    """The column that holds this task's row weights. It is one of `data.sample_weight_fields`."""
    space: str | None = None
    """One of `data.label_fields`. The task is learned and measured only on rows where that label is above 0,
    as when conversion is learned only from clicks."""
    out_of_space_weight: NonNegativeFloat = 0.0
    """The weight that the task's loss gives to rows outside its `space`."""

    @model_validator(mode="before")
    @classmethod
    def _read_name(cls, options: Any) -> Any:
        return {"name": options} if isinstance(options, str) else options


class MultiTaskRank(BaseModel):
    """The base class of ranking models that score each row for several tasks."""

    class Config(BaseModel.Config):
        tasks: list[TaskConfig] = []
        """The tasks that the model predicts. By default, one for each of `data.label_fields`."""
        pareto_weights: bool = False
        """Choose new weights for the tasks' losses in each batch, so that the step helps every task."""

    def __init__(self, config: Any, inputs: Layout, outputs: Mapping[str, int]) -> None:
        """`outputs` is how many numbers per row each task needs, in the order of `config.tasks`."""
        super().__init__(inputs)
        self.config = config

    @abstractmethod
    def predict(self, features: Embedded) -> list[Tensor]:
        """Return each task's raw outputs, [rows, outputs], in order and before any sigmoid or softmax."""
