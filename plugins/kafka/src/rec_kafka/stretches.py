"""Cutting partitions into splits, and adding the places in splits up to an offset for each partition."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

from rec import Split

_LEAST_MESSAGES = 16
"""In a range. Each costs a connection, and a fetch that overshoots its end."""
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""As a fraction of 2**64. Its multiples spread evenly, however far apart they are taken."""


@dataclass(frozen=True)
class Stretch:
    """The messages of a partition from `start` up to `stop`.

    A shared partition is cut into turns of `stripes` offsets, and each stripe has one offset in every turn.
    """

    topic: str
    partition: int
    start: int
    stop: int | None = None
    stripe: int = 0
    stripes: int = 1
    rotates: bool = False
    """Whether their order changes from turn to turn, so that none gets only the markers of transactions."""

    @property
    def origin(self) -> str:
        return f"topic {self.topic}, partition {self.partition}"

    def split(self) -> Split:
        size = 1 if self.stop is None else self.stop - self.start
        return Split(self.origin, asdict(self), size, endless=self.stop is None)

    def holds(self, offset: int) -> bool:
        return self._offset_in(offset // self.stripes) == offset

    def next_from(self, offset: int) -> int:
        """Its first offset that is not before `offset`."""
        own = self._offset_in(offset // self.stripes)
        return own if own >= offset else self._offset_in(offset // self.stripes + 1)

    def _offset_in(self, turn: int) -> int:
        shift = (turn * _GOLDEN_RATIO % 2**64 * self.stripes) >> 64 if self.rotates else 0
        return turn * self.stripes + (self.stripe + shift) % self.stripes


def in_stripes(partitions: list[Stretch], ranks: int) -> list[Stretch]:
    """At least one for each rank."""
    stripes = [max(1, len(range(n, ranks, len(partitions)))) for n in range(len(partitions))]
    return [
        Stretch(whole.topic, whole.partition, whole.start, None, stripe, count, rotates=count > 1)
        for whole, count in zip(partitions, stripes, strict=True)
        for stripe in range(count)
    ]


def in_ranges(partitions: list[Stretch], parts: int) -> list[Stretch]:
    """None much longer than one of `parts` equal shares."""
    lengths = [(whole.stop or 0) - whole.start for whole in partitions]
    longest = max(_LEAST_MESSAGES, -(-sum(lengths) // parts))
    ranges = []
    for whole, length in zip(partitions, lengths, strict=True):
        count = max(1, -(-length // longest))
        edges = [whole.start + length * n // count for n in range(count + 1)]
        ranges += [Stretch(whole.topic, whole.partition, *ends) for ends in itertools.pairwise(edges)]
    return ranges


def consumed(places: Iterable[tuple[Stretch, int]]) -> Mapping[int, int]:
    """For each partition of one topic, the first offset still to be read, given the next of each stretch."""
    waiting: dict[int, int] = {}
    finished: dict[int, int] = {}
    for stretch, offset in places:
        partition = stretch.partition
        if stretch.stop is not None and offset >= stretch.stop:
            finished[partition] = max(stretch.stop, finished.get(partition, 0))
        else:
            offset = stretch.next_from(offset)
            waiting[partition] = min(offset, waiting.get(partition, offset))
    return finished | waiting
