"""The options of a Kafka source."""

from typing import Literal, Self

import pyarrow as pa
from pydantic import Field, PrivateAttr, field_validator

from rec import ReaderConfig, RecError
from rec_kafka.topic import Topic, checked_uri


class KafkaReaderConfig(ReaderConfig):
    """The options of a Kafka source. Those of the client are in the URI."""

    bounded: bool = False
    """Stop at the current end of the topic instead of waiting for new messages. Only `data.train` can be
    endless, so other sources always stop there."""
    on_bad_message: Literal["error", "skip"] = "error"
    """Whether an unreadable message stops the run, or is skipped and counted."""
    on_data_loss: Literal["error", "skip"] = "error"
    """Whether the run stops or skips ahead when Kafka has deleted messages that were not yet read."""
    max_outage_seconds: float = Field(300, gt=0, allow_inf_nan=False)
    """How long to wait for brokers that do not answer."""

    _is_training: bool = PrivateAttr(default=True)
    _looks_back: bool = PrivateAttr(default=False)

    @field_validator("uri")
    @classmethod
    def _check_uris(cls, uris: list[str]) -> list[str]:
        names = [Topic.parse(uri).name for uri in uris]
        for name in names:
            if names.count(name) > 1:
                raise RecError(f"the topic {name} is listed twice", remedy="Remove one.")
        return [checked_uri(uri) for uri in uris]

    @property
    def is_endless(self) -> bool:
        return not self.bounded

    def up_to_now(self) -> Self:
        copy = self.model_copy(update={"bounded": True})
        copy._is_training = False
        return copy

    def already_read(self) -> Self:
        """A stream, or a group's offsets, have moved on, so the latest messages stand for those read."""
        copy = self.up_to_now()
        copy._looks_back = self.is_endless or any("group_id" in topic.options for topic in self.topics)
        return copy

    @property
    def is_training(self) -> bool:
        return self._is_training

    @property
    def topics(self) -> list[Topic]:
        """A group's offsets are training's progress. From there, a holdout or a catalogue would shrink."""
        return [topic if self._is_training else topic.without_group() for topic in map(Topic.parse, self.uri)]

    @property
    def declared_schema(self) -> pa.Schema | None:
        """That of `input_fields`, if it gives every type."""
        fields = [(field.name, field.arrow_type) for field in self.input_fields or ()]
        return pa.schema(fields) if fields and all(kind is not None for _, kind in fields) else None
