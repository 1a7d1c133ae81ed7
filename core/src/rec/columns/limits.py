"""How much features may generate from a batch. A few bytes of input can stand for gigabytes."""

from rec.errors import RecError

MAX_VALUES_PER_CELL = 1_000_000
MAX_VALUES_PER_BATCH = 1 << 24
MAX_TEXT_BYTES_PER_BATCH = 1 << 28
MAX_COPIES_PER_BATCH = 1 << 27
"""The limit on values that are repeated for each row or item. It bounds time, not memory."""

_VALUES_PER_ROW = 2048
_FEATURES_AT_THE_LIMIT = 2


def most_values(rows: int) -> int:
    """The limit grows with very large batches, such as a whole table of items."""
    return max(MAX_VALUES_PER_BATCH, _VALUES_PER_ROW * rows)


def most_values_in_all(rows: int, input_bytes: int) -> int:
    """The limit for all features together. It allows for values in the input, such as wide vectors."""
    return _FEATURES_AT_THE_LIMIT * most_values(rows) + input_bytes


def check_size(count: int, limit: int = MAX_VALUES_PER_BATCH, noun: str = "values") -> None:
    """Refuse `count` values if they exceed the limit. Call this before allocating them."""
    if count > limit:
        raise RecError(
            f"it would generate {count:,} {noun} from one batch, and the limit is {limit:,}",
            remedy="Give fewer rows at once or shorter cells, or set sequence_length or value_dim.",
        )
