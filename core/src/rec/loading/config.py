"""The `data` block of a job."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    field_serializer,
    field_validator,
    model_validator,
)

from rec.config.base import Component, Config
from rec.errors import RecError, suggest
from rec.io.holdout import Holdout
from rec.io.reader import with_part
from rec.io.source import Source, TrainingSource
from rec.io.stream.endless import BATCH_WAIT_SECONDS

if TYPE_CHECKING:  # Only a task that requires `data.train` reads it.
    _TrainingRows = TrainingSource
else:
    _TrainingRows = TrainingSource | None


def _plain_mode(mode: Any) -> Any:
    return mode.lower().removeprefix("fg_") if isinstance(mode, str) else mode


class _Unset(str):
    """A default that a validator can tell apart from the same word in a job."""


_Mode = Literal["dag", "normal", "none", "bucketize"]
_MODES = "|".join(f"{mode}|{mode.upper()}" for mode in get_args(_Mode))
_SpeltMode = Annotated[str, WithJsonSchema({"type": "string", "pattern": f"^(fg_|FG_)?({_MODES})$"})]
FgMode = Annotated[_Mode, BeforeValidator(_plain_mode, json_schema_input_type=_Mode | _SpeltMode)]
Spelling = Annotated[str, BeforeValidator(lambda key: str(key).lower() if isinstance(key, bool) else key)]


class EncodingConfig(Config):
    """What the columns mean, wherever the rows come from."""

    label_fields: list[str] = []
    """The columns that hold labels."""
    label_values: dict[str, Annotated[dict[Spelling, FiniteFloat], Field(min_length=1)]] = {}
    """For a label column, the number that each of its values stands for. `*` stands for all others."""
    sample_weight_fields: list[str] = []
    """The columns that weigh each row's loss and metrics. A single-task model uses the first."""
    fg_engine: Annotated[Any, Component("rec.fg_engines")] = "builtin"
    """What generates the features."""
    conventions: Literal["rec", "pyfg"] = _Unset("rec")  # type: ignore[assignment]
    """How values become ids and what a missing one becomes. `pyfg` gives exactly what TorchEasyRec does.

    The pyfg engine implies it.
    """
    fg_mode: FgMode = "dag"
    """How much feature generation the columns still need."""
    fg_threads: PositiveInt = 1
    """Threads that share one batch's features in `fg_mode: dag`."""
    fg_encoded_multival_sep: str = "\x03"
    """What separates the values of one cell in `fg_mode: none`."""

    @field_validator("conventions", mode="wrap")
    @classmethod
    def _imply_conventions(cls, given: Any, read: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        from rec.features.engine.base import conventions_of

        asked = None if isinstance(given, _Unset) else read(given)
        if "fg_engine" not in info.data:  # Its own mistake is reported.
            return asked
        try:
            return conventions_of(info.data["fg_engine"], asked)
        except RecError as error:
            raise RecError(error.what, remedy=error.remedy) from None

    @model_validator(mode="after")
    def _check_label_values(self) -> Self:
        for name in self.label_values.keys() - self.label_fields:
            remedy = suggest(name, self.label_fields)
            raise RecError(f"{name!r} is not one of label_fields", where="label_values", remedy=remedy)
        return self


class DataConfig(EncodingConfig):
    """Where rows come from, and how they are batched."""

    holdout: Holdout | None = None
    """Rows of `train` that are not trained on. They stand in for `eval` and `test` where those are unset."""
    train: _TrainingRows = None  # type: ignore[assignment]
    """The rows to train on. Required, unless the model's task gets its rows elsewhere."""
    eval: Source | None = None
    """The rows to evaluate on."""
    test: Source | None = None
    """Rows that are measured only at the end, with the weights that are exported."""
    batch_size: PositiveInt = 1024
    """Rows per training step on each rank."""
    eval_batch_size: PositiveInt | None = None
    """Rows per batch in evaluation. By default, `batch_size`."""
    drop_remainder: bool = False
    """Leave out a last training batch that is not full. Evaluation always takes every row."""
    batch_wait_seconds: PositiveFloat = BATCH_WAIT_SECONDS
    """With an endless source, how long a row may wait for its batch to fill."""
    num_workers: NonNegativeInt = 0
    """Loader processes per rank. With 0, threads prefetch."""
    shuffle: bool | None = None
    """Shuffle the training rows anew in each epoch. By default, yes unless the source or a loss needs
    order."""
    shuffle_buffer_size: PositiveInt = 32
    """The fewest batches that are shuffled together, and the most that are put in order in memory at once."""
    sample_mask_prob: float = Field(0.0, ge=0, le=1)
    """The share of training rows in which the features with `use_mask` take their default."""

    @field_validator("train", "eval", "test")
    @classmethod
    def _hold_out(cls, source: Any, info: ValidationInfo) -> Any:
        """With a holdout, `train` gives only its own part, and an unset source gives a held-out part."""
        holdout, train = info.data.get("holdout"), info.data.get("train")
        for part in holdout.parts if holdout else ():
            if part.name == info.field_name == "train" and source:
                return with_part(source, part)
            if part.name == info.field_name and train and not source:
                return with_part(train.up_to_now(), part)
        return source

    @field_serializer("eval", "test", mode="wrap")
    def _as_written(self, source: Any, serialize: SerializerFunctionWrapHandler) -> Any:
        return None if source and source._part else serialize(source)
