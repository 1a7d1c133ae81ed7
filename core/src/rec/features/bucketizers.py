"""The ways in which values become rows of a table."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from rec.features import kernels
from rec.features.text import Int64s, Text, offsets_of
from rec.features.values import Values, as_float32, as_integers, as_numbers, as_text


class Bucketizer(ABC):
    """Gives one id for each value."""

    rows: int
    """The size of the table."""
    takes_numbers: ClassVar[bool] = False
    """Whether values are measurements, which are normalized first, rather than names."""
    is_bounded: ClassVar[bool] = True
    """Whether every id that it gives is certain to be inside the table."""

    @abstractmethod
    def __call__(self, values: Values) -> Int64s: ...


class Hash(Bucketizer):
    """The hash of the value's text."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __call__(self, values: Values) -> Int64s:
        return as_text(values).map(kernels.hash_into_buckets, self.rows)


class Identity(Bucketizer):
    """The value itself. One that is no integer falls outside the table."""

    is_bounded = False

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __call__(self, values: Values) -> Int64s:
        return as_integers(values)


class Boundaries(Bucketizer):
    """How many boundaries the value has reached, both being rounded to float32."""

    takes_numbers = True

    def __init__(self, boundaries: Sequence[float]) -> None:
        self.boundaries = as_float32(np.array(boundaries, np.float64))
        self.rows = len(boundaries) + 1

    def __call__(self, values: Values) -> Int64s:
        return np.searchsorted(self.boundaries, as_float32(as_numbers(values)), side="right")


class Vocabulary(Bucketizer):
    """The id listed for the value's text, else `unknown`."""

    def __init__(self, ids: Mapping[str, int], *, unknown: int, rows: int) -> None:
        self.ids = ids
        self.unknown = unknown
        self.rows = rows

    def __call__(self, values: Values) -> Int64s:
        words, bucket_offsets, ids = self._index
        text = as_text(values)
        spans = Text(text.data, text.starts, text.ends)
        buckets = spans.map(kernels.hash_into_buckets, len(bucket_offsets) - 1)
        return ids[
            text.map(kernels.find_words, buckets, words.data, words.starts, words.ends, bucket_offsets)
        ]

    @cached_property
    def _index(self) -> tuple[Text, Int64s, Int64s]:
        """A hash table in flat arrays. Arrow's own would be built anew for every batch."""
        words, size = as_text(Text.of(list(self.ids))), 2 * len(self.ids) + 1
        buckets = words.map(kernels.hash_into_buckets, size)
        order = np.argsort(buckets, kind="stable")
        ids = np.fromiter(self.ids.values(), np.int64)[order]
        # A word that is not found has place -1.
        return words[order], offsets_of(np.bincount(buckets, minlength=size)), np.append(ids, self.unknown)
