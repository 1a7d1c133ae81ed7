"""Reads the files that features name in their options, such as vocabularies."""

import codecs

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec.columns.text import Text
from rec.columns.values import as_integers, as_text, show
from rec.errors import RecError
from rec.features.bucketizers import WordIds
from rec.runtime.secrets import without_credentials
from rec.runtime.stores.drivers import store_of

_WORD_AND_ID = r"^(?P<word>.*?)[ \t]+(?P<id>\d{1,18})[ \t]*$"


def read_vocab_file(location: str) -> WordIds:
    """The first line that is not blank tells which of the two forms the file has."""
    try:
        return _parse(_lines(location))
    except RecError as error:
        raise error.within(f"vocab_file {without_credentials(location)}") from None


def _lines(location: str) -> pa.Array:
    content = read_asset(location).removeprefix(codecs.BOM_UTF8)
    try:
        whole = pa.array([content.removesuffix(b"\n")], pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        raise RecError("it is not UTF-8 text") from None
    return pc.ascii_rtrim(pc.split_pattern(whole, "\n").flatten(), "\r")


def _parse(lines: pa.Array) -> WordIds:
    line_indices = np.flatnonzero(np.asarray(pc.binary_length(lines)))
    if not len(line_indices):
        raise RecError("it has no words")
    lines = lines.take(line_indices)
    written, ids = lines, line_indices
    if pc.match_substring_regex(lines[0], _WORD_AND_ID).as_py():
        pairs = pc.extract_regex(lines, _WORD_AND_ID)
        if (bare := pc.index(pairs.is_null(), True).as_py()) >= 0:
            raise RecError(
                f"{show(Text.from_arrow(lines), bare)} has no id, though the first line has one",
                where=f"line {line_indices[bare] + 1}",
                remedy="Write every line as `word id`.",
            )
        written, ids = pairs.field("word"), as_integers(Text.from_arrow(pairs.field("id")))
    words = as_text(Text.from_arrow(written))
    # Codes are given in order of first appearance, so the first that lags is a repeat.
    repeats = np.asarray(words.to_arrow().dictionary_encode().indices) != np.arange(len(words))
    if repeats.any():
        first = repeats.argmax()
        raise RecError(f"{show(words, first)} is listed twice", where=f"line {line_indices[first] + 1}")
    return WordIds(words, ids)


def read_asset(location: str) -> bytes:
    """The whole file. The caller adds the option's name to an error."""
    try:
        filesystem, path = store_of(location)
        content: bytes = filesystem.cat_file(path)
    except (OSError, ImportError, ValueError) as error:
        # A driver's own message may quote a credential.
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise RecError(f"it cannot be read ({reason})") from None
    return content
