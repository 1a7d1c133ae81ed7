"""Which encoding a file is in, and its text as UTF-8."""

import codecs
import re
from typing import BinaryIO

UTF8 = "utf-8"

_BY_MARK = {
    codecs.BOM_UTF8: UTF8,
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CHUNK_BYTES = 1 << 16
_LEAST_CHINESE_CHARACTERS = 4
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_WESTERN_IN_UTF8 = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80[\x90-\xa6]")
_WESTERN = re.compile(
    r"""(?<![^\x00-\x7f])(?:
        (?<=[A-Za-z])[ß-ÿœšž]{1,3} | [ß-ÿœšž]{1,2}(?=[a-z])    # Accents in a word,
      | (?<![a-z])[À-Ý][ß-ÿ]?(?=[A-Za-z]) | (?<=[A-Z])[À-Ý]{1,2}
      | [\u2019\u2013\u2014\u2026\u00b4\u00a0]                 # punctuation,
      | (?<![A-Za-z]). | .(?![A-Za-z])                         # or one sign that is not within a word.
    )(?![^\x00-\x7f])""",
    re.VERBOSE,
)
_WITHIN_WORD = re.compile(rb"[A-Za-z][\x80-\xff]{1,2}[a-z]|[\x80-\xff][a-z]{3}")

# Bytes that cannot be decoded become one that is not UTF-8, so that the row which holds them is refused.
codecs.register_error("rec_csv", lambda error: ("\udcff", error.end))


def checked_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding. Use one such as utf-8, cp1252 or gbk") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def detect_encoding(head: bytes, declared: str | None) -> str:
    """Where in doubt UTF-8, which refuses the first cell that is needed and is not so."""
    if declared not in (None, "utf-16", "utf-32"):
        return declared
    if marked := next((name for mark, name in _BY_MARK.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if declared or (max(even, odd) > len(head[:4096]) // 8 and max(even, odd) > 4 * min(even, odd)):
        return f"{declared or 'utf-16'}-{'be' if even > odd else 'le'}"
    if head.isascii() or _decoded(head, UTF8) is not None:
        return UTF8
    if 4 * len(_UTF8_SEQUENCE.findall(head)) > sum(map(len, re.findall(rb"[\x80-\xff]+", head))):
        return UTF8  # Damaged, or mixed with another.
    chinese, western = _decoded(head, "gb18030"), _decoded(head, "cp1252")
    if chinese is not None and _is_chinese(chinese):
        return "gb18030"
    if western is not None and _is_western(western) and (chinese is None or _WITHIN_WORD.search(head)):
        return "cp1252"
    return UTF8


def _decoded(head: bytes, encoding: str) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeDecodeError:
        return None


def _is_western(text: str) -> bool:
    return len(_WESTERN.findall(text)) >= 0.9 * len(re.findall(r"[^\x00-\x7f]+", text))


def _is_chinese(text: str) -> bool:
    """Most Chinese is punctuation and GB 2312's first level, whose last rows Korean and Japanese lack."""
    codes = [each.encode("gb18030") for each in set(text) if not each.isascii()]
    rows = [code[0] for code in codes if code[1] > 0xA0 and (0xA0 < code[0] < 0xA4 or 0xAF < code[0] < 0xD8)]
    return len(rows) >= max(_LEAST_CHINESE_CHARACTERS, 0.7 * len(codes)) and (
        sum(row >= 0xD0 for row in rows) >= 0.04 * len(rows)
    )


class Transcoded:
    """Reads a stream in another encoding as UTF-8."""

    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder(encoding)("rec_csv")
        self._may_hide_utf8 = encoding == "cp1252"
        self._ready = bytearray()

    def read(self, size: int) -> bytes:
        while len(self._ready) < size:
            stored = self._stream.read(_CHUNK_BYTES)
            if self._may_hide_utf8 and not stored.isascii():
                # Rows added in UTF-8 would decode, to nonsense. No character has this byte.
                stored = _WESTERN_IN_UTF8.sub(b"\x81", stored)
            self._ready += self._decoder.decode(stored, final=not stored).encode(UTF8, "surrogateescape")
            if not stored:
                break
        text = bytes(self._ready[:size])
        del self._ready[:size]
        return text
