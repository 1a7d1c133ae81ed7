"""The options that choose a feature's bucketizer and normalizer."""

from collections import Counter
from itertools import pairwise
from typing import Annotated

from pydantic import Field, FiniteFloat, field_validator

from rec.features.bucketizers import Boundaries, Bucketizer, Hash, Identity, Vocabulary
from rec.features.config import FeatureConfig, Rows, Word
from rec.features.normalizers import Normalizer, parse_normalizer
from rec.features.table_options import ZchConfig


class IdOptions(FeatureConfig):
    """For a feature whose values name things."""

    hash_bucket_size: Rows | None = None
    """Hash each value into a table of this many rows."""
    num_buckets: Rows | None = None
    """Take each value as a row of a table of this many."""
    vocab_list: Annotated[list[Word], Field(min_length=1)] | None = None
    """The known values. They start at row 2, after the default and the unknown value, or at row 0 when
    `default_bucketize_value` is set."""
    zch: ZchConfig | None = None
    """Give each value a row of its own, in a table that evicts when it is full."""

    @field_validator("vocab_list")
    @classmethod
    def _check_distinct(cls, words: list[str] | None) -> list[str] | None:
        if repeated := [word for word, count in Counter(words).items() if count > 1]:
            raise ValueError(f"{repeated[0]!r} is listed twice")
        return words

    def bucketizers(self) -> dict[str, Bucketizer]:
        found = super().bucketizers()
        if self.hash_bucket_size:
            found["hash_bucket_size"] = Hash(self.hash_bucket_size)
        if self.num_buckets:
            found["num_buckets"] = Identity(self.num_buckets)
        if words := self.vocab_list:
            if (unknown := self.default_bucketize_value) is None:
                words, unknown = [self.default, "<OOV>", *words], 1
            ids = {word: row for row, word in enumerate(words)}
            found["vocab_list"] = Vocabulary(ids, unknown=unknown, rows=len(words))
        return found


class NumberOptions(FeatureConfig):
    """For a feature whose values measure things."""

    default_value: Word = "0"
    """Stands in for an empty cell: a vector, or one number to repeat. It is not normalized."""
    normalizer: str | None = None
    """Rescales each number, as in `method=zscore,mean=0,standard_deviation=1`."""
    boundaries: Annotated[list[FiniteFloat], Field(min_length=1)] | None = None
    """Ascending cuts that turn each number into an id: how many of them it has reached."""

    @field_validator("normalizer")
    @classmethod
    def _check_normalizer(cls, text: str | None) -> str | None:
        if text:
            parse_normalizer(text)
        return text

    @field_validator("boundaries")
    @classmethod
    def _check_ascending(cls, boundaries: list[float] | None) -> list[float] | None:
        for low, high in pairwise(boundaries or ()):
            if high < low:
                raise ValueError(f"boundaries must ascend, but {high} follows {low}")
        return boundaries

    def bucketizers(self) -> dict[str, Bucketizer]:
        return super().bucketizers() | (
            {"boundaries": Boundaries(self.boundaries)} if self.boundaries else {}
        )

    def make_normalizer(self) -> Normalizer | None:
        return parse_normalizer(self.normalizer) if self.normalizer else None
