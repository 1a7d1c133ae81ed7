"""Compiled loops over text, given as the spans `data[starts[i]:ends[i]]` of one buffer.

Positions are cast to unsigned where they index, which spares numba a test for negative indices.
"""

import numpy as np
from numpy import uint64

from rec.features.jit import Bytes, BytesOut, Flags, Ints, IntsOut, Kernel, LengthsOut

NOT_AN_INTEGER = np.iinfo(np.int64).min

_MINUS, _PLUS, _POINT, _ZERO, _NINE = b"-+.09"
_LARGEST = np.iinfo(np.int64).max
_EIGHT_ZEROS = uint64(0x3030303030303030)
_EIGHT_SIXES = uint64(0x0606060606060606)
_HIGH_NIBBLES = uint64(0xF0F0F0F0F0F0F0F0)
_SEED = uint64(0xC70F6907)
_MULTIPLIER = uint64(0xC6A4A7935BD1E995)
_SHIFT = uint64(47)


@Kernel
def holds_byte(data: Bytes, byte: int) -> bool:
    """With no early exit, the loop compiles to vector instructions."""
    found, wanted = False, np.uint8(byte)
    for at in range(len(data)):
        found |= data[at] == wanted
    return found


@Kernel
def count_byte(data: Bytes, starts: Ints, ends: Ints, byte: int) -> int:
    count, wanted = 0, np.uint8(byte)
    for i in range(len(starts)):
        for at in range(starts[i], ends[i]):
            count += data[uint64(at)] == wanted
    return count


@Kernel
def compress(numbers: Ints, mask: Flags, kept: IntsOut) -> None:
    """`numbers[mask]` without a branch on the mask. `kept` has room for exactly those."""
    count = 0
    for i in range(len(numbers)):
        if count == len(kept):
            break
        kept[uint64(count)] = numbers[i]
        count += mask[i]


@Kernel
def split(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    separator: Bytes,
    part_starts: IntsOut,
    part_ends: IntsOut,
    lengths: LengthsOut,
) -> int:
    """Cut each span at `separator`, keeping empty parts; an empty span has none. Returns the count.

    The outputs need room for one part per span and per occurrence of the separator's first byte.
    """
    count, width, first = 0, len(separator), separator[0]
    for i in range(len(starts)):
        start, end, before = starts[i], ends[i], count
        if end > start:
            part_starts[uint64(count)] = start
            for at in range(start, end - width + 1):
                # Without a branch on each byte: the length of a part cannot be predicted.
                found = data[uint64(at)] == first
                for k in range(1, width):
                    found &= data[uint64(at + k)] == separator[k]
                part_ends[uint64(count)] = at
                count += found
            part_ends[uint64(count)] = end
            count += 1
            for part in range(before + 1, count):
                part_starts[uint64(part)] = part_ends[uint64(part - 1)] + width
        lengths[i] = count - before
    return count


@Kernel
def gather(data: Bytes, starts: Ints, ends: Ints, packed: BytesOut) -> None:
    """Copy the spans end to end."""
    size = 0
    for i in range(len(starts)):
        for at in range(starts[i], ends[i]):
            packed[uint64(size)] = data[uint64(at)]
            size += 1


@Kernel
def trim_zero_fractions(data: Bytes, starts: IntsOut, ends: IntsOut) -> None:
    """Narrow each span like `42.0` or `-7.00` to its integer."""
    for i in range(len(starts)):
        start, point = starts[i], ends[i] - 1
        while point > start and data[point] == _ZERO:
            point -= 1
        if point <= start or point == ends[i] - 1 or data[point] != _POINT:
            continue
        first = at = start + (data[start] == _MINUS)
        while at < point and _ZERO <= data[at] <= _NINE:
            at += 1
        if at < point or first == point:
            continue
        if data[first] != _ZERO:
            ends[i] = point
        elif point == first + 1:
            starts[i], ends[i] = first, point


@Kernel
def parse_integers(data: Bytes, starts: Ints, ends: Ints, numbers: IntsOut) -> None:
    """Read decimal integers, with or without a zero fraction. Anything else is `NOT_AN_INTEGER`."""
    for i in range(len(starts)):
        at, end, sign, number = starts[i], ends[i], 1, 0
        if 0 < end - at <= 8 and at + 8 <= len(data):
            # Up to eight digits at once, a byte for each, merged into pairs, fours and the whole.
            word = uint64(0)
            for k in range(8):
                word |= uint64(data[uint64(at + k)]) << uint64(8 * k)
            word = (word ^ _EIGHT_ZEROS) << uint64(8 * (8 - end + at))
            if not (word | (word + _EIGHT_SIXES)) & _HIGH_NIBBLES:
                word = (word * uint64(10) + (word >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
                word = (word * uint64(100) + (word >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
                numbers[i] = (word * uint64(10000) + (word >> uint64(32))) & uint64(0xFFFFFFFF)
                continue
        if at < end and (data[uint64(at)] == _MINUS or data[uint64(at)] == _PLUS):
            sign = -1 if data[uint64(at)] == _MINUS else 1
            at += 1
        first = at
        while at < end:
            digit = np.int64(data[uint64(at)]) - _ZERO
            if digit < 0 or digit > 9 or (at - first >= 18 and number > (_LARGEST - digit) // 10):
                break
            number = number * 10 + digit  # type: ignore[assignment]
            at += 1
        has_digits = at > first
        if at + 1 < end and data[uint64(at)] == _POINT:
            at += 1
            while at < end and data[uint64(at)] == _ZERO:
                at += 1
        numbers[i] = sign * number if has_digits and at == end else NOT_AN_INTEGER


@Kernel
def hash_into_buckets(data: Bytes, starts: Ints, ends: Ints, buckets: int, ids: IntsOut) -> None:
    """The 64-bit hash of libstdc++'s `std::hash<std::string>`, unsigned, modulo `buckets`."""
    for i in range(len(starts)):
        at, end = starts[i], ends[i]
        state = _SEED ^ (uint64(end - at) * _MULTIPLIER)
        while at + 8 <= end:
            word = uint64(0)
            for k in range(8):
                word |= uint64(data[uint64(at + k)]) << uint64(8 * k)
            word *= _MULTIPLIER
            state = (state ^ ((word ^ (word >> _SHIFT)) * _MULTIPLIER)) * _MULTIPLIER
            at += 8
        if at < end:
            word = uint64(0)
            if at + 8 <= len(data):  # One load and a mask beat a loop of unpredictable length.
                for k in range(8):
                    word |= uint64(data[uint64(at + k)]) << uint64(8 * k)
                word &= (uint64(1) << uint64(8 * (end - at))) - uint64(1)
            else:
                for k in range(end - at):
                    word |= uint64(data[uint64(at + k)]) << uint64(8 * k)
            state = (state ^ word) * _MULTIPLIER
        state = (state ^ (state >> _SHIFT)) * _MULTIPLIER
        ids[i] = (state ^ (state >> _SHIFT)) % uint64(buckets)


@Kernel
def find_words(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    buckets: Ints,
    word_data: Bytes,
    word_starts: Ints,
    word_ends: Ints,
    bucket_offsets: Ints,
    places: IntsOut,
) -> None:
    """The place of each span among words that are sorted by hash bucket, or -1."""
    for i in range(len(starts)):
        start, size = starts[i], ends[i] - starts[i]
        places[i] = -1
        for word in range(bucket_offsets[buckets[i]], bucket_offsets[buckets[i] + 1]):
            word_start, same = word_starts[word], 0
            if word_ends[word] - word_start != size:
                continue
            while same < size and data[uint64(start + same)] == word_data[uint64(word_start + same)]:
                same += 1
            if same == size:
                places[i] = word
                break
