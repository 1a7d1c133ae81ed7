"""From messages in any format to rows. What a message gives never depends on its neighbours."""

import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from rec import RecError
from rec_kafka.arrow_messages import check_widths, has_schema, read_arrow
from rec_kafka.json_messages import infer_json, read_json

_ARROW = b"\xff\xff\xff\xff"
_MALFORMED = (pa.ArrowException, ValueError, OSError, EOFError)


class Decoder:
    """Gives rows of `schema`, and calls `on_bad` with the offset and the fault of any other message."""

    def __init__(
        self, schema: pa.Schema, declared: pa.Schema | None, on_bad: Callable[[int, str], None]
    ) -> None:
        self._schema = schema
        self._names = schema.names
        self._declared = declared
        self._on_bad = on_bad
        self._most_rows = 0

    def decode(self, messages: Sequence[Any]) -> pa.RecordBatch | None:
        batches: list[pa.RecordBatch] = []
        for is_arrow, run in itertools.groupby(messages, _is_arrow):
            batches += (self._each_arrow if is_arrow else self._json)(list(run))
        if not batches:
            return None
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)

    def _json(self, messages: list[Any]) -> list[pa.RecordBatch]:
        try:
            return list(read_json([each.value for each in messages], self._schema).to_batches())
        except _MALFORMED as error:
            if len(messages) == 1:
                value = messages[0].value
                is_json = value.lstrip().startswith(b"{")
                fault = "it is neither Arrow nor a JSON object" if value else "it is empty"
                self._on_bad(messages[0].offset, str(error) if is_json else fault)
                return []
        half = len(messages) // 2
        return self._json(messages[:half]) + self._json(messages[half:])

    def _each_arrow(self, messages: list[Any]) -> list[pa.RecordBatch]:
        batches = []
        for message in messages:
            try:
                batches += self._arrow(message.value)
            except _MALFORMED as error:
                self._on_bad(message.offset, str(error))
            except RecError as error:
                raise error.within(f"offset {message.offset}") from None
        return batches

    def _arrow(self, value: bytes) -> list[pa.RecordBatch]:
        batches = read_arrow(value, self._declared)
        # Checking every message would be slow, and a short one tells less than a longer one.
        if self._declared and batches[0].num_rows > self._most_rows and not has_schema(value):
            check_widths(batches[0])
            self._most_rows = batches[0].num_rows
        return [self._selected(batch) for batch in batches]

    def _selected(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if not rows.schema.equals(self._schema):
            try:
                rows = rows.select(self._names)
            except KeyError:
                name = next(name for name in self._names if rows.schema.get_field_index(name) < 0)
                raise ValueError(f"it has no column {name!r}, or more than one") from None
        rows.validate(full=True)
        return rows if rows.schema.equals(self._schema) else rows.cast(self._schema)


def schema_in(messages: Sequence[Any], text_columns: Collection[str]) -> pa.Schema | None:
    """That of the first Arrow stream, else all the keys of the JSON. Bad messages have no say."""
    for message in filter(_is_arrow, messages):
        with suppress(*_MALFORMED):
            return read_arrow(message.value, None)[0].schema.remove_metadata()
    return _json_schema([each.value for each in messages if each.value], text_columns)


def _json_schema(values: list[bytes], text_columns: Collection[str]) -> pa.Schema | None:
    with suppress(*_MALFORMED):
        return infer_json(values, text_columns) or None
    agreeing: list[bytes] = []
    for value in values:
        with suppress(*_MALFORMED):
            infer_json([*agreeing, value], text_columns)
            agreeing.append(value)
    return (infer_json(agreeing, text_columns) or None) if agreeing else None


def _is_arrow(message: Any) -> bool:
    return bool(message.value.startswith(_ARROW))
