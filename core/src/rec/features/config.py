"""The options of features. A type's `Config` derives from the groups of options that suit it."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from rec.columns.values import Conventions as Conventions
from rec.config.base import ComponentConfig, Location
from rec.errors import suggest
from rec.features.bucketizers import Bucketizer
from rec.features.normalizers import Normalizer
from rec.features.vectors import InitConfig, NumberVectorConfig

PAD = "<PAD>"
"""The word for a missing value in a vocabulary or a hash, where `0` may well be a real one."""

_SIDES = ("user", "item", "context", "feature", "const")


class Input(NamedTuple):
    """One input of a feature: a column, another feature's output, or a constant."""

    side: str
    """`user`, `item` or `context` for a column, `feature` for another's output, `const` for fixed text."""
    column: str
    """What follows the colon: the name of the column or feature, or the text itself."""

    @classmethod
    def parse(cls, expression: str) -> "Input":
        """Read `side:column`, or a bare `column` of the item."""
        side, colon, column = expression.partition(":")
        if not colon:
            side, column = "item", expression
        if side not in _SIDES:
            raise ValueError(f"{side!r} is not a side. {suggest(side, _SIDES)}")
        if not column:
            raise ValueError(f"{expression!r} names no column")
        return cls(side, column)


class Group(NamedTuple):
    """A grouped sequence, as its members know it."""

    name: str
    sequence_pk: str | None


def _names_an_input(expression: str) -> str:
    Input.parse(expression)
    return expression


def _without_zero_fraction(word: str) -> str:
    """`42.0` is the id `42`, in a job as in the data."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", word)


def _separates(separator: str) -> str:
    if len(separator) != 1 and separator != "[]":
        raise ValueError(f"{separator!r} is neither one character nor []")
    return separator


Expression = Annotated[str, AfterValidator(_names_an_input)]
Word = Annotated[str, AfterValidator(_without_zero_fraction)]
Character = Annotated[str, Field(min_length=1, max_length=1)]
Separator = Annotated[
    str,
    AfterValidator(_separates),
    Field(json_schema_extra={"anyOf": [{"minLength": 1, "maxLength": 1}, {"const": "[]"}]}),
]
TableSize = Annotated[int, Field(gt=0, lt=2**63)]


class FeatureConfig(ComponentConfig):
    """The options that every feature has."""

    name: str = Field(min_length=1)
    """The name of the feature's output."""
    default_value: Word = ""
    """The value to use for an empty cell. It is bucketized but not normalized."""
    separator: Separator = "\x1d"
    """What separates the values of one cell. `[]` reads a list in brackets, such as `[18, 20]`."""
    value_dim: NonNegativeInt | None = None
    """For numbers, how many a cell holds. For ids, how many of a cell's ids are kept. 0 means any number. By
    default, it is 0 for ids outside a sequence, and otherwise 1."""
    sequence_length: PositiveInt | None = None
    """Makes the feature a sequence, and keeps this many items from its start."""
    sequence_delim: Separator | None = None
    """Makes the feature a sequence, with this separator between its items. By default, `;`. `[]` reads a list
    in brackets."""
    sequence_fields: Annotated[list[str], Field(min_length=1)] | None = None
    """In a sequence, the names of the inputs that have a value for each item. The other inputs are repeated
    for each item."""
    stub_type: bool = False
    """Makes the feature an intermediate step, called a stub. Other features read it as `feature:<name>`, and
    it has no output of its own."""
    use_mask: bool = False
    """Whether the feature is replaced by its default value in the training rows that `sample_mask_prob`
    picks."""
    fg_encoded_default_value: Word = ""
    """The encoded value to use for an empty cell in `fg_mode: none`."""
    encoded_column: str | None = Field(None, min_length=1)
    """The column that holds the feature in `fg_mode: none` and `bucketize`. By default, the column with the
    feature's name. Two features that differ only in their embedding tables can share a column."""
    embedding_dim: PositiveInt | None = None
    """The width of the feature's embedding, or of its `number_vector`."""
    number_vector: NumberVectorConfig | None = None
    """Turns a dense feature into a learned vector, which the model uses like the embedding of an id."""
    embedding_name: str | None = None
    """The name of the feature's embedding table. Features that give the same name share a table. By default,
    it is the feature's own name."""
    pretrained: Location | None = None
    """A file of initial vectors, one for each row of the table: `.safetensors` or `.npy`."""
    init: InitConfig | None = None
    """The distribution from which the embedding table is initialized. By default, normal with a standard
    deviation of 0.01."""
    trainable: bool = True
    """Whether training updates the feature's embedding table."""
    pooling: Literal["sum", "mean", "weighted_mean"] = "sum"
    """How the vectors of a cell's ids are combined. `weighted_mean` divides by the sum of their weights."""
    out_of_range: Literal["error", "default"] | None = None
    """What happens to an id outside the table. `error` stops the run, and `default` gives it the row
    `default_bucketize_value` and counts it. By default, it is an error only in training."""
    default_bucketize_value: NonNegativeInt | None = None
    """The row for an id outside the table, and for a value outside the vocabulary. By default, they have a
    row of their own."""

    _group: Group | None = PrivateAttr(None)
    _conventions: Conventions = PrivateAttr("rec")

    @property
    def conventions(self) -> Conventions:
        """The job's `data.conventions`, in the options that a feature is built with."""
        return self._conventions

    def with_conventions(self, conventions: Conventions) -> Self:
        """A copy that follows these conventions."""
        copy = self.model_copy()
        copy._conventions = conventions
        return copy

    @property
    def group(self) -> Group | None:
        """The grouped sequence that it is a member of, if any. `name` then starts with `<group>__`."""
        return self._group

    @property
    def short_name(self) -> str:
        """`name` as the job wrote it."""
        return self.name.removeprefix(f"{self._group.name}__") if self._group else self.name

    @property
    def encoded_name(self) -> str:
        """The column that holds its values once they are encoded."""
        return self.encoded_column or self.name

    def as_member(self, group: Group, length: int | None, delimiter: str) -> Self:
        """The options that it has inside a grouped sequence."""
        name = f"{group.name}__{self.name}"
        member = self.model_copy(
            update={"name": name, "sequence_length": length, "sequence_delim": delimiter}
        )
        member._group = group
        return member

    @property
    def is_sequence(self) -> bool:
        return self.sequence_length is not None or self.sequence_delim is not None

    @property
    def default(self) -> str:
        """`default_value` as it applies: an item of a sequence always has a value."""
        return self.default_value or ("0" if self.is_sequence else "")

    @property
    def keeps_missing(self) -> bool:
        """Whether a missing value stays apart from `0`: under rec's conventions, with no `default_value`."""
        return self.conventions == "rec" and (not self.default_value or self._has_implicit_zero)

    @property
    def _has_implicit_zero(self) -> bool:
        return self.default_value == "0" and "default_value" not in self.model_fields_set

    @model_serializer(mode="wrap")
    def _without_implicit_zero(
        self, serialize: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> Any:
        """Leave out an implicit default of 0, which would count as set when the job is read again."""
        options = serialize(self)
        if self._has_implicit_zero and (info.context or {}).get("conventions") != "pyfg":
            options.pop("default_value", None)
        return options

    def bucketizers(self) -> dict[str, Bucketizer]:
        """The bucketizers that are set, by option. Each group of options adds its own."""
        return {}

    def make_normalizer(self) -> Normalizer | None:
        return None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.is_sequence and self.separator == (self.sequence_delim or ";"):
            raise ValueError(f"separator and sequence_delim are both {self.separator!r}")
        bucketizers = self.bucketizers()
        if len(bucketizers) > 1:
            raise ValueError(f"set only one of {' and '.join(bucketizers)}")
        for bucketizer in bucketizers.values():
            if (self.default_bucketize_value or 0) >= bucketizer.rows:
                raise ValueError(f"default_bucketize_value must be below the table's {bucketizer.rows} rows")
        if not bucketizers and not self.stub_type:
            self._check_dense()
        if self.number_vector:
            self._check_number_vector(is_dense=not bucketizers and not self.stub_type)
        if self.init and self.pretrained:
            raise ValueError("set only one of init and pretrained")
        return self

    def _check_number_vector(self, *, is_dense: bool) -> None:
        if not is_dense:
            raise ValueError("number_vector is for a dense feature, with no bucketizer and no stub_type")
        if self.embedding_dim is None:
            raise ValueError("number_vector needs an embedding_dim")

    def _check_dense(self) -> None:
        if self.value_dim == 0:
            raise ValueError("a feature with no bucketizer is dense, and needs a value_dim of 1 or more")
        self._refuse_without_table("out_of_range", "default_bucketize_value")

    def refuse_table_options(self) -> None:
        """Refuse table options on a dense feature of a model. Encoding alone ignores and accepts them."""
        if not self.number_vector:
            self._refuse_without_table("embedding_dim")
        elif self.is_sequence:
            raise ValueError("a sequence cannot have a number_vector; give it boundaries instead")
        self._refuse_without_table("embedding_name", "pretrained", "init", "trainable", "pooling")

    def _refuse_without_table(self, *options: str) -> None:
        for option in options:
            if getattr(self, option) != FeatureConfig.model_fields[option].default:
                raise ValueError(f"{option} has no effect without a bucketizer, such as boundaries")


class OneInputOptions(FeatureConfig):
    """The options of a feature that reads one column."""

    expression: Expression | None = None
    """The input column, as `side:column` or `column`. By default, the column with the feature's name, on the
    item's side."""

    @property
    def input(self) -> Input:
        return Input.parse(self.expression) if self.expression else Input("item", self.short_name)
