"""What the features that pick values (hits) out of a cell have in common, and how hits are combined."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from rec.columns.limits import most_values
from rec.columns.ragged import Ragged, sum_runs
from rec.columns.text import Lengths, Text
from rec.columns.values import Numbers, Values
from rec.features.base import BaseFeature
from rec.features.options import IdOptions, NumberOptions


class HitOptions(NumberOptions, IdOptions):
    """For a feature that reads a map, whose values may name things or measure them."""

    need_discrete: bool = False
    """Keep each value that is found unchanged, so that a stub can pass it on as text. Every bucketizer except
    `boundaries` implies this."""

    @property
    def gives_text(self) -> bool:
        """Whether a hit may be any text, and so can take a prefix."""
        passes_text_on = self.stub_type and self.need_discrete and not (self.num_buckets or self.boundaries)
        return self.has_text_bucketizer or passes_text_on

    @property
    def gives_names(self) -> bool:
        return self.gives_text or self.num_buckets is not None

    def _check_gives_text(self, option: str) -> None:
        if getattr(self, option) and not self.gives_text:
            raise ValueError(f"{option} gives text, so it needs hash_bucket_size, zch or a vocabulary")

    @model_validator(mode="after")
    def _check_normalizer_applies(self) -> Self:
        if self.normalizer and self.gives_names:
            raise ValueError("normalizer has no effect on values that are ids")
        return self


class HitsFeature(BaseFeature):
    """An operator that gives one value for a cell, or with some options any number."""

    @property
    @abstractmethod
    def keeps_every_hit(self) -> bool: ...

    @property
    def value_dim(self) -> int:
        """Outside a sequence, a `value_dim` of 1 is the width of each hit, and no limit on their number."""
        config, width = self.config, super().value_dim
        has_room = not config.is_sequence and (self.bucketizer is not None or config.stub_type)
        return 0 if width == 1 and has_room and self.keeps_every_hit else width

    def _fitted(self, hits: Ragged[Values]) -> Ragged[Values]:
        """An item of a sequence keeps only its first hit, unless `value_dim` says otherwise."""
        return hits.head(1) if self.config.is_sequence and self.value_dim == 1 else hits


def split_values(cells: Ragged[Values], separator: str, *, keep_places: bool) -> Ragged[Values]:
    """The same cells, with each value replaced by its parts. Empty ones stay only to keep their positions."""
    if not isinstance(cells.values, Text):
        return Ragged(cells.values, cells.lengths)
    parts, counts = cells.values.split(separator, most=None if keep_places else most_values(len(cells)))
    split = Ragged(parts, sum_runs(counts, cells.lengths))
    return split if keep_places else split.keep(parts.is_filled())


Combiner = Literal["sum", "mean", "avg", "min", "max", "count", "gap_min", "gap_max", ""]


def combine(cells: Ragged[Values], combiner: Combiner) -> Ragged[Values]:
    """One number for each cell that has any. The combiner `""` keeps them all."""
    if combiner == "count":  # What is counted need not be a number.
        return _where_filled(cells.lengths[cells.lengths > 0].astype(np.float64), cells.lengths)
    numbers = cells.to_numbers()
    if not combiner:
        return numbers
    with np.errstate(all="ignore"):  # What is not finite is dealt with once it is encoded.
        return _REDUCERS[combiner](Ragged(numbers.values.astype(np.float64, copy=False), numbers.lengths))


def _where_filled(results: Numbers, lengths: Lengths) -> Ragged[Numbers]:
    return Ragged(results, np.minimum(lengths, 1))


def _reduce(operation: np.ufunc, cells: Ragged[Numbers]) -> Ragged[Numbers]:
    starts = cells.offsets[:-1][cells.lengths > 0]
    return _where_filled(operation.reduceat(cells.values, starts), cells.lengths)


def _mean(cells: Ragged[Numbers]) -> Ragged[Numbers]:
    return _where_filled(_reduce(np.add, cells).values / cells.lengths[cells.lengths > 0], cells.lengths)


def _gaps(cells: Ragged[Numbers]) -> Ragged[Numbers]:
    """The distance from each number to the one before it in its cell."""
    distances = np.abs(np.diff(cells.values, prepend=0))
    firsts = cells.offsets[:-1][cells.lengths > 0]
    return Ragged(np.delete(distances, firsts), np.maximum(cells.lengths - 1, 0))


_REDUCERS: dict[str, Callable[[Ragged[Numbers]], Ragged[Numbers]]] = {
    "sum": partial(_reduce, np.add),
    "mean": _mean,
    "avg": _mean,
    "min": partial(_reduce, np.minimum),
    "max": partial(_reduce, np.maximum),
    "gap_min": lambda cells: _reduce(np.minimum, _gaps(cells)),
    "gap_max": lambda cells: _reduce(np.maximum, _gaps(cells)),
}
