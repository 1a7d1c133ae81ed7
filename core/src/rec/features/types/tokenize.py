"""Free text, as the ids of its tokens."""

from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import model_validator

from rec.columns.limits import MAX_VALUES_PER_CELL, check_size
from rec.columns.ragged import Ragged, sum_runs
from rec.columns.text import Int64s, Text
from rec.columns.values import Values, as_text
from rec.config.base import Asset
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.bucketizers import Identity
from rec.features.config import Input, OneInputOptions
from rec.features.operators.text_normalizer import TextNormalizer, TextNormalizerConfig
from rec.features.operators.tokenizers import HuggingFace, SentencePiece, Tokenizer
from rec.features.vocab_file import read_asset
from rec.runtime.secrets import without_credentials


class TokenizeConfig(OneInputOptions):
    """The options of a `tokenize` feature."""

    vocab_file: Asset
    """The tokenizer's file."""
    tokenizer_type: Literal["bpe", "sentencepiece"] = "bpe"
    """`bpe` reads a Hugging Face `tokenizer.json`, whatever its model. `sentencepiece` reads a `.model`
    file."""
    text_normalizer: TextNormalizerConfig | None = None
    """Cleans the text first."""
    tokens_as_sequence: bool = False
    """Makes the feature a sequence with one item for each token. `sequence_length` limits how many are
    kept."""
    default_value: str = ""
    """The text to use for a cell with no tokens. It is tokenized but not normalized."""

    @model_validator(mode="after")
    def _check_sequence(self) -> Self:
        if self.tokens_as_sequence and self.value_dim not in (None, 1):
            raise ValueError(
                "with tokens_as_sequence an item is one token: set sequence_length, not value_dim"
            )
        return self

    @property
    def default(self) -> str:
        return super().default or ("0" if self.tokens_as_sequence else "")

    def _check_dense(self) -> None:
        """Its table comes from the tokenizer."""


class TokenizeFeature(BaseFeature):
    """Splits text into tokens, each of which selects a row of an embedding table."""

    Config = TokenizeConfig
    config: TokenizeConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        cleaning = self.config.text_normalizer
        if self.config.tokens_as_sequence and self.config.group:
            raise RecError("tokens_as_sequence makes a sequence of its own, so it cannot be in a group")
        self._tokenizer = self._load_tokenizer()
        self._clean = TextNormalizer(cleaning) if cleaning else None
        self.bucketizer = Identity(self._tokenizer.rows)
        self.items_from_values = self.config.tokens_as_sequence

    def _load_tokenizer(self) -> Tokenizer:
        config = self.config
        kind = HuggingFace if config.tokenizer_type == "bpe" else SentencePiece
        try:
            tokenizer = kind(read_asset(config.vocab_file))
        except RecError as error:
            raise error.within(f"vocab_file {without_credentials(config.vocab_file)}") from None
        if (config.default_bucketize_value or 0) >= tokenizer.rows:
            raise RecError(f"default_bucketize_value must be below the table's {tokenizer.rows} rows")
        return tokenizer

    @property
    def inputs(self) -> list[Input]:
        return [self.config.input]

    @property
    def value_dim(self) -> int:
        return 1 if self.items_from_values else super().value_dim

    @property
    def keeps_missing(self) -> bool:
        """It overrides `default_cell` only to tokenize the job's default, and has none of its own."""
        return self.config.keeps_missing

    @property
    def spare_row(self) -> int | None:
        """The row for an empty item in a sequence of texts, which no token has."""
        return None if self.conventions == "pyfg" else self._tokenizer.rows

    def default_cell(self) -> Values:
        texts = [text for text in self.config.default.split(self.config.separator) if text]
        ids = self._encode(texts).values
        if self.config.default_value and not len(ids):
            raise RecError(f"{self.config.default_value!r} has no tokens")
        # An item always has a value, even if the tokenizer knows no "0".
        return np.zeros(1, np.int64) if self.spec.is_sequence and not len(ids) else ids

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        cells = inputs[0]
        text = cells.values if isinstance(cells.values, Text) else as_text(cells.values)
        distinct = text.to_arrow().dictionary_encode()  # Titles and queries repeat within a batch.
        try:
            strings = distinct.dictionary.cast(pa.large_string())
        except pa.ArrowInvalid:
            raise RecError("its text is not UTF-8", remedy="Convert the column to UTF-8.") from None
        longest = pc.max(pc.binary_length(strings)).as_py() or 0
        check_size(longest, MAX_VALUES_PER_CELL, "bytes to tokenize in one text")
        if self._clean:
            strings = self._clean(strings)
        limit = self.config.sequence_length if self.items_from_values else self.value_dim
        tokens = self._encode(strings.to_pylist()).head(limit).take(np.asarray(distinct.indices, np.int64))
        return Ragged(tokens.values, sum_runs(tokens.lengths, cells.lengths))

    def _encode(self, texts: list[str]) -> Ragged[Int64s]:
        ids = pa.array(self._tokenizer.encode(texts) if texts else [], pa.list_(pa.int64()))
        return Ragged(np.asarray(ids.values), np.asarray(ids.value_lengths()))
