"""Compiled loops over text, given as the spans `data[starts[i]:ends[i]]` of one buffer.

Positions are cast to unsigned where they index, which spares numba a test for negative indices.
"""

import numpy as np
from numpy import uint64

from rec.columns.jit import Bytes, BytesOut, Flags, Ints, IntsOut, Kernel, LengthsOut, inlined

NOT_AN_INTEGER = np.iinfo(np.int64).min

_MINUS, _PLUS, _POINT, _ZERO, _NINE, _E, _S, _U = b"-+.09esu"
_MIDNIGHT = np.frombuffer(b"0000-00-00 00:00:00.000000000", np.uint8)
_DATE_END, _SECONDS_END = 10, 19
_LOWER_CASE = 0x20
_TRUE, _FALS = (uint64(int.from_bytes(word, "little")) for word in (b"true", b"fals"))
_LARGEST = np.iinfo(np.int64).max
_EIGHT_ZEROS = uint64(0x3030303030303030)
_EIGHT_SIXES = uint64(0x0606060606060606)
_HIGH_NIBBLES = uint64(0xF0F0F0F0F0F0F0F0)
_EXACT_BUCKETS = 1 << 48
_SEED = uint64(0xC70F6907)
_MULTIPLIER = uint64(0xC6A4A7935BD1E995)
_SHIFT = uint64(47)


@Kernel
def holds_byte(data: Bytes, byte: int) -> bool:
    """Whether `data` holds `byte`. With no early exit, the loop compiles to vector instructions."""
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
def end_after_parts(data: Bytes, starts: Ints, ends: IntsOut, separator: Bytes, parts: int) -> None:
    """Narrow each span to its first `parts` parts."""
    for i in range(len(starts)):
        count = 0
        for at in range(starts[i], ends[i] - len(separator) + 1):
            found = True
            for k in range(len(separator)):
                found &= data[uint64(at + k)] == separator[k]
            count += found
            if count == parts:
                ends[i] = at
                break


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


@inlined
def _truth(data: Bytes, start: int, end: int) -> int:
    """1 for `true` and 0 for `false`, in any case. Otherwise -1."""
    word = uint64(0)
    for k in range(4):
        word |= uint64(data[uint64(start + k)] | _LOWER_CASE) << uint64(8 * k)
    if end - start == 4:
        return 1 if word == _TRUE else -1
    return 0 if word == _FALS and data[uint64(start + 4)] | _LOWER_CASE == _E else -1


@Kernel
def holds_booleans(data: Bytes, starts: Ints, ends: Ints) -> bool:
    # A search of the buffer for `ue` and `se` runs on whole vectors, and spares most text the loop below.
    may_hold, lower = False, np.uint8(_LOWER_CASE)
    for at in range(len(data) - 1):
        letter, following = np.uint8(data[uint64(at)] | lower), np.uint8(data[uint64(at + 1)] | lower)
        may_hold |= ((letter == np.uint8(_U)) | (letter == np.uint8(_S))) & (following == np.uint8(_E))
    for i in range(len(starts) if may_hold else 0):
        # Few words end in an e, so this branch is easier to predict than one on their length.
        start, end = starts[i], ends[i]
        if end > start and data[uint64(end - 1)] | _LOWER_CASE == _E:  # noqa: SIM102
            if 4 <= end - start <= 5 and _truth(data, start, end) >= 0:
                return True
    return False


@Kernel
def point_booleans_at_digits(data: Bytes, starts: IntsOut, ends: IntsOut) -> None:
    """Move each span that is `false` or `true` to the `0` or the `1` with which `data` ends."""
    for i in range(len(starts)):
        if 4 <= ends[i] - starts[i] <= 5:
            truth = _truth(data, starts[i], ends[i])
            if truth >= 0:
                starts[i] = len(data) - 2 + truth
                ends[i] = starts[i] + 1


@inlined
def _usual_length(data: Bytes, start: int, length: int) -> int:
    """The length of the usual text of a timestamp like `2026-03-01 00:00:00.000`. Other text stays whole."""
    if length not in (19, 23, 26, 29):
        return length
    last = 0  # Where its last digit other than 0 ends.
    for at in range(length):
        byte = data[uint64(start + at)]
        if byte != _MIDNIGHT[at]:
            if _MIDNIGHT[at] != _ZERO or not _ZERO < byte <= _NINE:
                return length
            last = at + 1
    if last <= _SECONDS_END:
        return _DATE_END if last <= _DATE_END else _SECONDS_END
    return last + (length - last) % 3


@Kernel
def trim_timestamps(data: Bytes, starts: Ints, ends: Ints, trimmed: IntsOut) -> None:
    for i in range(len(starts)):
        trimmed[i] = starts[i] + _usual_length(data, starts[i], ends[i] - starts[i])


@inlined
def _word(data: Bytes, at: int) -> uint64:
    """The eight bytes from `at`, lowest first. It compiles to one load."""
    word = uint64(0)
    for k in range(8):
        word |= uint64(data[uint64(at + k)]) << uint64(8 * k)
    return word


@inlined
def _last_word(data: Bytes, at: int, end: int) -> uint64:
    """As `_word`, for a span of up to eight bytes, which may end the buffer. Any bytes may follow its own."""
    if at + 8 <= len(data):  # One load beats a loop of unpredictable length.
        return _word(data, at)
    word = uint64(0)
    for k in range(end - 1, at - 1, -1):
        word = word << uint64(8) | uint64(data[uint64(k)])
    return word


@inlined
def _load_if_short(data: Bytes, starts: Ints, ends: Ints, words: IntsOut) -> bool:
    """Load each span as a word, if all have one to eight bytes. A loop over those runs on whole vectors."""
    spare_bits = 0
    for i in range(len(starts)):
        spare_bits |= ends[i] - starts[i] - 1
    if spare_bits & ~7:
        return False
    for i in range(len(starts)):
        words[i] = _last_word(data, starts[i], ends[i])
    return True


@inlined
def _digits(word: uint64, size: int) -> np.int64:
    """Read one to eight digits at once, merging them into pairs, fours and the whole. Else give -1."""
    word = (word ^ _EIGHT_ZEROS) << uint64(8 * (8 - size))
    others = (word | (word + _EIGHT_SIXES)) & _HIGH_NIBBLES
    word = (word * uint64(10) + (word >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
    word = (word * uint64(100) + (word >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
    word = (word * uint64(10000) + (word >> uint64(32))) & uint64(0xFFFFFFFF)
    return np.int64(-1) if others else np.int64(word)


@Kernel
def parse_integers(data: Bytes, starts: Ints, ends: Ints, numbers: IntsOut) -> None:
    """Read decimal integers, with or without a zero fraction. Anything else is `NOT_AN_INTEGER`."""
    if _load_if_short(data, starts, ends, numbers):
        signs = np.int64(0)
        for i in range(len(starts)):
            numbers[i] = short = _digits(uint64(numbers[i]), ends[i] - starts[i])
            signs |= short
        if signs >= 0:
            return
    for i in range(len(starts)):
        at, end, sign, number = starts[i], ends[i], 1, 0
        if 0 < end - at <= 8:
            numbers[i] = _digits(_last_word(data, at, end), end - at)
            if numbers[i] >= 0:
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
    if _load_if_short(data, starts, ends, ids):
        for i in range(len(starts)):
            size = ends[i] - starts[i]
            ids[i] = _finish_hash(_SEED ^ (uint64(size) * _MULTIPLIER), uint64(ids[i]), size)
    else:
        for i in range(len(starts)):
            at, end = starts[i], ends[i]
            state = _SEED ^ (uint64(end - at) * _MULTIPLIER)
            while at + 8 < end:
                state = (state ^ _mixed(_word(data, at) * _MULTIPLIER) * _MULTIPLIER) * _MULTIPLIER
                at += 8
            if at < end:
                ids[i] = _finish_hash(state, _last_word(data, at, end), end - at)
            else:
                ids[i] = _mixed(_mixed(state) * _MULTIPLIER)
    _reduce(ids, buckets)


@inlined
def _mixed(word: uint64) -> uint64:
    return word ^ (word >> _SHIFT)


@inlined
def _finish_hash(state: uint64, word: uint64, size: int) -> uint64:
    """Take in the last one to eight bytes."""
    whole, part = _mixed(word * _MULTIPLIER) * _MULTIPLIER, word & (~uint64(0) >> uint64(64 - 8 * size))
    return _mixed(_mixed((state ^ (whole if size == 8 else part)) * _MULTIPLIER) * _MULTIPLIER)


@inlined
def _reduce(hashes: IntsOut, buckets: int) -> None:
    """Take them, unsigned, modulo `buckets`. Unlike a division, this runs on whole vectors."""
    if buckets >= _EXACT_BUCKETS:
        for i in range(len(hashes)):
            hashes[i] = uint64(hashes[i]) % uint64(buckets)
        return
    inverse = 1 / buckets
    for i in range(len(hashes)):
        # The first quotient is rough, but leaves a rest that a float holds exactly. The next is within 1.
        whole = uint64(hashes[i])
        quarter = np.int64(np.int64(whole >> uint64(2)) * inverse)
        rest = np.int64(whole - uint64(quarter) * uint64(4 * buckets))
        rest -= np.int64(np.floor(rest * inverse)) * buckets
        hashes[i] = rest + buckets * (rest < 0) - buckets * (rest >= buckets)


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
    indices: IntsOut,
) -> None:
    """The index of each span among words that are sorted by hash bucket, or -1."""
    for i in range(len(starts)):
        start, size = starts[i], ends[i] - starts[i]
        indices[i] = -1
        for word in range(bucket_offsets[buckets[i]], bucket_offsets[buckets[i] + 1]):
            word_start, same = word_starts[word], 0
            if word_ends[word] - word_start != size:
                continue
            while same < size and data[uint64(start + same)] == word_data[uint64(word_start + same)]:
                same += 1
            if same == size:
                indices[i] = word
                break
