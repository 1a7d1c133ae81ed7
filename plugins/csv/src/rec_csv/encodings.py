"""A file's text as UTF-8. Its byte-order mark or the job declares any other encoding."""

import codecs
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

# Bytes that cannot be decoded become one that is not UTF-8, so that the row which holds them is refused.
codecs.register_error("rec_csv", lambda error: ("\udcff", error.end))


def checked_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding. Use one such as utf-8, cp1252 or gbk") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def encoding_of(head: bytes, declared: str | None) -> str:
    """A file's own mark comes first, since `declared` speaks for all the files of a source."""
    return next((name for mark, name in _BY_MARK.items() if head.startswith(mark)), declared or UTF8)


class Transcoded:
    """Reads a stream in another encoding as UTF-8."""

    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder(encoding)("rec_csv")
        self._ready = bytearray()

    def read(self, size: int) -> bytes:
        while len(self._ready) < size:
            stored = self._stream.read(_CHUNK_BYTES)
            self._ready += self._decoder.decode(stored, final=not stored).encode(UTF8, "surrogateescape")
            if not stored:
                break
        text = bytes(self._ready[:size])
        del self._ready[:size]
        return text
