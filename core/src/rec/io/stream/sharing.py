"""Which rank reads which splits, and in what order. Nothing here depends on progress or on workers."""

import hashlib
import heapq
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from rec.io.split import Split
from rec.runtime.world import World

_SPLITS_PER_RANK = 16
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Shuffle:
    """How one epoch is shuffled."""

    window_rows: int
    seed: int
    epoch: int

    def seed_for(self, *purpose: object) -> int:
        digest = hashlib.blake2b(repr((*astuple(self), purpose)).encode(), digest_size=6).digest()
        return int.from_bytes(digest)


def parts_wanted(world: World, *, num_workers: int = 0, endless: bool = False) -> int:
    """How finely to cut a source that is read in order. Workers count only if there is one rank."""
    if endless:
        return world.size
    # Cuts are few, as one inside a row group or a compressed file decodes what lies before it again.
    if world.size > 1:
        return _SPLITS_PER_RANK * world.size
    return 4 * num_workers if num_workers > 1 else 1


def parts_to_shuffle(ranks: int) -> int:
    """How finely to cut for shuffling. Files that cannot seek get an eighth, still shared evenly."""
    return _SPLITS_PER_RANK if ranks == 1 else 8 * ranks * max(2, math.ceil(8 / ranks))


def weight(split: Split) -> int:
    return max(split.size, 1)


def share_of(splits: Sequence[Split], world: World, shuffle: Shuffle | None) -> list[int]:
    """This rank's splits, in source order. The largest is dealt first, each to the rank with least work."""
    order = list(range(len(splits)))
    if shuffle:
        order = _spread(order, shuffle.seed_for("ranks"))
    loads = [(0, rank) for rank in range(world.size)]
    share = []
    for index in sorted(order, key=lambda index: -weight(splits[index])):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + weight(splits[index]), rank))
        if rank == world.rank:
            share.append(index)
    return sorted(share)


def rounds_of(splits: Sequence[Split], share: list[int], count: int, shuffle: Shuffle) -> list[list[int]]:
    """Deal a share into `count` rounds of about one size, each an even sample from its start to its end."""
    rounds: list[list[int]] = [[] for _ in range(count)]
    total, dealt = sum(weight(splits[index]) for index in share), 0
    for index in _spread(share, shuffle.seed_for("rounds")):
        rounds[(2 * dealt + weight(splits[index])) * count // (2 * total)].append(index)
        dealt += weight(splits[index])
    return rounds


def _spread(items: list[int], seed: int) -> list[int]:
    """A seeded order in which any consecutive items lie evenly apart, as multiples of the golden ratio do."""
    turns = (np.arange(len(items)) * _GOLDEN_RATIO + seed % 2**32 / 2**32) % 1
    return [items[at] for at in np.argsort(turns)]
