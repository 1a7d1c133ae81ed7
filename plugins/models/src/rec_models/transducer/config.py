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
    """The width of its hidden layer."""
    from_context: bool = False
    """Whether each row has a linear map of its own, which is computed from the context."""
    context_dropout: Share = 0.0
    """The share of the context that `from_context` drops in training."""

    @model_validator(mode="after")
    def _check_dropout(self) -> Self:
        if self.context_dropout and not self.from_context:
            raise ValueError("context_dropout has no effect without from_context")
        return self


class WatchTimeConfig(Config):
    """Actions that follow from how long the user stayed with an item."""

    feature: str
    """A sequence with a number for each item."""
    thresholds: list[float] = Field(min_length=1)
    """A time at or above one of these sets the bits of its mask."""
    masks: list[Mask]
    """One for each threshold. Each has a vector, as the other masks have."""

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if len(self.masks) != len(self.thresholds):
            raise ValueError(f"there are {len(self.masks)} masks for {len(self.thresholds)} thresholds")
        return self


class ActionConfig(Config):
    """What the user did with each item of the history."""

    feature: str
    """A sequence with a whole number for each item, whose bits stand for actions."""
    masks: list[Mask]
    """Each has a vector, which an item gets if its number shares a bit with the mask."""
    watch_time: WatchTimeConfig | None = None
    """More actions, from a second number."""
    dim: PositiveInt = 8
    """The width of each mask's vector."""
    init_std: PositiveFloat = 0.1
    """The deviation with which those vectors start."""
    projection: ProjectionConfig = ProjectionConfig()
    """From the joined vectors to a token."""

    @model_validator(mode="after")
    def _check_masks(self) -> Self:
        if not (self.masks or self.watch_time):
            raise ValueError("list at least one mask, such as masks: [1, 2]")
        return self


class AgeConfig(Config):
    """A vector for how long ago an item was."""

    buckets: PositiveInt = 128
    """The last bucket, which all greater ages share."""
    unit: PositiveFloat = 60.0
    """Divides an age. With times in seconds, 60 counts minutes."""
    function: Literal["sqrt", "log"] = "sqrt"
    """The whole part of this function of the age is its bucket."""


class PeriodConfig(Config):
    """A cycle of time. The hour of the day is `{unit: 3600, units: 24}`."""

    unit: PositiveInt
    """The length of one step, in the unit of the times."""
    units: PositiveInt
    """The steps in a cycle."""


class SparseAttentionConfig(Config):
    """A token of the history sees only some earlier ones. A candidate sees all of them, but not itself."""

    recent: NonNegativeInt = 0
    """How many of the latest tokens it sees, counting itself."""
    first: NonNegativeInt = 0
    """How many of the first tokens it sees. It always sees the context."""


class TruncationConfig(Config):
    """The upper layers read only the newest part of the history."""

    after_layers: PositiveInt
    """How many layers read all of it."""
    keep: PositiveInt
    """How many of its tokens go on."""


class TransducerConfig(Config):
    """One history, and the layers over it."""

    history: list[str] = Field(min_length=1)
    """The sequence features that describe each item of the history."""
    actions: ActionConfig | None = None
    """What the user did with each item."""
    times: str | None = None
    """A sequence with the time of each item."""
    dim: PositiveInt = 64
    """The width of a token."""
    num_layers: PositiveInt = 2
    """The number of attention layers."""
    num_heads: PositiveInt = 2
    """The attention heads in each."""
    value_dim: PositiveInt = 32
    """The width of each head's values."""
    attention_dim: PositiveInt = 32
    """The width of each head's queries and keys."""
    attention_scale: PositiveFloat | None = None
    """Multiplies the product of a query and a key. By default, 1 over the root of `attention_dim`."""
    attention_divisor: PositiveInt = 64
    """Divides the weights, which have no softmax. It is usually the most tokens that a row has."""
    norm_by_head: bool = False
    """Whether each head's attended values are normalized apart."""
    input_dropout: Share = 0.1
    """The share of the tokens' numbers that is dropped in training."""
    dropout: Share = 0.1
    """The same before each layer's output."""
    positions: PositiveInt | None = 256
    """How many positions have a vector. Later ones share the last. With null, tokens get none."""
    ages: AgeConfig | None = AgeConfig()
    """With `times`, tokens also get a vector for their age, and positions count back from the newest."""
    window: PositiveInt | None = None
    """How many tokens back attention reaches. By default, it reaches all."""
    sparse_attention: SparseAttentionConfig | None = None
    """Another limit on attention, in place of `window`."""
    truncation: TruncationConfig | None = None
    """Saves work on long histories."""
    context_as_history: bool = False
    """Whether the layers treat the context as the oldest part of the history, which it then cannot see."""
    output_norm: Literal["layer", "l2"] = "layer"
    """How the last states are normalized."""
    periods: list[PeriodConfig] | None = None
    """Before that, a linear layer mixes each state with the cosine and sine of its time in these cycles."""
    full_turn: PositiveFloat = 2 * math.pi
    """The angle of a whole cycle."""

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
    """For the items of the history."""
    candidates: MLPConfig
    """For the candidates."""


class ChannelConfig(TransducerConfig):
    """One history, and the layers over it and the candidates."""

    content: Literal["cut", "pad"] | ContentMLPs = "cut"
    """How the history's items and the candidates become equally wide: `cut` shortens the candidates, `pad`
    extends the items by a learned vector, and otherwise each has an MLP."""
    projection: ProjectionConfig = ProjectionConfig()
    """From that to a token."""
    interleave: bool = False
    """Whether an item's actions are a token of their own after it. Otherwise the two are added."""

    @model_validator(mode="after")
    def _check_interleaving(self) -> Self:
        if self.interleave and not self.actions:
            raise ValueError("interleave needs actions")
        return self


class RowConfig(Config):
    """What all the histories of a model share."""

    order: Literal["newest_first", "oldest_first"] = "newest_first"
    """The order of a history. A feature's `sequence_length` keeps its first items in either."""
    context: Literal["joined", "separate", "none"] = "joined"
    """Whether the group `context` is one token, or a token for each feature, or the model has none."""
    request_time: str | None = None
    """A feature with the time from which ages count. By default, they count from the history's newest
    item."""
