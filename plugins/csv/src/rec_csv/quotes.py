"""Where rows end in text with quotes, which only a pass from the start of a row can tell."""

import numba
import numpy as np
from numpy.typing import NDArray

_QUOTE, _LF, _CR = b'"\n\r'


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
