"""Arrow IPC bodies. A few bytes of Arrow can describe terabytes, so each is measured before it is used."""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import rec
from rec_serve.limits import Limits

STREAM = "application/vnd.apache.arrow.stream"
FILE = "application/vnd.apache.arrow.file"

_FILE_MAGIC = b"ARROW1\0\0"
# The places of fields in the tables of Arrow's Message.fbs.
_HEADER_OF_MESSAGE, _DATA_OF_DICTIONARY, _COMPRESSION_OF_BATCH = 2, 1, 3


def read_table(body: bytes, limits: Limits) -> pa.Table:
    """A table that is valid throughout. A file is read as the stream that it holds."""
    stream = body.removeprefix(_FILE_MAGIC)
    try:
        for count, message in enumerate(pa.ipc.MessageReader.open_stream(stream)):
            limits.check_rows(count, "Arrow batches")
            if _may_be_compressed(message):
                raise rec.RecError("the Arrow body is compressed, or older than Arrow 1.0")
        reader = pa.ipc.open_stream(stream)
        batches, rows, size = [], 0, 0
        for batch in reader:
            batch.validate()
            limits.check_rows(rows := rows + batch.num_rows)
            limits.check_expansion(size := size + sum(map(_decoded_size, batch.columns)))
            batch.validate(full=True)
            batches.append(batch)
        table = pa.Table.from_batches(batches, reader.schema)
        if len(set(table.column_names)) < table.num_columns:
            raise rec.RecError("two columns of the Arrow body have one name")
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise rec.RecError(f"the body is not valid Arrow IPC ({error})") from None
    return table


def write_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return bytes(sink.getvalue())


def _may_be_compressed(message: pa.Message) -> bool:
    """pyarrow does not tell, and would allocate whatever size a compressed buffer claims."""
    if message.metadata_version < pa.MetadataVersion.V5:
        return True
    if message.type not in ("record batch", "dictionary"):
        return False
    data = bytes(message.metadata)
    table = _field(data, struct.unpack_from("<I", data)[0], _HEADER_OF_MESSAGE)
    if table and message.type == "dictionary":
        table = _field(data, table, _DATA_OF_DICTIONARY)
    return bool(table and _field(data, table, _COMPRESSION_OF_BATCH))


def _field(data: bytes, table: int, index: int) -> int:
    """Where the table in a field of a FlatBuffers table starts, or 0 if the field is unset."""
    slots, slot = table - struct.unpack_from("<i", data, table)[0], 4 + 2 * index
    if slot >= struct.unpack_from("<H", data, slots)[0]:
        return 0
    offset: int = struct.unpack_from("<H", data, slots + slot)[0]
    return offset and table + offset + int(struct.unpack_from("<I", data, table + offset)[0])


def _decoded_size(array: pa.Array) -> int:
    """Roughly the bytes of its values once each stands alone. Its offsets are not yet known to be sound."""
    kind, size = array.type, 8 * len(array)
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded_size(array.storage)
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.MapType):
        return size + _decoded_size(array.values)
    if isinstance(kind, pa.StructType):
        return size + sum(_decoded_size(array.field(index)) for index in range(kind.num_fields))
    if isinstance(kind, pa.DictionaryType) and not kind.value_type.num_fields:
        lengths = _text_lengths(array.dictionary)
        used = 0 if lengths is None else _total(lengths.take(array.indices))
        return size + used + _decoded_size(array.dictionary)
    if kind.num_fields or isinstance(kind, pa.DictionaryType):
        raise rec.RecError(f"a column has the type {kind}", remedy="Give text, numbers, lists or maps.")
    return size if (lengths := _text_lengths(array)) is None else size + _total(lengths)


def _text_lengths(array: pa.Array) -> pa.Array | None:
    if isinstance(array.type, pa.BaseExtensionType):
        return _text_lengths(array.storage)
    if array.type in (pa.string_view(), pa.binary_view()):
        views = np.frombuffer(array.buffers()[1] or b"", np.uint32, 4 * len(array), 16 * array.offset)
        return pa.array(views[::4])
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    is_text = array.type in texts or pa.types.is_fixed_size_binary(array.type)
    return pc.binary_length(array) if is_text else None


def _total(lengths: pa.Array) -> int:
    return abs(pc.sum(lengths).as_py() or 0)
