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
    """For each label column, a map from its values to the numbers that they stand for. The key `*` matches
    all other values."""
    sample_weight_fields: list[str] = []
    """The columns that hold each row's weight in the loss and the metrics. A single-task model uses the
    first."""
    fg_engine: Annotated[Any, Component("rec.fg_engines")] = "builtin"
    """The engine that computes features from the input columns."""
    conventions: Literal["rec", "pyfg"] = _Unset("rec")  # type: ignore[assignment]
    """The rules for turning values into ids and for filling in missing values. `pyfg` gives exactly the
    results of TorchEasyRec, and is implied by `fg_engine: pyfg`."""
    fg_mode: FgMode = "dag"
    """How much feature generation the input still needs. `dag` and `normal` read raw data, `bucketize` reads
    computed values that still have to be turned into ids, and `none` reads fully encoded rows."""
    fg_threads: PositiveInt = 1
    """How many threads compute the features of one batch in `fg_mode: dag`."""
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
    """Sets aside some rows of `data.train`, which are then not trained on. They serve as `data.eval` and
    `data.test`, unless those are set."""
    train: _TrainingRows = None  # type: ignore[assignment]
    """The rows to train on. Required, unless the model's task gets its rows elsewhere."""
    eval: Source | None = None
    """The rows to evaluate on."""
    test: Source | None = None
    """The rows to test on. They are measured only at the end, with the weights that are exported."""
    batch_size: PositiveInt = 1024
    """Rows per training batch on each rank (training process)."""
    eval_batch_size: PositiveInt | None = None
    """Rows per batch in evaluation. By default, `batch_size`."""
    drop_remainder: bool = False
    """Drop the last training batch if it is not full. Evaluation always uses every row."""
    batch_wait_seconds: PositiveFloat = BATCH_WAIT_SECONDS
    """With an endless source, such as a Kafka topic, how long a row may wait for its batch to fill."""
    num_workers: NonNegativeInt = 0
    """How many processes load data for each rank. With 0, background threads load it instead."""
    shuffle: bool | None = None
    """Whether the training rows are shuffled anew in each epoch. By default they are, unless the source or a
    loss needs them in order."""
    shuffle_buffer_size: PositiveInt = 32
    """Shuffling mixes the rows of at least this many batches at a time. It is also the most batches that are
    reordered in memory at once."""
    sample_mask_prob: float = Field(0.0, ge=0, le=1)
    """The share of training rows in which the features with `use_mask` are replaced by their default
    value."""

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
