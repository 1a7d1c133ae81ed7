"""The options that choose a feature's bucketizer and normalizer."""

from collections import Counter
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    Field,
    FiniteFloat,
    PositiveInt,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from rec.config.base import Asset, Config
from rec.features.bucketizers import (
    DEFAULT_ROW,
    UNKNOWN_ROW,
    Boundaries,
    Bucketizer,
    Hash,
    HashName,
    Identity,
    UnfittedBoundaries,
    UnfittedVocabulary,
    Vocabulary,
    WordIds,
)
from rec.features.config import PAD, FeatureConfig, TableSize, Word
from rec.features.normalizers import Normalizer, parse_normalizer
from rec.features.spec import ZCH_HASH_SIZE, ZchConfig
from rec.features.vocab_file import read_vocab_file

TEXT_BUCKETIZERS = ("hash_bucket_size", "zch", "vocab_list", "vocab_dict", "vocab_file", "vocab")
"""The options whose ids follow from a value's text."""

Row = Annotated[int, Field(ge=0, lt=2**63 - 1)]


class VocabConfig(Config):
    """A vocabulary of the training data's values, the most frequent first."""

    min_count: PositiveInt = 1
    """How often a value must occur to get its own row of the embedding table."""
    max_size: PositiveInt | None = None
    """The most values that get their own row. The table has two more rows, one for the default value and one
    for unknown values."""


class QuantilesConfig(Config):
    """Boundaries that share the training data's values evenly among buckets."""

    quantiles: int = Field(ge=2, le=10_000)
    """The number of buckets, and of rows in the table."""


class IdOptions(FeatureConfig):
    """The options of a feature whose values are ids or categories."""

    spare_vocab_rows: ClassVar[int] = 0
    """Rows that the type adds after a `vocab_list` that starts at row 2."""

    hash_bucket_size: TableSize | None = None
    """Hash each value into a table of this many rows."""
    hash: HashName = "std"
    """The hash function for `hash_bucket_size` and `zch`: that of libstdc++, or FarmHash's Fingerprint64."""
    num_buckets: TableSize | None = None
    """Use each value directly as a row number, in a table of this many rows."""
    vocab_list: Annotated[list[Word], Field(min_length=1)] | None = None
    """The known values. They start at row 2, after the default and the unknown value, or at row 0 when
    `default_bucketize_value` is set."""
    vocab_dict: Annotated[dict[Word, Row], Field(min_length=1)] | None = None
    """The row of each known value. Rows 0 and 1 are those of the default and the unknown value, unless
    `default_bucketize_value` is set."""
    vocab_file: Asset | None = None
    """A file of the known values, as lines of `word` or of `word id`. It needs `default_bucketize_value`."""
    vocab: VocabConfig | None = None
    """Learn the known values from the training data."""
    zch: ZchConfig | None = None
    """Use zero-collision hashing: each value gets its own row, and a full table evicts values to make
    room."""

    @field_validator("vocab_list")
    @classmethod
    def _check_distinct(cls, words: list[str] | None) -> list[str] | None:
        if repeated := [word for word, count in Counter(words).items() if count > 1]:
            raise ValueError(f"{repeated[0]!r} is listed twice")
        return words

    @field_validator("vocab_dict", mode="wrap")
    @classmethod
    def _check_distinct_keys(cls, given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if (ids := handler(given)) and len(ids) < len(given):
            raise ValueError("two of its keys are the same value, as 42 and 42.0 are")
        return ids

    @model_validator(mode="after")
    def _check_id_options(self) -> Self:
        if self.hash != "std" and not (self.hash_bucket_size or self.zch):
            raise ValueError("hash has no effect without hash_bucket_size or zch")
        return self

    @property
    def has_text_bucketizer(self) -> bool:
        """Unlike `bucketizers`, this builds nothing and reads no file."""
        return any(getattr(self, option) for option in TEXT_BUCKETIZERS)

    @property
    def default(self) -> str:
        """`PAD` replaces an implicit `0`. Under pyfg's conventions it does so only in a fitted vocabulary."""
        if self.conventions == "pyfg":
            is_pad = (
                self.vocab is not None
                and self.default_value == type(self).model_fields["default_value"].default
            )
        else:
            is_pad = self.has_text_bucketizer and self.keeps_missing
        return PAD if is_pad and super().default else super().default

    def bucketizers(self) -> dict[str, Bucketizer]:
        found = super().bucketizers()
        if self.hash_bucket_size:
            found["hash_bucket_size"] = Hash(self.hash_bucket_size, self.hash, conventions=self.conventions)
        if self.zch:
            found["zch"] = Hash(
                self.zch.zch_size, self.hash, buckets=ZCH_HASH_SIZE, conventions=self.conventions
            )
        if self.num_buckets:
            found["num_buckets"] = Identity(self.num_buckets, conventions=self.conventions)
        if self.vocab_list:
            found["vocab_list"] = self._listed(self.vocab_list)
        if self.vocab_dict:
            found["vocab_dict"] = self._mapped(self.vocab_dict)
        if self.vocab_file:
            found["vocab_file"] = self._filed(self.vocab_file)
        if self.vocab:
            if self.default_bucketize_value is not None:
                raise ValueError("vocab gives unknown values row 1, so it takes no default_bucketize_value")
            found["vocab"] = UnfittedVocabulary()
        return found

    def _listed(self, words: list[str]) -> Vocabulary:
        spare = 0
        if (unknown := self.default_bucketize_value) is None:
            words, unknown, spare = [self.default, "<OOV>", *words], UNKNOWN_ROW, self.spare_vocab_rows
        ids = {word: row for row, word in enumerate(words)}
        return self._vocabulary(ids, unknown, len(words) + spare, self.default_bucketize_value is not None)

    def _mapped(self, ids: dict[str, int]) -> Vocabulary:
        last = max(ids.values())
        if (unknown := self.default_bucketize_value) is None:
            ids, unknown = ids | {self.default: DEFAULT_ROW}, UNKNOWN_ROW
        return self._vocabulary(ids, unknown, max(last, unknown) + 1, unknown in ids.values())

    def _filed(self, location: str) -> Vocabulary:
        if (unknown := self.default_bucketize_value) is None:
            raise ValueError("vocab_file needs default_bucketize_value, the row for unknown values")
        entries = read_vocab_file(location)
        rows = max(int(entries.ids.max()), unknown) + 1
        return self._vocabulary(entries, unknown, rows, unknown in entries.ids)

    def _vocabulary(
        self, ids: dict[str, int] | WordIds, unknown: int, rows: int, is_shared: bool
    ) -> Vocabulary:
        return Vocabulary(
            ids, unknown=unknown, rows=rows, shares_unknown_row=is_shared, conventions=self.conventions
        )


class NumberOptions(FeatureConfig):
    """The options of a feature whose values are quantities."""

    default_value: Word = "0"
    """The value to use for an empty cell: a vector, or one number to repeat. It is not normalized. If it is
    not set, the model can tell a missing number from 0."""
    normalizer: str | None = None
    """Rescales each number, as in `method=zscore,mean=0,standard_deviation=1`. If you give no constants,
    `zscore` and `minmax` learn them from the training data. By default, a dense feature is scaled
    automatically if its training values go beyond ±1,000. `none` turns that off."""
    boundaries: Annotated[list[FiniteFloat], Field(min_length=1)] | QuantilesConfig | None = None
    """Ascending thresholds that turn a number into an id, which is the count of thresholds at or below the
    number. `{quantiles: N}` learns them from the training data."""

    @field_validator("normalizer")
    @classmethod
    def _check_normalizer(cls, text: str | None) -> str | None:
        if text and text != "none":
            parse_normalizer(text)
        return text

    @field_validator("boundaries")
    @classmethod
    def _check_ascending(cls, boundaries: Any) -> Any:
        for low, high in pairwise(boundaries if isinstance(boundaries, list) else ()):
            if high < low:
                raise ValueError(f"boundaries must ascend, but {high} follows {low}")
        return boundaries

    def bucketizers(self) -> dict[str, Bucketizer]:
        found = super().bucketizers()
        if isinstance(self.boundaries, QuantilesConfig):
            found["boundaries"] = UnfittedBoundaries(self.boundaries.quantiles)
        elif self.boundaries:
            found["boundaries"] = Boundaries(self.boundaries)
        return found

    def make_normalizer(self) -> Normalizer | None:
        return parse_normalizer(self.normalizer) if self.normalizer and self.normalizer != "none" else None
