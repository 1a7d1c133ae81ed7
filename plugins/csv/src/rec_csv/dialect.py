"""How a file spells its rows. All that is guessed about a file's form is guessed here."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, BinaryIO

import pyarrow as pa
from pydantic import AfterValidator

from rec import DataFile, RecError

_CODEC_BY_MAGIC = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"BZh\d(1AY|\x17rE)": "bz2"}
_OTHER_FORMATS = {
    b"PAR1": "Parquet",
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xfd7zXZ": "xz-compressed",
}
_LIKELY_DELIMITERS = ",\t;|\x01"


def _one_character(delimiter: str) -> str:
    delimiter = "\t" if delimiter == r"\t" else delimiter
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
        raise ValueError("a delimiter is one ASCII character, other than a quote or a line break")
    return delimiter


Delimiter = Annotated[str, AfterValidator(_one_character)]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool
    compression: str | None
    start: int
    """Where the rows begin in the decompressed bytes: past a byte order mark."""


def default_delimiter(uri: str, type_name: str) -> str:
    return "\t" if type_name == "tsv" or re.search(r"\.tsv(\.\w+)?/?$", uri, re.IGNORECASE) else ","


def detect(file: DataFile, delimiter: str, quoting: bool) -> Dialect:
    with file.open() as stream:
        magic = stream.read(8)
    compression = next((codec for mark, codec in _CODEC_BY_MAGIC.items() if re.match(mark, magic)), None)
    with open_bytes(file, compression) as stream:
        head = stream.read(64)
    for mark, name in _OTHER_FORMATS.items():
        if head.startswith(mark) and not head[len(mark) : len(mark) + 1].decode("latin-1").isalnum():
            remedy = "Save it as CSV (plain, gzip, zstd or bz2), or name its reader with `type`."
            raise RecError(f"the file is {name}, not CSV", where=file.uri, remedy=remedy)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head.count(0) > len(head) // 4:
        raise not_utf8(f"{file.uri}, line 1", "it looks like UTF-16")
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    return Dialect(delimiter, quoting, compression, start)


@contextmanager
def open_bytes(file: DataFile, compression: str | None) -> Iterator[BinaryIO]:
    """The file's text, as UTF-8."""
    with file.open() as stored, decompressed(stored, compression) as stream:
        yield stream


def decompressed(stored: BinaryIO, compression: str | None) -> BinaryIO:
    if compression is None:
        return stored
    stream: BinaryIO = pa.CompressedInputStream(pa.PythonFile(stored, mode="r"), compression)
    return stream


def not_utf8(where: str, detail: str) -> RecError:
    remedy = "Save the file as UTF-8, for example with `iconv -f ENCODING -t UTF-8`."
    return RecError(f"the text is not UTF-8: {detail}", where=where, remedy=remedy)


def delimiter_remedy(cells: Sequence[str], delimiter: str) -> str:
    """Names the option to set if the `cells` of a row seem to have been cut at the wrong character."""
    likeliest = max(_LIKELY_DELIMITERS.replace(delimiter, ""), key="".join(cells).count)
    if "".join(cells).count(likeliest) < len(cells):
        return ""
    spelt = likeliest.encode("unicode_escape").decode()
    return f'If {likeliest!r} separates the columns, say so: `{{uri: ..., delimiter: "{spelt}"}}`.'
