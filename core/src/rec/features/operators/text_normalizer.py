"""Cleans text before it is tokenized."""

from functools import cache
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, PositiveInt, model_validator

from rec.columns.text import Text
from rec.config.base import Asset, Config
from rec.errors import RecError
from rec.features.operators.tokenizers import import_extra
from rec.features.vocab_file import read_asset
from rec.runtime.secrets import without_credentials

Step = Literal[
    "TEXT_SBC2DBC",
    "TEXT_CHT2CHS",
    "TEXT_LOWER2UPPER",
    "TEXT_UPPER2LOWER",
    "TEXT_FILTER",
    "TEXT_REMOVE_SPACE",
    "TEXT_SPLITCHRS",
]

_SYMBOL = r"[\p{P}\p{S}]"
_SPACE = r"[\s\p{Z}]"
_NEWLINE = pa.scalar("\n", pa.large_string())


class TextNormalizerConfig(Config):
    """What is done to text before it is tokenized."""

    norm_options: Annotated[list[Step], Field(min_length=1)] = [
        "TEXT_SBC2DBC",
        "TEXT_CHT2CHS",
        "TEXT_LOWER2UPPER",
        "TEXT_FILTER",
    ]
    """The steps, which always run in this order: full-width forms to ASCII, traditional Chinese to
    simplified, upper or lower case, dropping symbols, dropping spaces, and spacing out Chinese characters."""
    max_length: PositiveInt | None = None
    """Text that is longer than this many characters is not normalized."""
    stop_char_file: Asset | None = None
    """A UTF-8 file of the characters that `TEXT_FILTER` drops. By default, all punctuation and symbols."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if {"TEXT_LOWER2UPPER", "TEXT_UPPER2LOWER"} <= set(self.norm_options):
            raise ValueError("set only one of TEXT_LOWER2UPPER and TEXT_UPPER2LOWER")
        if self.stop_char_file and "TEXT_FILTER" not in self.norm_options:
            raise ValueError("stop_char_file has no effect without TEXT_FILTER")
        return self


class TextNormalizer:
    """Takes and gives an array of large strings with no nulls."""

    def __init__(self, config: TextNormalizerConfig) -> None:
        self._steps = set(config.norm_options)
        self._max_length = config.max_length
        self._stop_pattern = _stop_pattern(config.stop_char_file) if config.stop_char_file else _SYMBOL
        if "TEXT_CHT2CHS" in self._steps:
            _simplifier()  # A missing package is reported before any data is read.

    def __call__(self, original: pa.Array) -> pa.Array:
        text, steps = original, self._steps
        if "TEXT_SBC2DBC" in steps:
            text = _half_width(text)
        if "TEXT_CHT2CHS" in steps:
            text = _simplified(text)
        if "TEXT_LOWER2UPPER" in steps:
            text = pc.utf8_upper(text)
        if "TEXT_UPPER2LOWER" in steps:
            text = pc.utf8_lower(text)
        if "TEXT_FILTER" in steps:
            text = pc.replace_substring_regex(text, self._stop_pattern, "")
        if "TEXT_REMOVE_SPACE" in steps:
            text = pc.replace_substring_regex(text, _SPACE, "")
        if "TEXT_SPLITCHRS" in steps:
            text = pc.replace_substring_regex(text, r"\p{Han}", r" \0 ")
            text = pc.ascii_trim(pc.replace_substring_regex(text, " {2,}", " "), " ")
        if self._max_length:
            text = pc.if_else(pc.greater(pc.utf8_length(original), self._max_length), original, text)
        return text


def _stop_pattern(location: str) -> str:
    where = f"stop_char_file {without_credentials(location)}"
    try:
        characters = set(read_asset(location).decode("utf-8-sig")) - set("\r\n")
    except RecError as error:
        raise error.within(where) from None
    except UnicodeDecodeError:
        raise RecError("it is not UTF-8 text", where=where) from None
    if not characters:
        raise RecError("it lists no character", where=where)
    return "[" + "".join(rf"\x{{{ord(character):x}}}" for character in sorted(characters)) + "]"


def _half_width(strings: pa.Array) -> pa.Array:
    """U+FF01 to U+FF5E become ASCII, and U+3000 a space. Each shrinks from three bytes to one."""
    text = Text.from_arrow(strings)
    starts = np.flatnonzero((text.data == 0xEF) | (text.data == 0xE3))
    first, second, third = (text.data[starts + byte].astype(np.int32) for byte in range(3))
    points = (first & 0x0F) << 12 | (second & 0x3F) << 6 | third & 0x3F
    is_wide = (points == 0x3000) | ((points >= 0xFF01) & (points <= 0xFF5E))
    starts, points = starts[is_wide], points[is_wide]
    if not len(starts):
        return strings
    data = text.data.copy()
    data[starts] = np.where(points == 0x3000, ord(" "), points - 0xFEE0)
    data = np.delete(data, np.concatenate([starts + 1, starts + 2]))
    offsets = np.append(0, text.ends - 2 * np.searchsorted(starts, text.ends))
    return pa.LargeStringArray.from_buffers(len(text), pa.py_buffer(offsets), pa.py_buffer(data))


def _simplified(text: pa.Array) -> pa.Array:
    """Converts all the lines of all the strings in one call. No phrase spans a line break."""
    if pc.all(pc.string_is_ascii(text)).as_py() is not False:
        return text
    lines = pc.split_pattern(text, "\n")
    converted = _simplifier().convert("\n".join(lines.flatten().to_pylist())).split("\n")
    return pc.binary_join(pa.ListArray.from_arrays(lines.offsets, pa.array(converted, text.type)), _NEWLINE)


@cache
def _simplifier() -> Any:
    return import_extra("opencc", needed_by="TEXT_CHT2CHS").OpenCC("t2s")
