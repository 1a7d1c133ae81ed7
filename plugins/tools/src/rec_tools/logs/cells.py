"""A log's columns in forms that DuckDB takes."""

import pyarrow as pa
import pyarrow.compute as pc

import rec


def as_ids(cells: pa.Array, column: str) -> pa.Array:
    """By the features' own rule, so that an item is the same id in a history as in its row. Empty is null."""
    try:
        text = rec.id_text(cells).to_arrow().cast(pa.string())
    except (rec.RecError, pa.ArrowException):
        raise rec.RecError(
            f"its cells, of type {cells.type}, are not single ids",
            where=f"column {column!r}",
            remedy="Give each event a row, with ids as numbers or UTF-8 text.",
        ) from None
    return pc.if_else(pc.equal(text, ""), None, text)


def are_positive(cells: pa.Array, column: str) -> pa.Array:
    """Which labels are above 0, or true."""
    try:
        text = pc.ascii_lower(pc.ascii_trim_whitespace(cells.cast(pa.string())))
        numbers = pc.replace_substring_regex(text, "^(true|yes)$", "1")
        numbers = pc.replace_substring_regex(numbers, "^(false|no)$", "0")
        return pc.greater(
            pc.if_else(pc.is_in(text, pa.array(["", "nan"])), None, numbers).cast(pa.float64()), 0
        )
    except pa.ArrowException as error:
        remedy = "Give --label a column of numbers, or of true and false."
        raise rec.RecError(str(error), where=f"column {column!r}", remedy=remedy) from None


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def carried(kind: pa.DataType) -> pa.DataType:
    """A type that survives DuckDB, and casts back to `kind` without loss."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(carried(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return carried(kind.storage_type)
    if pa.types.is_float16(kind):
        return pa.float32()
    if pa.types.is_duration(kind):
        return pa.int64()
    return pa.string() if pa.types.is_decimal256(kind) else kind
