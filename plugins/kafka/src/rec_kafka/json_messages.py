"""Messages that hold a JSON object for each row. Many are parsed at once."""

import json
import re
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rec import RecError

_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?"
_EXACT_IN_A_FLOAT = 2**53


def read_json(values: Sequence[bytes], schema: pa.Schema) -> pa.Table:
    """Absent keys are null, and a number or a boolean in a string column keeps its spelling."""
    try:
        return _parse(values, [field.name for field in schema if _is_text(field.type)], schema)
    except pa.ArrowNotImplementedError:
        field = next((field for field in schema if not _is_readable(field)), None)
        if field is None:
            raise
        what = f"the column {field.name!r} cannot be read from JSON as {field.type}"
        raise RecError(
            what, remedy="Send Arrow messages, or declare another type in `input_fields`."
        ) from None


def infer_json(values: Sequence[bytes], text_columns: Collection[str]) -> pa.Schema:
    rows = _parse(values, text_columns, None)
    return pa.schema(
        (name, _id_list(column) if name in text_columns else _plain(column.type))
        for name, column in zip(rows.schema.names, rows.columns, strict=True)
    )


def write_json(rows: pa.RecordBatch) -> Iterator[bytes]:
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
    try:
        yield from (encode(row).encode() for row in rows.to_pylist())
    except ValueError:
        raise RecError("JSON cannot hold NaN or infinity", remedy="Use `format: arrow`.") from None


def fits_json(kind: pa.DataType) -> bool:
    """Whether values of this type are read back from JSON as they were."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return fits_json(kind.value_type)
    if pa.types.is_struct(kind):
        return all(fits_json(field.type) for field in kind)
    simple = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null, _is_text)
    return any(test(kind) for test in simple)


def _parse(values: Sequence[bytes], texts: Collection[str], schema: pa.Schema | None) -> pa.Table:
    # With braces at both ends, no two messages can join into one object: each means what it does alone.
    messages = pc.ascii_trim_whitespace(pa.array(values, pa.large_binary()).cast(pa.large_string()))
    if not pc.all(pc.and_(pc.starts_with(messages, "{"), pc.ends_with(messages, "}"))).as_py():
        raise ValueError("this is not a whole JSON object")
    text = b"\n".join(values)
    try:
        if schema is not None:
            return _table(text, schema)
    except pa.ArrowInvalid:
        if not texts:
            raise
    # While the schema is inferred, booleans keep their type.
    return _table(_quoted(text, texts, _NUMBER if schema is None else f"{_NUMBER}|true|false"), schema)


def _table(text: bytes | pa.Buffer, schema: pa.Schema | None) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(schema, True, "infer" if schema is None else "ignore"),
    )


def _is_readable(field: pa.Field) -> bool:
    try:
        _table(b"{}", pa.schema([field]))
    except pa.ArrowNotImplementedError:
        return False
    return True


def _quoted(text: bytes, keys: Collection[str], value: str) -> bytes | pa.Buffer:
    """With quotes around each value of these keys that matches the pattern `value`."""
    if not keys:
        return text
    spellings = {json.dumps(key, ensure_ascii=escaped) for key in keys for escaped in (False, True)}
    # A quote inside a string has a backslash before it, so this matches keys only.
    pattern = rf"([{{,]\s*(?:{'|'.join(map(re.escape, spellings))})\s*:\s*)({value})"
    return pc.replace_substring_regex(pa.array([text], pa.large_string()), pattern, r'\1"\2"')[0].as_buffer()


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _plain(kind: pa.DataType) -> pa.DataType:
    """Text that looks like a time stays text, and so does a key that has been null so far."""
    if pa.types.is_list(kind):
        return pa.list_(_plain(kind.value_type))
    return pa.string() if pa.types.is_null(kind) or pa.types.is_timestamp(kind) else kind


def _id_list(column: pa.ChunkedArray) -> pa.DataType:
    """Arrow takes integers above int64 for floats, which would merge ids."""
    if column.type == pa.list_(pa.float64()):
        largest = pc.max(pc.list_flatten(column)).as_py()
        if largest > _EXACT_IN_A_FLOAT:
            return pa.list_(pa.uint64())
    return _plain(column.type)
