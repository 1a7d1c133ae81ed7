"""The ways in which values become rows of a table."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from rec.columns import kernels
from rec.columns.hashes import farm_into_buckets
from rec.columns.text import Int64s, Mask, Text, offsets_of
from rec.columns.values import Conventions, Values, as_float32, as_integers, as_numbers, as_text
from rec.errors import RecError

HashName = Literal["std", "farm"]

DEFAULT_ROW, UNKNOWN_ROW, FIRST_WORD_ROW = range(3)
"""How a vocabulary's table starts, unless `default_bucketize_value` is set."""


class Bucketizer(ABC):
    """Gives one id for each value."""

    rows: int
    """The size of the table."""
    takes_numbers: ClassVar[bool] = False
    """Whether values are measurements, which are normalized first, rather than names."""
    takes_text: ClassVar[bool] = False
    """Whether a value's id follows from its text, as with a hash or a vocabulary."""
    is_bounded: ClassVar[bool] = True
    """Whether every id that it gives is certain to have a row."""
    may_collide: ClassVar[bool] = False
    """Whether unrelated values can get the same id by chance, as with a hash."""
    unknown: int | None = None
    """The id of every value that is not listed, if the bucketizer has a list of values."""

    @abstractmethod
    def __call__(self, values: Values) -> Int64s: ...

    def is_unknown(self, values: Values) -> Mask:
        """Which values are missing from its list. Without a list, none is."""
        return np.zeros(len(values), np.bool_)


class Hash(Bucketizer):
    """The hash of the value's text, modulo `buckets`: the rows, unless the model maps hashes to rows."""

    takes_text = True
    may_collide = True

    def __init__(
        self,
        rows: int,
        function: HashName = "std",
        *,
        buckets: int | None = None,
        conventions: Conventions | None = None,
    ) -> None:
        self._conventions = conventions
        self.rows = rows
        self.function = function
        self.buckets = buckets or rows

    def __call__(self, values: Values) -> Int64s:
        kernel = farm_into_buckets if self.function == "farm" else kernels.hash_into_buckets
        return as_text(values, self._conventions).map(kernel, self.buckets)


class Identity(Bucketizer):
    """Takes the value itself as the id. A value that is not an integer is out of range."""

    is_bounded = False

    def __init__(self, rows: int, *, conventions: Conventions | None = None) -> None:
        self.rows = rows
        self._conventions = conventions

    def __call__(self, values: Values) -> Int64s:
        return as_integers(values, self._conventions)


class Boundaries(Bucketizer):
    """How many boundaries the value has reached, both being rounded to float32."""

    takes_numbers = True

    def __init__(self, boundaries: Sequence[float], *, rows: int | None = None) -> None:
        self.boundaries = as_float32(np.array(boundaries, np.float64))
        self.rows = rows or len(boundaries) + 1

    def __call__(self, values: Values) -> Int64s:
        return np.searchsorted(self.boundaries, as_float32(as_numbers(values)), side="right")


class WordIds(NamedTuple):
    """Words and the id of each, in arrays: there may be millions."""

    words: Text
    ids: Int64s

    @classmethod
    def of(cls, ids: Mapping[str, int]) -> "WordIds":
        return cls(as_text(Text.of(list(ids))), np.fromiter(ids.values(), np.int64, len(ids)))


class Vocabulary(Bucketizer):
    """The id listed for the value's text, else `unknown`. Of a word listed twice, the first id counts."""

    takes_text = True
    unknown: int

    def __init__(
        self,
        ids: Mapping[str, int] | WordIds,
        *,
        unknown: int,
        rows: int,
        shares_unknown_row: bool = False,
        conventions: Conventions | None = None,
    ) -> None:
        self._conventions = conventions
        self._ids = ids
        self.unknown = unknown
        self.rows = rows
        self.shares_unknown_row = shares_unknown_row
        """Whether a listed word has the id `unknown` too, so that the id does not tell them apart."""

    def __call__(self, values: Values) -> Int64s:
        _, _, ids = self._index
        return ids[self._find(values)]

    def is_unknown(self, values: Values) -> Mask:
        return self._find(values) < 0

    def _find(self, values: Values) -> Int64s:
        words, bucket_offsets, _ = self._index
        text = as_text(values, self._conventions)
        spans = Text(text.data, text.starts, text.ends)
        buckets = spans.map(kernels.hash_into_buckets, len(bucket_offsets) - 1)
        return text.map(kernels.find_words, buckets, words.data, words.starts, words.ends, bucket_offsets)

    @cached_property
    def entries(self) -> WordIds:
        """The words and their ids. They are built on first use, so that checking a job compiles no kernel."""
        return self._ids if isinstance(self._ids, WordIds) else WordIds.of(self._ids)

    @cached_property
    def _index(self) -> tuple[Text, Int64s, Int64s]:
        """A hash table in flat arrays. Arrow's own would be built anew for every batch."""
        words, ids = self.entries
        if self._conventions == "rec":
            words = as_text(words, self._conventions)
        size = 2 * len(words) + 1
        buckets = words.map(kernels.hash_into_buckets, size)
        order = np.argsort(buckets, kind="stable")
        bucket_offsets = offsets_of(np.bincount(buckets, minlength=size))
        # A word that is not found has index -1.
        return words[order], bucket_offsets, np.append(ids[order], self.unknown)


def not_fitted(option: str) -> RecError:
    return RecError(
        f"its {option} must be fitted on the training data first",
        remedy=f"`rec run` fits it, and saves it with the model. Elsewhere, give the {option} in full.",
    )


class UnfittedVocabulary(Bucketizer):
    """Stands in for a vocabulary that is yet to be counted, so that a job can be checked."""

    takes_text = True
    rows = FIRST_WORD_ROW

    def __call__(self, values: Values) -> Int64s:
        raise not_fitted("vocabulary")


class UnfittedBoundaries(Bucketizer):
    """Stands in for quantiles that are yet to be found."""

    takes_numbers = True

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __call__(self, values: Values) -> Int64s:
        raise not_fitted("boundaries")
