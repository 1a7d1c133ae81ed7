"""Compiled loops for drawing items."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from rec.task import Kernel

Ints = Annotated[NDArray[np.int64], "int64", "read"]
IntsOut = Annotated[NDArray[np.int64], "int64", "write"]
Floats = Annotated[NDArray[np.float64], "float64", "read"]
FloatsOut = Annotated[NDArray[np.float64], "float64", "write"]
FlagsOut = Annotated[NDArray[np.bool_], "boolean", "write"]

_SLOTS = 1 << 15
_EDGES_PER_SEARCH = 32
"""About how many edges can be walked in the time of one binary search."""


@Kernel
def pair_aliases(shares: FloatsOut, order: IntsOut, small_count: int, aliases: IntsOut) -> None:
    """Fill up each slot whose share is below 1 from one whose share is not.

    The shares average 1, and `order` lists the `small_count` slots below 1 first.
    """
    large = small_count
    for at in range(len(order)):
        if at == large or large == len(order):
            break
        taker, giver = order[at], order[large]
        aliases[taker] = giver
        shares[giver] -= 1 - shares[taker]
        if shares[giver] < 1:  # It joins the small ones, which end just before it.
            large += 1


@Kernel
def mark_edges(keys: Ints, starts: Ints, ends: Ints, bases: Ints, items: Ints, mask: FlagsOut) -> None:
    """Mark `[row, i]` if `bases[row] + items[i]` is among the row's keys, which ascend."""
    # A chained hash table of the items, so sparse that most edges find an empty slot.
    heads, chain = np.full(_SLOTS, -1, np.int32), np.empty(len(items), np.int32)
    for at in range(len(items)):
        chain[at] = heads[items[at] % _SLOTS]
        heads[items[at] % _SLOTS] = at
    for row in range(len(starts)):
        own, first = keys[starts[row] : ends[row]], row * len(items)
        if len(own) > _EDGES_PER_SEARCH * len(items):
            for at in range(len(items)):
                key = bases[row] + items[at]
                mask[first + at] = own[np.searchsorted(own[:-1], key)] == key
            continue
        for key in own:
            item = key - bases[row]
            at = heads[item % _SLOTS]
            while at >= 0:
                mask[first + at] |= items[at] == item
                at = chain[at]


@Kernel
def draw_edges(
    bounds: Floats,
    starts: Ints,
    ends: Ints,
    barred: Ints,
    offsets: Ints,
    chances: Floats,
    taken: IntsOut,
    drawn: IntsOut,
) -> None:
    """Fill each row's part of `drawn` with distinct edges of its own, by weight, and never the `barred` one.

    Edge e covers `bounds[e]` to `bounds[e + 1]`. A draw is a point on what is left of the row's stretch, so
    none is rejected. `taken` is room for one row's edges, which are kept in ascending order.
    """
    for row in range(len(starts)):
        start, end, count = starts[row], ends[row], 0
        left = bounds[end] - bounds[start]
        if barred[row] >= 0:
            taken[0], count = barred[row], 1
            left -= bounds[barred[row] + 1] - bounds[barred[row]]
        for at in range(offsets[row], offsets[row + 1]):
            point = bounds[start] + chances[at] * left
            for each in taken[:count]:
                if point >= bounds[each]:
                    point += bounds[each + 1] - bounds[each]
            edge = start + np.searchsorted(bounds[start + 1 : end], point, side="right")
            while edge in taken[:count]:  # Only through rounding.
                edge = edge + 1 if edge + 1 < end else start
            place = count
            while place and taken[place - 1] > edge:
                taken[place] = taken[place - 1]
                place -= 1
            taken[place] = drawn[at] = edge
            left -= bounds[edge + 1] - bounds[edge]
            count += 1
