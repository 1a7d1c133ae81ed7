"""Rows to a Kafka topic. They wait on disk until every rank has all of its own."""

import struct
import tempfile
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import IO, Any, Literal

import pyarrow as pa
from pydantic import Field, field_validator

from rec import BaseWriter, RecError, World, WriterConfig
from rec_kafka.arrow_messages import write_arrow
from rec_kafka.json_messages import fits_json, write_json
from rec_kafka.offsets import spans_of
from rec_kafka.sender import Message, send_all
from rec_kafka.topic import Topic, checked_uri

_MESSAGE_BYTES = 1_000_000
"""Just under what a broker takes by default."""
_FRAMING_BYTES = 128
_HEADER = struct.Struct("<II")
"""The bytes and the rows of a message that waits on disk."""


class KafkaWriterConfig(WriterConfig):
    """The options of a Kafka output. Those of the client are in the URI."""

    format: Literal["arrow", "arrow_batch", "json"] = "arrow"
    """What each message holds: an Arrow IPC stream (`arrow`), a record batch without its schema
    (`arrow_batch`), or one row as a JSON object (`json`)."""
    max_outage_seconds: float = Field(300, gt=0, allow_inf_nan=False)
    """How long to wait for brokers that do not answer."""

    @field_validator("uri")
    @classmethod
    def _check_uri(cls, uri: str) -> str:
        return checked_uri(uri)


class KafkaWriter(BaseWriter):
    """Writes messages to a Kafka topic, which must already exist."""

    Config = KafkaWriterConfig
    config: KafkaWriterConfig

    def __init__(self, config: KafkaWriterConfig, schema: pa.Schema, world: World) -> None:
        super().__init__(config, schema, world)
        self._topic = Topic.parse(config.uri)
        self._most_bytes = self._topic.options.get("max_request_size", _MESSAGE_BYTES) - _FRAMING_BYTES
        self._staged: IO[bytes] | None = None
        for field in schema:
            if not _fits(field.type, config.format):
                what = (
                    f"the format {config.format} cannot hold the column {field.name!r}, of type {field.type}"
                )
                raise RecError(what, remedy="Use `format: arrow`, or leave the column out.")

    def begin(self) -> list[int]:
        return list(spans_of(self._topic, self.config.max_outage_seconds))

    def open(self, shared: list[int]) -> None:
        self._partitions = shared
        self._staged = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, rows: pa.RecordBatch) -> None:
        assert self._staged
        is_json = self.config.format == "json"
        for message, count in zip(write_json(rows), repeat(1)) if is_json else self._arrow_messages(rows):
            if len(message) > self._most_bytes:
                raise RecError(
                    f"one row takes {len(message)} bytes, and a message holds {self._most_bytes}",
                    where=str(self._topic),
                    remedy="Raise message.max.bytes in the URI, and the topic's limit with it.",
                )
            self._staged.write(_HEADER.pack(len(message), count) + message)

    def finish(self) -> None:
        assert self._staged
        with self._staged as staged:
            # Nothing can be taken back, so no rank sends before all have come this far.
            self.world.gather(None)
            send_all(
                _replayed(staged), self._topic, self._partitions, self.config.max_outage_seconds, self.world
            )

    def commit(self, parts: Sequence[Any]) -> None:
        """Each rank has published its own part."""

    def abort(self) -> None:
        if self._staged:
            self._staged.close()

    def _arrow_messages(self, rows: pa.RecordBatch) -> Iterator[Message]:
        message = write_arrow(rows, with_schema=self.config.format == "arrow")
        if len(message) <= self._most_bytes or rows.num_rows == 1:
            yield message, rows.num_rows
            return
        step = max(1, rows.num_rows // (len(message) // max(1, self._most_bytes) + 1))
        for start in range(0, rows.num_rows, step):
            yield from self._arrow_messages(rows.slice(start, step))


def _fits(kind: pa.DataType, format: str) -> bool:
    if format == "json":
        return fits_json(kind)
    inner = (kind.field(n).type for n in range(kind.num_fields))
    # A dictionary travels in a message of its own, which a lone batch lacks.
    return format == "arrow" or (not pa.types.is_dictionary(kind) and all(_fits(t, format) for t in inner))


def _replayed(staged: IO[bytes]) -> Iterator[Message]:
    staged.seek(0)
    while header := staged.read(_HEADER.size):
        length, rows = _HEADER.unpack(header)
        yield staged.read(length), rows
