"""Strings as spans of a shared buffer, so that cutting and selecting them copies no bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.columns import kernels
from rec.columns.limits import MAX_TEXT_BYTES_PER_BATCH, MAX_VALUES_PER_CELL, check_size
from rec.errors import RecError

Int64s = NDArray[np.int64]
"""A numpy array of int64."""
Lengths = NDArray[np.int32]
Mask = NDArray[np.bool_]

_DIGITS = np.frombuffer(b"01", np.uint8)


@dataclass(slots=True)
class Text:
    """A flat array of strings, stored as spans of one byte buffer. A null is stored as an empty string."""

    data: NDArray[np.uint8]
    starts: Int64s
    ends: Int64s
    codes: Int64s | None = None
    """Where set, the spans are a dictionary, and string i is span `codes[i]`."""
    may_hold_points: bool = True
    """False where it is known that no string holds a `.`, which spares a search of the buffer."""

    @classmethod
    def from_arrow(cls, array: pa.Array) -> "Text":
        """View a string or binary array, plain or large."""
        if not len(array):
            return cls(np.empty(0, np.uint8), np.empty(0, np.int64), np.empty(0, np.int64))
        _, offset_buffer, data_buffer = array.buffers()
        width = 8 if array.type.id in _LARGE else 4
        offsets = np.frombuffer(offset_buffer, f"i{width}", len(array) + 1, array.offset * width)
        data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
        offsets = offsets.astype(np.int64)
        if first := offsets[0]:
            offsets -= first
        starts, ends = offsets[:-1], offsets[1:]
        if array.null_count and np.count_nonzero((ends > starts) > (valid := validity(array))):
            ends = np.where(valid, ends, starts)  # Arrow lets a null cover bytes.
        return cls(data, starts, ends)

    @classmethod
    def of(cls, strings: Sequence[str]) -> "Text":
        encoded = [string.encode() for string in strings]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets[:-1], offsets[1:])

    @classmethod
    def joined(cls, *parts: "Text") -> "Text":
        """The strings of each part in turn, in a new buffer."""
        return cls.from_arrow(pa.concat_arrays([part.to_arrow() for part in parts]))

    def to_arrow(self) -> pa.Array:
        """A copy, as large binary: the bytes need not be UTF-8."""
        text = self.decoded()
        offsets = offsets_of(text.ends - text.starts)
        # Many spans may share the same bytes.
        check_size(offsets.item(-1), max(MAX_TEXT_BYTES_PER_BATCH, 2 * len(self.data)), "bytes of text")
        packed = np.empty(offsets[-1], np.uint8)
        kernels.gather(text.data, text.starts, text.ends, packed)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(packed)]
        return pa.Array.from_buffers(pa.large_binary(), len(text), buffers)

    def __len__(self) -> int:
        return len(self.starts if self.codes is None else self.codes)

    def __getitem__(self, selection: NDArray[Any]) -> "Text":
        """The strings at these positions."""
        if self.codes is None:
            return Text(self.data, self.starts[selection], self.ends[selection])
        return Text(self.data, self.starts, self.ends, self.codes[selection])

    def compress(self, mask: Mask) -> "Text":
        """The strings that `mask` marks."""
        if self.codes is None:
            return Text(self.data, compress(self.starts, mask), compress(self.ends, mask))
        return Text(self.data, self.starts, self.ends, compress(self.codes, mask))

    def item(self, index: int) -> str:
        span = index if self.codes is None else self.codes[index]
        return self.data[self.starts[span] : self.ends[span]].tobytes().decode(errors="replace")

    def decoded(self) -> "Text":
        """The same strings, with a span for each."""
        return self if self.codes is None else Text(self.data, self.starts[self.codes], self.ends[self.codes])

    def total_bytes(self) -> int:
        """The size of the strings, which exceeds that of the buffer where they share it."""
        text = self.decoded()
        return int(text.ends.sum() - text.starts.sum())

    def is_filled(self) -> Mask:
        filled = self.ends > self.starts
        return filled if self.codes is None else filled[self.codes]

    def may_hold(self, character: str) -> bool:
        """False if no string holds `character`. It scans the whole buffer, which is quickest."""
        return kernels.holds_byte(self.data, character.encode()[0])

    def first_parts(self, separator: str, count: int) -> "Text":
        """Each string, ended after `count` of its parts."""
        ends, pattern = self.ends.copy(), np.frombuffer(separator.encode(), np.uint8)
        kernels.end_after_parts(self.data, self.starts, ends, pattern, count)
        return Text(self.data, self.starts, ends, self.codes)

    def split(self, separator: str, *, most: int | None = None) -> tuple["Text", Lengths]:
        """The parts of every string, empty ones too, and how many each has. An empty string has none.

        More than `most` parts in all are refused.
        """
        text = self.decoded()
        pattern = np.frombuffer(separator.encode(), np.uint8)
        room = len(text) + kernels.count_byte(text.data, text.starts, text.ends, int(pattern[0]))
        if most is not None:
            check_size(room, most)
        starts, ends = np.empty(room, np.int64), np.empty(room, np.int64)
        lengths = np.empty(len(text), np.int32)
        count = kernels.split(text.data, text.starts, text.ends, pattern, starts, ends, lengths)
        if count > MAX_VALUES_PER_CELL and (most := lengths.max()) > MAX_VALUES_PER_CELL:
            raise RecError(
                f"a cell has {most:,} values, and the limit is {MAX_VALUES_PER_CELL:,}",
                remedy=f"Check that {separator!r} is its separator, or shorten it.",
            )
        return Text(text.data, starts[:count], ends[:count]), lengths

    def without_zero_fractions(self) -> "Text":
        """`42.0` becomes `42`."""
        if not (self.may_hold_points and self.may_hold(".")):
            return self
        starts, ends = self.starts.copy(), self.ends.copy()
        kernels.trim_zero_fractions(self.data, starts, ends)
        return Text(self.data, starts, ends, self.codes)

    def with_booleans_as_digits(self) -> "Text":
        """`true` and `false`, in any case, become `1` and `0`."""
        if not kernels.holds_booleans(self.data, self.starts, self.ends):
            return self
        data, starts, ends = np.concatenate([self.data, _DIGITS]), self.starts.copy(), self.ends.copy()
        kernels.point_booleans_at_digits(data, starts, ends)
        return Text(data, starts, ends, self.codes, self.may_hold_points)

    def with_usual_timestamps(self) -> "Text":
        """A timestamp loses the zeros that only show its column's unit, and midnight becomes its date."""
        if not self.may_hold(":"):
            return self
        ends = np.empty_like(self.ends)
        kernels.trim_timestamps(self.data, self.starts, self.ends, ends)
        if np.array_equal(ends, self.ends):
            return self
        return Text(self.data, self.starts, ends, self.codes, self.may_hold_points)

    def map(self, kernel: Callable[..., None], *arguments: Any) -> Int64s:
        """Run `kernel(data, starts, ends, *arguments, results)`, once for each entry of a dictionary."""
        results = np.empty(len(self.starts), np.int64)
        kernel(self.data, self.starts, self.ends, *arguments, results)
        return results if self.codes is None else results[self.codes]


_LARGE = (pa.large_string().id, pa.large_binary().id)


def offsets_of(lengths: NDArray[Any]) -> Int64s:
    """Where each run starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def compress(numbers: NDArray[Any], mask: Mask) -> NDArray[Any]:
    """`numbers[mask]`, which numpy is slow at where the mask is irregular."""
    if numbers.dtype != np.int64 or len(mask) != len(numbers):
        return np.compress(mask, numbers)
    kept = np.empty(np.count_nonzero(mask), np.int64)
    kernels.compress(np.ascontiguousarray(numbers), np.ascontiguousarray(mask), kept)
    return kept


def validity(array: pa.Array) -> Mask:
    """Which entries are not null, for an array that has some that are."""
    byte, bit = divmod(array.offset, 8)
    bitmap = np.frombuffer(array.buffers()[0], np.uint8)[byte:]
    return np.unpackbits(bitmap, count=bit + len(array), bitorder="little")[bit:].view(np.bool_)
