"""Which rank reads which splits, and in what order. Nothing here depends on progress or on workers."""

import hashlib
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rec.data.split import Split
from rec.world import World

MAX_LANES = 8
"""How many splits a shuffled window draws from. Each is an open reader, with its buffers."""


@dataclass(frozen=True)
class Shuffle:
    """How one epoch is shuffled."""

    window_rows: int
    seed: int
    epoch: int

    def seed_for(self, *purpose: object) -> int:
        digest = hashlib.blake2b(repr((self.seed, self.epoch, purpose)).encode(), digest_size=6).digest()
        return int.from_bytes(digest)


def permutation(size: int, seed: int) -> NDArray[np.int64]:
    # Unlike Generator's, RandomState's results are fixed across NumPy releases, so checkpoints stay valid.
    return np.random.RandomState(np.random.PCG64(seed)).permutation(size)


def parts_wanted(world: World, *, shuffle: bool, num_workers: int = 0, endless: bool = False) -> int:
    """How finely to cut a source. Workers have a say only where the cuts cannot affect the order of rows."""
    if endless:
        return world.size
    # No finer than needed: a cut inside a row group or a compressed file decodes what lies before it again.
    if shuffle or world.size > 1:
        return 2 * MAX_LANES * world.size
    return 4 * num_workers if num_workers > 1 else 1


def weight(split: Split) -> int:
    return max(split.size, 1)


def share_of(splits: Sequence[Split], world: World, shuffle: Shuffle | None) -> list[int]:
    """This rank's splits, in source order. The largest is dealt first, each to the rank with least work."""
    order = list(range(len(splits)))
    if shuffle:
        order = permutation(len(splits), shuffle.seed_for("ranks")).tolist()
    loads = [(0, rank) for rank in range(world.size)]
    share = []
    for index in sorted(order, key=lambda index: -weight(splits[index])):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + weight(splits[index]), rank))
        if rank == world.rank:
            share.append(index)
    return sorted(share)


def shuffled_lanes(
    splits: Sequence[Split], share: list[int], shuffle: Shuffle
) -> list[tuple[list[int], int]]:
    """Cut a share into consecutive regions: for each, its splits in a seeded order and its rows per window.

    A window draws on every region in proportion to its size, so it is a fair sample even of a sorted source.
    """
    weights = [weight(splits[index]) for index in share]
    total, count = sum(weights), min(MAX_LANES, shuffle.window_rows)
    regions: dict[int, list[int]] = {}
    for index, size, end in zip(share, weights, itertools.accumulate(weights), strict=True):
        regions.setdefault((2 * end - size) * count // (2 * total), []).append(index)

    lanes = []
    seen = given = 0
    for region in regions.values():
        seen += sum(weight(splits[index]) for index in region)
        quota = max(1, shuffle.window_rows * seen // total - given)
        given += quota
        order = permutation(len(region), shuffle.seed_for("splits", region[0]))
        lanes.append(([region[at] for at in order], quota))
    return lanes
