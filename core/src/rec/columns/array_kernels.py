"""Compiled loops over a whole Arrow array. `bitmap` marks the rows that are not null, from bit `first` on."""

import numpy as np
from numpy import uint64

from rec.columns.jit import (
    Bytes,
    Floats,
    FloatsOut,
    Ints,
    IntsOut,
    Kernel,
    LengthsOut,
    equal_bytes,
    inlined,
    lowest_bit,
)

_POINT = ord(".")


@inlined
def _is_valid(bitmap: Bytes, bit: int) -> bool:
    return len(bitmap) == 0 or (bitmap[uint64(bit >> 3)] >> (bit & 7)) & 1 == 1


@inlined
def _valid_bits(bitmap: Bytes, bit: int) -> uint64:
    """The 64 bits from `bit` on. A loop that shifts this word is several times as fast as `_is_valid`."""
    if len(bitmap) == 0:
        return ~uint64(0)
    at, bits = bit >> 3, uint64(0)
    for k in range(min(len(bitmap) - at - 1, 8), 0, -1):
        bits = bits << uint64(8) | uint64(bitmap[uint64(at + k)])
    return bits << uint64(8 - (bit & 7)) | uint64(bitmap[uint64(at)]) >> uint64(bit & 7)


@Kernel
def fill_floats(numbers: Floats, bitmap: Bytes, first: int, default: Floats, filled: FloatsOut) -> bool:
    """Copy, with `default[0]` for null and NaN. Returns whether no result is infinite."""
    are_finite, fill = True, default[0]
    for block in range(0, len(numbers), 64):
        valid = _valid_bits(bitmap, first + block)
        for k in range(min(64, len(numbers) - block)):
            number = numbers[uint64(block + k)]
            number = number if (valid >> uint64(k) & uint64(1) != 0) & (number == number) else fill
            filled[uint64(block + k)] = number
            are_finite &= abs(number) != np.inf
    return are_finite


@Kernel
def drop_nulls(numbers: Ints, bitmap: Bytes, first: int, kept: IntsOut, lengths: LengthsOut) -> None:
    """`kept` has room for exactly the numbers that are not null."""
    count = 0
    for block in range(0, len(numbers), 64):
        valid = _valid_bits(bitmap, first + block)
        for k in range(min(64, len(numbers) - block)):
            lengths[uint64(block + k)] = valid >> uint64(k) & uint64(1)
    rows = len(numbers)
    while rows and not lengths[rows - 1]:  # A null is copied too, and then overwritten by the next number.
        rows -= 1
    for i in range(rows):
        kept[uint64(count)] = numbers[i]
        count += lengths[i]


@Kernel
def count_cuts(data: Bytes, separator: int, foreign: int) -> int:
    """How many bytes are `separator`, or -1 if any is `foreign` or a point."""
    count, is_odd = 0, False
    for start in range(0, len(data), 1 << 15):
        block, in_block = data[start : start + (1 << 15)], np.uint16(0)  # More of these fit in a vector.
        for at in range(len(block)):
            in_block = np.uint16(in_block + (block[at] == np.uint8(separator)))
            is_odd |= (block[at] == np.uint8(foreign)) | (block[at] == np.uint8(_POINT))
        count += in_block  # type: ignore[assignment]
    return -1 if is_odd else count


@inlined
def _stops(data: Bytes, at: int, end: int, separator: int) -> uint64:
    """A bit for each of the 64 offsets from `at`, set at `end` and at each `separator` before it."""
    bits, wanted = uint64(0), np.uint8(separator)
    if at + 64 <= len(data):
        bits = equal_bytes(data, at, wanted)
    else:
        for k in range(min(end, at + 64) - 1, at - 1, -1):
            bits = bits << uint64(1) | uint64(data[uint64(k)] == wanted)
    if end - at >= 64:
        return bits
    last = uint64(1) << uint64(end - at)
    return bits & (last - uint64(1)) | last


@Kernel
def filled_spans(
    offsets: Ints, bitmap: Bytes, first: int, starts: IntsOut, ends: IntsOut, lengths: LengthsOut
) -> int:
    """The strings that are neither null nor empty. Returns the count."""
    count = 0
    for block in range(0, len(lengths), 64):
        valid = _valid_bits(bitmap, first + block)
        for k in range(min(64, len(lengths) - block)):
            is_filled = offsets[uint64(block + k)] < offsets[uint64(block + k + 1)]
            lengths[uint64(block + k)] = valid >> uint64(k) & uint64(is_filled)
    for i in range(len(lengths)):
        starts[uint64(count)], ends[uint64(count)] = offsets[i], offsets[i + 1]
        count += lengths[i]
    return count


@Kernel
def cut_spans(
    data: Bytes,
    offsets: Ints,
    bitmap: Bytes,
    first: int,
    separator: int,
    limit: int,
    starts: IntsOut,
    ends: IntsOut,
    lengths: LengthsOut,
) -> int:
    """The first `limit` parts of each string that is neither null nor empty.

    Returns the count, or -1 if one of them is empty. There must be room for every part.
    """
    count = 0
    for i in range(len(lengths)):
        at, end, before = offsets[i], offsets[i + 1], count
        block = at if at < end and _is_valid(bitmap, first + i) else end + 1
        while block <= end and count - before < limit:
            stops = _stops(data, block, end, separator)
            while stops:
                stop = block + np.int64(lowest_bit(stops))
                starts[uint64(count)], ends[uint64(count)] = at, stop
                at, count, stops = stop + 1, count + 1, stops & (stops - uint64(1))
            block += 64
        count = min(count, before + limit)
        lengths[i] = count - before
    has_gaps = False
    for part in range(count):
        has_gaps |= starts[part] == ends[part]
    return -1 if has_gaps else count
