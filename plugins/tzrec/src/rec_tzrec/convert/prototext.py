"""Protobuf's text format, read without a schema. No error repeats a value, which may be a credential."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rec import RecError

MAX_DEPTH = 64

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
      | (?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
      | (?P<word>(?:-[ \t]*|\+)?[\w.]+(?:(?<=[\d.][eE])[-+]\w+)?)
      | (?P<mark>[{}<>\[\]:,;])""",
    re.VERBOSE | re.ASCII,
)
_KEY = re.compile(r"[A-Za-z_]\w*")
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|[xX]([\da-fA-F]{1,2})|u([\da-fA-F]{4})|U([\da-fA-F]{8})|(.))")
_LETTERS = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_CLOSERS = {"{": "}", "<": ">"}


class Scalar(NamedTuple):
    """A string, or else a number or a name as it was written."""

    text: str
    is_quoted: bool


@dataclass
class Field:
    """One value of a key. A list gives a field for each of its items."""

    key: str
    value: "Scalar | list[Field]"
    line: int
    is_read: bool = False


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def parse(text: str, source: str) -> list[Field]:
    """The fields of the outermost message. `source` names the text in errors."""
    return _Parser(text, source).fields(None, 0)


class _Parser:
    def __init__(self, text: str, source: str) -> None:
        self.source = source
        self.tokens = self._scan(text)
        self.next = next(self.tokens)

    def fields(self, opener: _Token | None, depth: int) -> list[Field]:
        if depth > MAX_DEPTH:
            raise self._error(f"blocks are nested more than {MAX_DEPTH} deep", self.next.line)
        fields: list[Field] = []
        while not self._accept(_CLOSERS[opener.text] if opener else "end"):
            key = self._take()
            if opener and key.kind == "end":
                raise self._error(f"this {opener.text} is never closed", opener.line)
            if key.kind != "word" or not _KEY.fullmatch(key.text):
                raise self._unexpected(key, "a key")
            fields += self._values(key, depth)
            _ = self._accept(",") or self._accept(";")
        return fields

    def _values(self, key: _Token, depth: int) -> Iterator[Field]:
        if not self._accept(":") and self.next.kind not in ("[", *_CLOSERS):
            raise self._unexpected(self.next, "a colon or a block after the key")
        if not self._accept("["):
            yield Field(key.text, self._value(depth), key.line)
            return
        while not self._accept("]"):
            line = self.next.line if self.next.kind in _CLOSERS else key.line
            yield Field(key.text, self._value(depth), line)
            if not self._accept(",") and self.next.kind != "]":
                raise self._unexpected(self.next, f"a comma, or the end of the list of line {key.line}")

    def _value(self, depth: int) -> Scalar | list[Field]:
        token = self._take()
        if token.kind in _CLOSERS:
            return self.fields(token, depth + 1)
        if token.kind == "word":
            return Scalar("".join(token.text.split()), is_quoted=False)
        if token.kind != "string":
            raise self._unexpected(token, "a value")
        parts = [token]
        while self.next.kind == "string":
            parts.append(self._take())
        try:
            content = b"".join(_ESCAPE.sub(_unescape, part.text[1:-1].encode()) for part in parts)
            return Scalar(content.decode(), is_quoted=True)
        except ValueError:
            raise self._error("this string's escapes do not give UTF-8 text", token.line) from None

    def _take(self) -> _Token:
        token, self.next = self.next, next(self.tokens, self.next)
        return token

    def _accept(self, kind: str) -> bool:
        return self.next.kind == kind and bool(self._take())

    def _scan(self, text: str) -> Iterator[_Token]:
        position, line = 0, 1
        while position < len(text):
            if not (match := _TOKEN.match(text, position)):
                stray = text[position]
                what = "this string is not closed" if stray in "'\"" else f"{stray!r} cannot stand here"
                raise self._error(what, line)
            if match.lastgroup != "space":
                yield _Token(match["mark"] or str(match.lastgroup), match[0], line)
            position, line = match.end(), line + match[0].count("\n")
        yield _Token("end", "", line)

    def _unexpected(self, token: _Token, wanted: str) -> RecError:
        found = {"end": "the end", "string": "a string", "word": "a bare value"}.get(token.kind, token.text)
        return self._error(f"expected {wanted}, but found {found}", token.line)

    def _error(self, what: str, line: int) -> RecError:
        remedy = 'A config is protobuf text: key: "value", and key { ... } for a block.'
        return RecError(what, where=f"{self.source}:{line}", remedy=remedy)


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, short, long, letter = match.groups()
    if octal or hexadecimal:
        return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])
    if short or long:
        return chr(min(int(short or long, 16), 0x110000)).encode()
    # As in protobuf's Python reader, the `\.` of a regular expression keeps its backslash.
    return bytes([_LETTERS[letter[0]]]) if letter[0] in _LETTERS else match[0]
