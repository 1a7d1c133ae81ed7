"""Cutting read sessions into row ranges."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from rec import Split
from rec_odps.address import Address

_SPLIT_ROWS = 1 << 18
"""A cut costs only a request, and gives shuffling and workers more to share, so it is made this often."""
_MOST_SPLITS = 2048
"""Unless more are needed: every checkpoint holds them all."""


class Session(NamedTuple):
    """The service's snapshot of a table or partition. Row numbers mean nothing in another one."""

    address: Address
    id: str
    rows: int


def cut(sessions: Sequence[Session], parts: int, *, route: str, ordered: bool) -> list[Split]:
    """An empty session has a split too, so that a plan names all of its source."""
    total = sum(session.rows for session in sessions)
    longest = max(1, min(_ceil(total, parts), max(_SPLIT_ROWS, total // _MOST_SPLITS)))
    splits = []
    for session in sessions:
        count = max(1, _ceil(session.rows, longest))
        if ordered:
            # `parts` is a multiple of the ranks, and splits of one size are dealt in turn. So every rank
            # gets the same share of each session, and all move on to the next one together.
            count = _ceil(count, parts) * parts
        rows, longer = divmod(session.rows, count)
        edges = accumulate((rows + (index < longer) for index in range(count)), initial=0)
        for start, stop in pairwise(edges):
            extent = {"route": route, "session": session.id, "start": start, "stop": stop}
            splits.append(Split(str(session.address), extent, _ceil(session.rows, count), rows=stop - start))
    return splits


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
