"""Where rows end in text with quotes, which only a pass from the start of a row can tell."""

import numba
import numpy as np
from numpy.typing import NDArray

from rec_csv.dialect import STAND_IN

_QUOTE, _LF, _CR, _SPACE = b'"\n\r '


@numba.njit(nogil=True, cache=True)
def quoted_row_ends(text: NDArray[np.uint8], delimiter: int, ends: NDArray[np.bool_]) -> int:
    """Mark the line breaks outside quotes. Return -1, or where a quoted cell goes on after its close.

    As in Arrow's parser, a quote opens only at the start of a cell, so `5" disk` is plain text.
    """
    at, at_cell_start = 0, True
    while at < len(text):
        byte = text[at]
        if at_cell_start and byte == _QUOTE:
            at += 1
            while at < len(text):
                if text[at] == _QUOTE:
                    if at + 1 == len(text) or text[at + 1] != _QUOTE:
                        break
                    at += 1
                at += 1
            at += 1
            if at >= len(text):
                break
            byte = text[at]
            if byte != delimiter and byte != _LF and byte != _CR:
                return at
        ends[at] = (byte == _LF) | (byte == _CR)
        at_cell_start = ends[at] or byte == delimiter
        at += 1
    return -1


@numba.njit(nogil=True, cache=True)
def respell(
    text: NDArray[np.uint8],
    delimiter: NDArray[np.uint8],
    quoting: bool,
    trim_spaces: bool,
    ends: NDArray[np.bool_],
    plain: NDArray[np.uint8],
) -> tuple[int, int]:
    """As `quoted_row_ends`, for a long delimiter or padded cells. Also return how much of `plain` it fills.

    That is the same rows without the padding, and with `STAND_IN` for each delimiter.
    """
    at = size = kept = 0
    at_cell_start, is_closed = True, False
    while at < len(text):
        byte, matched = text[at], 0
        while matched < len(delimiter) and at + matched < len(text):
            if text[at + matched] != delimiter[matched]:
                break
            matched += 1
        is_padding = trim_spaces and byte == _SPACE
        if is_padding and at_cell_start:
            at += 1
        elif matched == len(delimiter) or byte in (_LF, _CR):
            ends[at] = matched < len(delimiter)
            plain[kept] = byte if ends[at] else STAND_IN
            at += 1 if ends[at] else matched
            size = kept = kept + 1
            at_cell_start, is_closed = True, False
        elif quoting and at_cell_start and byte == _QUOTE:
            is_open = False
            while at < len(text) and (is_open or text[at] == _QUOTE):
                is_open ^= text[at] == _QUOTE
                plain[size] = text[at]
                at, size = at + 1, size + 1
            kept, at_cell_start, is_closed = size, False, True
        elif is_closed and not is_padding:
            return at, kept
        else:
            plain[size] = byte
            at, size, at_cell_start = at + 1, size + 1, False
            kept = kept if is_padding else size
    return -1, kept
