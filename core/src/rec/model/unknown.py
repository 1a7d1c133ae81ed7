"""Counting unknown values: those outside a vocabulary, a table or a zero-collision map."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from rec.model.network import Network
from rec.parsing.batch import Batch
from rec.runtime.world import World

logger = logging.getLogger(__name__)

UnknownCounts = Mapping[str, tuple[int, int]]
"""By feature, how many values were unknown, and how many there were in all."""

_ENOUGH_VALUES = 100
_ENOUGH_IF_NONE_IS_KNOWN = 10


def count_unknown(batch: Batch, network: Network) -> UnknownCounts:
    """For a batch on the CPU, as its parser made it."""
    layout, counts = network.head.layout, {}
    for ids in batch.sparse_features.values():
        values, offsets = ids.values(), ids.offset_per_key()
        rows = values.numpy()
        for name, start, stop in zip(ids.keys(), offsets, offsets[1:], strict=False):
            if start == stop or name in layout.unused or not (embedding := layout.specs[name].embedding):
                continue
            unknown = batch.out_of_range.get(name, 0) + batch.unknown.get(name, 0)
            if embedding.zch:
                mapped = network.id_maps.by_table[embedding.table].rows_of(values[start:stop])
                unknown = int(mapped.eq(embedding.rows - 1).sum())
            elif embedding.unknown_row is not None and not embedding.spare_rows:  # Missing values share one.
                unknown = max(unknown, int(np.count_nonzero(rows[start:stop] == embedding.unknown_row)))
            counts[name] = unknown, stop - start
    return counts


def describe_out_of_range(counts: Mapping[str, int]) -> list[str]:
    return [
        f"{count:,} id(s) of {feature!r} lay outside its table and counted as unknown"
        for feature, count in sorted(counts.items())
    ]


class UnknownTotals:
    """The counts over a whole source."""

    def __init__(self, count: Callable[[Batch], UnknownCounts]) -> None:
        self._count = count
        self._unknown, self._all, self._out_of_range = Counter[str](), Counter[str](), Counter[str]()

    def add(self, batch: Batch) -> None:
        self._out_of_range.update(batch.out_of_range)
        for name, (unknown, total) in self._count(batch).items():
            self._unknown[name] += unknown
            self._all[name] += total

    def warnings(self, world: World) -> list[str]:
        """Log the counts, and give the caller those of ids outside a table. All ranks call this."""
        gathered = world.gather((self._unknown, self._all, self._out_of_range))
        unknown, totals, out_of_range = (sum(each, Counter[str]()) for each in zip(*gathered, strict=True))
        most = [name for name in sorted(unknown) if 2 * unknown[name] > totals[name]]
        few = [f"{name} {unknown[name]:,} of {totals[name]:,}" for name in sorted(unknown.keys() - most)]
        if world.is_leader:
            if few:
                logger.info("Unknown values: %s.", ", ".join(few))
            for name in most:
                _warn(name, unknown[name], totals[name])
        return describe_out_of_range(out_of_range)


class UnknownWatch:
    """Warns once for each feature, when most of its recent values are unknown.

    Small calls are judged together, since one new user is no cause for alarm.
    """

    def __init__(self) -> None:
        self._recent: dict[str, tuple[int, int]] = {}
        self._warned: set[str] = set()

    def __call__(self, counts: UnknownCounts) -> None:
        for name in counts.keys() - self._warned:
            earlier = self._recent.pop(name, (0, 0))
            unknown, total = earlier[0] + counts[name][0], earlier[1] + counts[name][1]
            if total < (_ENOUGH_IF_NONE_IS_KNOWN if unknown == total else _ENOUGH_VALUES):
                self._recent[name] = unknown, total
            elif 2 * unknown > total:
                self._warned.add(name)
                _warn(name, unknown, total)


def _warn(feature: str, unknown: int, total: int) -> None:
    logger.warning(
        "%s values of %r are unknown to the model. Check that they are spelled as they were in training.",
        f"{unknown:,} of {total:,}",
        feature,
    )
