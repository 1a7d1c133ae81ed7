"""The options of a transducer: what it reads of a history, and its layers."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rec import Config
from rec.nn import MLPConfig

Share = Annotated[float, Field(ge=0, lt=1)]
Mask = Annotated[int, Field(gt=0, lt=2**24)]
"""Features hold numbers in single precision, which keeps 24 bits."""


class ProjectionConfig(Config):
    """How a vector becomes a token."""

    units: PositiveInt = 256
    """The width of the projection's hidden layer."""
    from_context: bool = False
    """Whether each row gets its own linear projection, which is computed from the context features."""
    context_dropout: Share = 0.0
    """With `from_context`, the dropout rate on the context in training."""

    @model_validator(mode="after")
    def _check_dropout(self) -> Self:
        if self.context_dropout and not self.from_context:
            raise ValueError("context_dropout has no effect without from_context")
        return self


class WatchTimeConfig(Config):
    """Actions that follow from how long the user stayed with an item."""

    feature: str
    """A sequence feature that says how long the user stayed with each item."""
    thresholds: list[float] = Field(min_length=1)
    """A watch time at or above a threshold sets the action bits of the corresponding mask."""
    masks: list[Mask]
    """A bit mask for each threshold. Each has a learned vector, like those of `actions.masks`."""

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if len(self.masks) != len(self.thresholds):
            raise ValueError(f"there are {len(self.masks)} masks for {len(self.thresholds)} thresholds")
        return self


class ActionConfig(Config):
    """What the user did with each item of the history."""

    feature: str
    """A sequence feature with an integer for each item, in which each bit stands for one kind of action."""
    masks: list[Mask]
    """Bit masks, each of which has a learned vector. An item gets that vector if its integer has any bit in
    common with the mask."""
    watch_time: WatchTimeConfig | None = None
    """Derives more actions from how long the user stayed with each item."""
    dim: PositiveInt = 8
    """The width of each mask's vector."""
    init_std: PositiveFloat = 0.1
    """The standard deviation with which the masks' vectors are initialized."""
    projection: ProjectionConfig = ProjectionConfig()
    """The projection from the concatenated vectors of an item's actions to a token."""

    @model_validator(mode="after")
    def _check_masks(self) -> Self:
        if not (self.masks or self.watch_time):
            raise ValueError("list at least one mask, such as masks: [1, 2]")
        return self


class AgeConfig(Config):
    """A vector for how long ago an item was."""

    buckets: PositiveInt = 128
    """The number of the last age bucket, which all greater ages share."""
    unit: PositiveFloat = 60.0
    """Ages are divided by this number. If times are in seconds, 60 gives ages in minutes."""
    function: Literal["sqrt", "log"] = "sqrt"
    """An age's bucket is this function of the age, rounded down."""


class PeriodConfig(Config):
    """A cycle of time. The hour of the day is `{unit: 3600, units: 24}`."""

    unit: PositiveInt
    """The length of one step of the cycle, in the unit of `times`."""
    units: PositiveInt
    """The number of steps in the cycle. The hour of the day is `{unit: 3600, units: 24}`."""


class SparseAttentionConfig(Config):
    """A token of the history sees only some earlier ones. A candidate sees all of them, but not itself."""

    recent: NonNegativeInt = 0
    """How many of the most recent tokens a history token attends to, including itself."""
    first: NonNegativeInt = 0
    """How many of the first tokens a history token attends to. It always attends to the context."""


class TruncationConfig(Config):
    """The upper layers read only the newest part of the history."""

    after_layers: PositiveInt
    """How many layers read the whole history."""
    keep: PositiveInt
    """How many of the history's newest tokens are passed on to the remaining layers."""


class TransducerConfig(Config):
    """One history, and the layers over it."""

    history: list[str] = Field(min_length=1)
    """The sequence features that describe each item of the history."""
    actions: ActionConfig | None = None
    """What the user did with each item."""
    times: str | None = None
    """A sequence feature with the time of each item."""
    dim: PositiveInt = 64
    """The width of a token."""
    num_layers: PositiveInt = 2
    """The number of attention layers."""
    num_heads: PositiveInt = 2
    """The number of attention heads in each layer."""
    value_dim: PositiveInt = 32
    """The width of each head's values."""
    attention_dim: PositiveInt = 32
    """The width of each head's queries and keys."""
    attention_scale: PositiveFloat | None = None
    """The factor on the dot product of a query and a key. By default, 1 over the square root of
    `attention_dim`."""
    attention_divisor: PositiveInt = 64
    """The attention weights are divided by this number, in place of a softmax. It is usually the largest
    number of tokens in a row."""
    norm_by_head: bool = False
    """Whether the output of each attention head is normalized separately."""
    input_dropout: Share = 0.1
    """The dropout rate on the input tokens in training."""
    dropout: Share = 0.1
    """The dropout rate before each layer's output in training."""
    positions: PositiveInt | None = 256
    """How many positions have their own learned vector. Later positions share the last one. With `null`,
    tokens get no position vector."""
    ages: AgeConfig | None = AgeConfig()
    """With `times`, each token also gets a learned vector for its age, and positions count back from the
    newest item."""
    window: PositiveInt | None = None
    """How many tokens back attention reaches. By default, there is no limit."""
    sparse_attention: SparseAttentionConfig | None = None
    """Limits each history token to the most recent and the first tokens. It is an alternative to `window`."""
    truncation: TruncationConfig | None = None
    """Saves work on long histories by passing only the newest tokens to the upper layers."""
    context_as_history: bool = False
    """Whether the layers treat the context as the oldest part of the history. The context then cannot attend
    to the history."""
    output_norm: Literal["layer", "l2"] = "layer"
    """How the outputs of the last layer are normalized."""
    periods: list[PeriodConfig] | None = None
    """Cycles of time, such as the day. Before `output_norm`, a linear layer mixes each token's output with
    the cosine and sine of its time in each cycle."""
    full_turn: PositiveFloat = 2 * math.pi
    """The angle, in radians, of one whole cycle of `periods`."""

    @property
    def used_ages(self) -> AgeConfig | None:
        return self.ages if self.times and self.positions else None

    @property
    def numbers(self) -> dict[str, str]:
        """The sequences of plain numbers that it reads, by their option."""
        actions = self.actions
        features = {
            "actions.feature": actions and actions.feature,
            "actions.watch_time.feature": actions and actions.watch_time and actions.watch_time.feature,
            "times": self.times,
        }
        return {option: name for option, name in features.items() if name}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.window and self.sparse_attention:
            raise ValueError("set only one of window and sparse_attention")
        if self.truncation and self.truncation.after_layers >= self.num_layers:
            raise ValueError("truncation.after_layers must be below num_layers")
        if self.ages not in (None, AgeConfig()) and not self.used_ages:
            raise ValueError("ages has no effect without times and positions")
        if self.periods is not None and not self.times:
            raise ValueError("periods needs times")
        if self.times and not self.used_ages and self.periods is None:
            raise ValueError("times has no effect without periods, or ages and positions")
        if self.full_turn != 2 * math.pi and self.periods is None:
            raise ValueError("full_turn has no effect without periods")
        return self


class ContentMLPs(Config):
    """Two MLPs that end in one width."""

    history: MLPConfig
    """The MLP for the history's items."""
    candidates: MLPConfig
    """The MLP for the candidates."""


class ChannelConfig(TransducerConfig):
    """One history, and the layers over it and the candidates."""

    content: Literal["cut", "pad"] | ContentMLPs = "cut"
    """How the history's items and the candidates are brought to the same width. `cut` shortens the
    candidates' vectors, `pad` extends the items' vectors by a learned vector, and a block gives each side its
    own MLP."""
    projection: ProjectionConfig = ProjectionConfig()
    """The projection from an item's or a candidate's vector to a token."""
    interleave: bool = False
    """Whether an item's actions become a separate token after the item's token. Otherwise the two tokens are
    added."""

    @model_validator(mode="after")
    def _check_interleaving(self) -> Self:
        if self.interleave and not self.actions:
            raise ValueError("interleave needs actions")
        return self


class RowConfig(Config):
    """What all the histories of a model share."""

    order: Literal["newest_first", "oldest_first"] = "newest_first"
    """The order in which a history lists its items. In either order, a feature's `sequence_length` keeps the
    first items of the list."""
    context: Literal["joined", "separate", "none"] = "joined"
    """How the group `context` becomes tokens: `joined` makes one token, `separate` makes one for each
    feature, and `none` means that the model has no context."""
    request_time: str | None = None
    """A feature with the time from which the items' ages are counted. By default, it is the time of the
    history's newest item."""
