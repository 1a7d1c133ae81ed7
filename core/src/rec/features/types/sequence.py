"""Features over the items of one history."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, ValidationInfo, model_validator

from rec.config.base import Component, ComponentConfig, configure, plugins_of
from rec.errors import RecError
from rec.features.config import Character, Expression, FeatureConfig, Group


class SequenceConfig(ComponentConfig):
    """The options of a grouped sequence."""

    name: str = Field(min_length=1)
    """The prefix of its members' outputs, `<name>__<member>`, and of the columns that hold their items."""
    features: list[Annotated[ComponentConfig, Component("rec.features")]] = Field(min_length=1)
    """Its members, of any other type."""
    sequence_length: PositiveInt | None = None
    """How many items are kept, from the start. By default, all."""
    sequence_delim: Character = ";"
    """What separates the items of a row."""
    sequence_pk: Expression | None = None
    """The request's list of item keys, as `user:<column>`, for an engine that joins items to it when
    serving. The built-in engine reads columns that are already joined."""

    def members(self) -> list[FeatureConfig]:
        """Each member's options, as those of a sequence of its own."""
        group = Group(self.name, self.sequence_pk)
        return [
            member.as_member(group, self.sequence_length, self.sequence_delim)
            for member in self.features
            if isinstance(member, FeatureConfig)
        ]

    @model_validator(mode="after")
    def _check_members(self, info: ValidationInfo) -> Self:
        for member in self.features:
            if not isinstance(member, FeatureConfig):
                raise ValueError(f"a {member.type} cannot be a member of a sequence")
            if member.is_sequence:
                raise ValueError(
                    f"set sequence_length and sequence_delim on the group, not on {member.name!r}"
                )
        for member in self.members():
            options = {key: getattr(member, key) for key in member.model_fields_set}
            try:
                configure(member.component, options, plugins_of(info))
            except RecError as error:
                raise ValueError(f"as a member, {member.short_name!r} is refused: {error}") from None
        return self


class SequenceGroup:
    """Features of any type over the same items, such as a click history's ids, prices and times."""

    Config = SequenceConfig
