"""YAML as a tree of values that remember where they were written."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from rec.config.mistakes import KeyPath, Mistake
from rec.config.scalars import escape_variables, needs_quotes_at, read_scalar
from rec.errors import RecError

MAX_VALUES = 1_000_000
MAX_DEPTH = 64
_CHARACTERS_PER_VALUE = 64

# YAML would take the braces of `[${DATA}/a.csv]` for a mapping, so noncharacters stand in for them.
_BRACED = re.compile(r"\$\{(\w+)\}")
_STAND_INS = "$\ufdd0\\1\ufdd1"
_BRACES = str.maketrans("\ufdd0\ufdd1", "{}")


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar, a list of nodes or a dict of them. Aliases share nodes, so none is ever changed."""

    value: Any
    source: str
    """The file or the override."""
    line: int = 0
    error: RecError | None = None
    """Why a scalar has no value."""

    @property
    def origin(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value

    def child(self, key: str) -> Any:
        node = self.value.get(key) if isinstance(self.value, dict) else None
        return node.value if node else None

    def positions(self, step: str) -> list[int]:
        """The items of a list that a step means: by `name`, else by index, else by `type`."""
        items: list[Node] = self.value
        if named := [i for i, item in enumerate(items) if item.child("name") == step]:
            return named
        if re.fullmatch(r"-?[0-9]{1,9}", step):
            return [int(step) % len(items)] if -len(items) <= int(step) < len(items) else []
        return [i for i, item in enumerate(items) if not item.child("name") and item.label == step]

    @property
    def label(self) -> str:
        """The name or type by which an override may select this item of a list."""
        label = self.child("name") or self.child("type") or self.value
        return label if isinstance(label, str) else ""

    def unread(self, path: KeyPath = ()) -> Iterator[Mistake]:
        """The scalars that could not be read."""
        if self.error:
            yield Mistake(path, self.error.what, self.error.remedy)
        elif isinstance(self.value, dict | list):
            for step, node in self.value.items() if isinstance(self.value, dict) else enumerate(self.value):
                yield from node.unread((*path, step))

    def follow(self, path: KeyPath) -> tuple["Node", KeyPath]:
        """The deepest node on `path`, and the path with features called by their names."""
        if not path:
            return self, ()
        step = path[0]
        if isinstance(self.value, dict) and step in self.value:
            node = self.value[step]
        elif isinstance(self.value, list) and (
            found := [step] if isinstance(step, int) else self.positions(step)
        ):
            if found[-1] >= len(self.value):
                return self, path
            node = self.value[found[-1]]
            name = node.child("name")
            step = name if isinstance(name, str) and len(self.positions(name)) == 1 else step
        else:
            return self, path
        deepest, rest = node.follow(path[1:])
        return deepest, (step, *rest)


def scalar(written: str, source: str, folder: Path, *, line: int = 0, quoted: bool = False) -> Node:
    try:
        return Node(read_scalar(written, folder, quoted=quoted), source, line)
    except RecError as error:
        return Node(None, source, line, error)


@dataclass
class Parser:
    """Reads one YAML document. It works from events, so limits hold before anything large is built."""

    source: str
    folder: Path
    numbered: bool = True
    is_typed: bool = True
    """Whether a person wrote the document. In one that rec has saved, `${NAME}` is plain text."""
    repeats: list[Mistake] = field(default_factory=list)
    """Keys that were given twice."""
    _anchors: dict[str, tuple[Node, int, int]] = field(default_factory=dict)
    _size: int = 0
    _depth: int = 0

    def parse(self, text: str) -> Node:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        self._events: Iterator[Any] = yaml.parse(_BRACED.sub(_STAND_INS, text), loader)
        documents: list[Node] = []
        try:
            for event in self._events:
                if isinstance(event, yaml.DocumentStartEvent):
                    if documents:
                        raise self._refusal(event, "a second YAML document starts here", "Remove the `---`.")
                    documents.append(self._node(next(self._events), ()))
        except yaml.MarkedYAMLError as error:
            opened = f" {error.context} on line {error.context_mark.line + 1}" if error.context_mark else ""
            raise RecError(
                f"not valid YAML: {error.problem}{opened if self.numbered else ''}",
                where=Node(None, self.source, self._line(error.problem_mark)).origin,
                remedy="Indent with spaces, close brackets, and quote text that has any of : , # * & | { [ "
                "Retype pasted quotes, dashes and spaces.",
            ) from None
        except (yaml.YAMLError, UnicodeError) as error:
            raise RecError(f"not valid YAML: {str(error).splitlines()[0]}", where=self.source) from None
        return documents[0] if documents else Node(None, self.source)

    def _text(self, event: Any) -> str:
        """The text of a key or a value, with the braces of its variables put back."""
        text: str = event.value.translate(_BRACES)
        if self.is_typed and not event.style and (character := needs_quotes_at(text)):
            raise self._refusal(
                event,
                f"this line has the {unicodedata.name(character).lower()} (U+{ord(character):04X})",
                "Type the plain character in its place, or put the value in straight quotes.",
            )
        return text

    def _node(self, event: Any, path: KeyPath) -> Node:
        line = self._line(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refusal(
                    event, f"no anchor &{event.anchor} is complete here", "Quote text that starts with *."
                )
            node, size, height = self._anchors[event.anchor]
            self._grow(event, size, len(path) + height)
            return replace(node, line=line)
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self._refusal(
                event, f"the tag {event.tag} is not supported", "Quote text that starts with !."
            )
        size_before, depth_before, self._depth = self._size, self._depth, 0
        self._grow(event, 1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_VALUE, len(path))
        if isinstance(event, yaml.ScalarEvent):
            quoted = bool(event.style or event.tag)
            text = self._text(event)
            text = text if self.is_typed else escape_variables(text.replace("$${", "${"))
            node = scalar(text, self.source, self.folder, line=line, quoted=quoted)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self._node(item, (*path, i)) for i, item in enumerate(self._members())]
            node = Node(items, self.source, line)
        else:
            node = Node(self._mapping(path), self.source, line)
        if event.anchor:
            self._anchors[event.anchor] = node, self._size - size_before, self._depth - len(path)
        self._depth = max(self._depth, depth_before)
        return node

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: KeyPath) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._members():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._refusal(event, "a key should be text", "Quote it.")
            key = self._text(event)
            node = replace(self._node(next(self._events), (*path, key)), line=self._line(event.start_mark))
            if key == "<<" and not event.style:
                for block in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(block.value, dict):
                        raise self._refusal(event, "`<<` merges only mappings", "Write `<<: *anchor`.")
                    merged = block.value | merged
                continue
            if key in own:
                first = f", first on line {own[key].line}" if self.numbered else ""
                self.repeats.append(
                    Mistake((*path, key), f"repeated key{first}", "Keep one of them.", node.origin)
                )
            own[key] = node
        return merged | own

    def _grow(self, event: Any, size: int, depth: int) -> None:
        self._size += size
        self._depth = max(self._depth, depth)
        if self._size > MAX_VALUES:
            raise self._refusal(event, f"the job holds more than {MAX_VALUES:,} values, aliases expanded")
        if depth > MAX_DEPTH:
            raise self._refusal(event, f"the job is nested more than {MAX_DEPTH} levels deep")

    def _line(self, mark: Any) -> int:
        return int(mark.line) + 1 if mark and self.numbered else 0

    def _refusal(self, event: Any, what: str, remedy: str = "") -> RecError:
        return RecError(
            what, where=Node(None, self.source, self._line(event.start_mark)).origin, remedy=remedy
        )
