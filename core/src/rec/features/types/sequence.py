"""Features over the items of one history."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, ValidationInfo, model_validator

from rec.config.base import Component, ComponentConfig, configure, plugins_of
from rec.errors import RecError
from rec.features.config import Character, Expression, FeatureConfig, Group


class SequenceConfig(ComponentConfig):
    """The options of a grouped sequence."""

    name: str = Field(min_length=1)
    """The sequence's name. It prefixes its members' outputs, as `<name>__<member>`, and the columns that hold
    their items."""
    features: list[Annotated[ComponentConfig, Component("rec.features")]] = Field(min_length=1)
    """The features that describe each item. They may be of any type except `sequence`."""
    sequence_length: PositiveInt | None = None
    """How many items are kept, from the start. By default, all."""
    sequence_delim: Character = ";"
    """What separates the items of a row."""
    sequence_pk: Expression | None = None
    """The list of item keys in a request, as `user:<column>`. It is for engines that join the items to those
    keys when serving. The built-in engine reads columns that are already joined."""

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
    """Groups features that describe the same items, such as the ids, prices and times of a click history."""

    Config = SequenceConfig
