"""How a file stores its text (compression and encoding), and how it spells its rows."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, cast

import pyarrow as pa

from rec import DataFile, RecError

UTF8 = "utf-8"

_BY_MARK = {
    codecs.BOM_UTF8: UTF8,
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CHUNK_BYTES = 1 << 16
_NOT_FOR_FILES = {"idna", "punycode", "unicode-escape", "raw-unicode-escape"}


def _invalid_byte(error: Any) -> tuple[str | bytes, int]:
    """Replace what cannot be transcoded with a byte that is not UTF-8, so that its row is refused."""
    return "\udcff" if isinstance(error, UnicodeDecodeError) else b"\xff" * (
        error.end - error.start
    ), error.end


codecs.register_error("rec_csv", _invalid_byte)


def checked_encoding(name: str) -> str:
    with suppress(LookupError, ValueError):
        "".encode(name)  # This refuses codecs that are not for text, such as base64.
        if (known := codecs.lookup(name).name) not in _NOT_FOR_FILES:
            return known.removesuffix("-sig")
    raise ValueError(f"{name!r} is not an encoding of text files. Use one such as utf-8, cp1252 or gbk")


def encoding_of(head: bytes, declared: str | None) -> str:
    """A file's byte-order mark wins, since `declared` applies to all the files of a source."""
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
            self._ready += self._decoder.decode(stored, final=not stored).encode(UTF8, "rec_csv")
            if not stored:
                break
        text = bytes(self._ready[:size])
        del self._ready[:size]
        return text


HEAD_BYTES = 1 << 18
STAND_IN = 0x1F
"""The delimiter of text that is respelt for Arrow, whose delimiter must be one byte."""
LIKELY_DELIMITERS = ("\x01", "\t", "::", ",", ";", "|")

# A name does not tell the compression: browsers and pipelines often add or remove it without renaming.
_CODEC_BY_MAGIC = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"BZh\d(1AY|\x17rE)": "bz2"}
_OTHER_FORMATS = {
    b"PAR1": "Parquet",
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\xfd7zXZ": "xz-compressed",
    b"\x04\x22\x4d\x18": "lz4-compressed",
}


class Storage(NamedTuple):
    compression: str | None
    encoding: str

    @property
    def can_seek(self) -> bool:
        """Whether offsets in the text are those in the file."""
        return self.compression is None and self.encoding == UTF8

    @contextmanager
    def open(self, file: DataFile) -> Iterator[BinaryIO]:
        with file.open() as stored, self.text_of(stored) as stream:
            yield stream

    @contextmanager
    def text_of(self, stored: BinaryIO) -> Iterator[BinaryIO]:
        """The text, as UTF-8."""
        if self.compression:
            stored = pa.CompressedInputStream(pa.PythonFile(stored, mode="r"), self.compression)
        with stored:
            yield stored if self.encoding == UTF8 else cast(BinaryIO, Transcoded(stored, self.encoding))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool
    trim_spaces: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether Arrow can parse it as it stands."""
        return len(self.delimiter) == 1 and not self.trim_spaces


def checked_delimiter(delimiter: str) -> str:
    delimiter = delimiter.replace(r"\t", "\t")
    if not delimiter or not delimiter.isascii() or set(delimiter) & set('"\r\n\0'):
        raise ValueError("a delimiter is ASCII text without a quote or a line break")
    return delimiter


def default_delimiter(uri: str, type_name: str) -> str:
    return "\t" if type_name == "tsv" or re.search(r"\.tsv(\.\w+)?/?$", uri, re.IGNORECASE) else ","


def detect_storage(file: DataFile, encoding: str | None) -> Storage:
    with file.open() as stream:
        magic = stream.read(8)
    compression = next((codec for mark, codec in _CODEC_BY_MAGIC.items() if re.match(mark, magic)), None)
    with Storage(compression, UTF8).open(file) as stream:
        head = stream.read(HEAD_BYTES)
    remedy = "Save it as CSV (plain, gzip, zstd or bz2), or name its reader with `type`."
    for mark, name in _OTHER_FORMATS.items():
        if head.startswith(mark) and not head[len(mark) : len(mark) + 1].decode("latin-1").isalnum():
            raise RecError(f"the file is {name}, not CSV", where=file.uri, remedy=remedy)
    found = encoding_of(head, encoding)
    if found in ("utf-16", "utf-32"):
        remedy = f"Set `encoding: {found}-le`, which is usual on Windows, or `encoding: {found}-be`."
        raise RecError("the file has no byte-order mark", where=f"{file.uri}, line 1", remedy=remedy)
    if not encoding and found == UTF8 and head[:64].count(0) > 2:
        remedy = f"If it is text, name its encoding, such as `encoding: utf-16-le`. {remedy}"
        raise RecError("line 1 is not text in UTF-8", where=file.uri, remedy=remedy)
    return Storage(compression, found)


def delimiter_remedy(cells: Sequence[str], delimiter: str) -> str:
    """Names the option to set if the `cells` of a row seem to have been cut at the wrong character."""
    likeliest = max((each for each in LIKELY_DELIMITERS if each != delimiter), key=" ".join(cells).count)
    if " ".join(cells).count(likeliest) < len(cells):
        return ""
    spelt = likeliest.encode("unicode_escape").decode()
    return f'If {likeliest!r} separates the columns, say so: `{{uri: ..., delimiter: "{spelt}"}}`.'
