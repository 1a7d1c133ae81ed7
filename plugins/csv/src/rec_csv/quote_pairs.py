"""Where rows end in text whose quotes all wrap whole cells, found 64 bytes at a time."""

import numpy as np
from numpy.typing import NDArray

_QUOTE, _LF, _CR = b'"\n\r'


def paired_row_ends(text: NDArray[np.uint8], delimiter: int) -> NDArray[np.intp] | None:
    """The place after each line break outside quotes. None if a quote touches text that is outside."""
    is_quote, is_break = text == _QUOTE, (text == _LF) | (text == _CR)
    touches_quote = np.zeros(len(text), np.bool_)
    touches_quote[1:] = is_quote[:-1]
    touches_quote[:-1] |= is_quote[1:]
    quotes, breaks = _bits(is_quote), _bits(is_break)
    outside = ~_odd_so_far(quotes)
    if (_bits(touches_quote) & outside & ~(quotes | breaks | _bits(text == delimiter))).any():
        return None
    ends = np.unpackbits((breaks & outside).view(np.uint8), bitorder="little")
    return np.flatnonzero(ends.view(np.bool_)) + 1


def _bits(marks: NDArray[np.bool_]) -> NDArray[np.uint64]:
    packed = np.packbits(marks, bitorder="little")
    return np.pad(packed, (0, -len(packed) % 8)).view(np.uint64)


def _odd_so_far(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """For each bit, whether an odd number are set up to and with it."""
    odd = bits.copy()
    for shift in (1, 2, 4, 8, 16, 32):
        odd ^= odd << np.uint64(shift)
    odd[1:] ^= -np.bitwise_xor.accumulate(odd[:-1] >> np.uint64(63))
    return odd
