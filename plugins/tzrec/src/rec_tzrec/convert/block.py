"""A block of a config, which remembers the keys that were read so that the others can be listed."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rec import RecError
from rec_tzrec.convert.notes import Kind, Note
from rec_tzrec.convert.prototext import Field, Scalar

T = TypeVar("T")
Options = dict[str, Any]
"""A part of a job."""

_FLAGS = dict.fromkeys(["true", "True", "t", "1"], True) | dict.fromkeys(["false", "False", "f", "0"], False)


def _integer(text: str) -> int:
    return int(text, 8 if re.fullmatch(r"[-+]?0\d+", text) else 0)


def _number(text: str) -> float:
    is_whole = re.fullmatch(r"[-+]?\d{1,15}", text)
    return int(text) if is_whole else float(re.sub(r"(?<=[\d.])[fF]$", "", text))


_READERS: dict[type, tuple[Callable[[str], Any], str]] = {
    str: (str, "text"),
    int: (_integer, "a whole number"),
    float: (_number, "a number"),
    bool: (_FLAGS.__getitem__, "true or false"),
}


@dataclass(frozen=True)
class Block:
    """One that the config lacks has no line, is false, and gives every key's default."""

    fields: list[Field]
    source: str
    notes: list[Note]
    """Those of the whole config."""
    path: str = ""
    line: int | None = None

    def __bool__(self) -> bool:
        return self.line is not None

    def __contains__(self, key: str) -> bool:
        return any(field.key == key for field in self.fields)

    def all(self, key: str, kind: type[T]) -> list[T]:
        """The values of a repeated key."""
        return [self._read(field, kind) for field in self._take(key)]

    def find(self, key: str, kind: type[T]) -> T | None:
        """The value of a key. As in protobuf, the last counts."""
        fields = self._take(key)
        for field in fields[:-1]:
            self.notes.append(Note(Kind.RUNTIME, self.name(key), "a later value replaces it", field.line))
        return self._read(fields[-1], kind) if fields else None

    def get(self, key: str, default: T) -> T:
        value = self.find(key, type(default))
        return default if value is None else value

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.find(key, kind)) is None:
            raise self.error(key, "this key is missing", "Add it.")
        return value

    def choice(self, key: str, meanings: Mapping[str, T], default: str) -> T:
        """What the value of an enum stands for."""
        if (name := self.get(key, default)) not in meanings:
            raise self.error(key, "rec has nothing for this value", f"Choose from: {', '.join(meanings)}.")
        return meanings[name]

    def given(self, kinds: Mapping[str, type]) -> Options:
        """Those of these keys that are set, for options that rec knows by the same name."""
        return present({key: self.find(key, kind) for key, kind in kinds.items()})

    def blocks(self, key: str) -> list["Block"]:
        """The blocks of a repeated key."""
        found = []
        for field in self._take(key):
            if isinstance(field.value, Scalar):
                raise self._error(key, field.line, "this should be a block", f"Write {key} {{ ... }}.")
            found.append(replace(self, fields=field.value, path=self.name(key), line=field.line))
        return found

    def block(self, key: str) -> "Block":
        """The block of a key. As in protobuf, several are merged."""
        parts = self.blocks(key)
        fields = [field for part in parts for field in part.fields]
        return replace(self, fields=fields, path=self.name(key), line=parts[0].line if parts else None)

    def which(self, keys: Collection[str]) -> str | None:
        """The one of these alternatives that is set."""
        found = list(dict.fromkeys(field.key for field in self.fields if field.key in keys))
        if len(found) > 1:
            raise self.error(found[1], f"{found[0]} is set too", "Keep one of them.")
        return found[0] if found else None

    def note(self, kind: Kind, key: str, reason: str) -> None:
        """Say something of a key, whether it is set or not."""
        lines = [field.line for field in self.fields if field.key == key] or [0]
        self.notes.extend(Note(kind, self.name(key), reason, line or None) for line in lines)

    def leave(self, kind: Kind, key: str, reason: str) -> None:
        """List a key as left behind, with all that is in it, if it is set."""
        if key in self:
            self.note(kind, key, reason)
            _mark(self._take(key))

    def abandon(self, kind: Kind, reason: str) -> None:
        """List this block as left behind, with all that is in it."""
        self.notes.append(Note(kind, self.path, reason, self.line))
        _mark(self.fields)

    def unread(self) -> Iterator[tuple[str, Field]]:
        """The outermost fields that nothing has read, by their full names."""
        for field in self.fields:
            if not field.is_read:
                yield self.name(field.key), field
            elif isinstance(field.value, list):
                yield from replace(self, fields=field.value, path=self.name(field.key)).unread()

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def error(self, key: str, what: str, remedy: str = "") -> RecError:
        line = next((field.line for field in reversed(self.fields) if field.key == key), self.line)
        return self._error(key, line, what, remedy)

    def _error(self, key: str, line: int | None, what: str, remedy: str = "") -> RecError:
        place = f"{self.source}:{line}" if line else self.source
        return RecError(what, where=f"{place}, {self.name(key)}", remedy=remedy)

    def _take(self, key: str) -> list[Field]:
        fields = [field for field in self.fields if field.key == key]
        for field in fields:
            field.is_read = True
        return fields

    def _read(self, field: Field, kind: type[T]) -> T:
        read, wanted = _READERS[kind]
        try:
            if isinstance(field.value, Scalar) and (kind is str or not field.value.is_quoted):
                value: T = read(field.value.text)
                return value
        except (KeyError, ValueError):
            pass
        raise self._error(field.key, field.line, f"this should be {wanted}")


def present(options: Options) -> Options:
    """Without the options that have no value."""
    return {key: value for key, value in options.items() if value is not None}


def unless(value: T, default: T) -> T | None:
    """No value where it is rec's own default, which a tidy job leaves out."""
    return None if value == default else value


def _mark(fields: list[Field]) -> None:
    for field in fields:
        field.is_read = True
        if isinstance(field.value, list):
            _mark(field.value)
