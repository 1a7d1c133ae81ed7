"""Messages in Arrow's IPC format: a whole stream, or one record batch without its schema."""

import pyarrow as pa

from rec import RecError

_PADDING = 64


def read_arrow(value: bytes, declared: pa.Schema | None) -> list[pa.RecordBatch]:
    """All the batches of a message, not yet validated. A stream without any gives an empty one."""
    stream = pa.BufferReader(value)
    first = pa.ipc.read_message(stream)
    if first.type == "schema":
        reader = pa.ipc.open_stream(value)
        return list(reader) or [pa.RecordBatch.from_pylist([], schema=reader.schema)]
    if declared is None:
        raise RecError(
            "the message is a record batch without a schema",
            remedy="Declare every column in `input_fields`, in order and with its type.",
        )
    batches = [pa.ipc.read_record_batch(first, declared)]
    if stream.tell() < len(value):
        batches += [
            pa.ipc.read_record_batch(each, declared) for each in pa.ipc.MessageReader.open_stream(stream)
        ]
    return batches


def has_schema(value: bytes) -> bool:
    return bool(pa.ipc.read_message(value).type == "schema")


def check_widths(rows: pa.RecordBatch) -> None:
    """Notice a column that is declared narrower than it was written, which Arrow would read as garbage."""
    for field, column in zip(rows.schema, rows.columns, strict=True):
        if pa.types.is_integer(field.type) or pa.types.is_floating(field.type):
            needed, found = len(column) * field.type.byte_width, column.buffers()[1]
            if needed >= _PADDING and found.size >= 2 * needed:
                raise RecError(
                    f"the column {field.name!r} has wider values than {field.type}",
                    remedy="Give it the producer's type in `input_fields`.",
                )


def write_arrow(rows: pa.RecordBatch, *, with_schema: bool) -> bytes:
    if not with_schema:
        return bytes(rows.serialize())
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return bytes(sink.getvalue())
