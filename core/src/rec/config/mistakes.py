"""Pydantic's errors, retold as mistakes that a user can act on: which key, what, and the remedy."""

import difflib
import re
import reprlib
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rec.errors import RecError, suggest
from rec.runtime.secrets import looks_secret, without_credentials

KeyPath = tuple[str | int, ...]

_MOST_SHOWN = 50
_EXPECTED = {
    "bool": "true or false",
    "dict": "a mapping of keys to values",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "a mapping of keys to values",
    "string": "text",
    "tuple": "a list",
}


@dataclass(frozen=True)
class Mistake:
    """One thing that is wrong at one key."""

    path: KeyPath
    what: str
    remedy: str = ""
    origin: str = ""
    """The file and line, or the override, where known."""
    kind: str = "value"
    """`value` for a wrong value, `unknown` or `missing` for a key, `unread` for a scalar that could not be
    read, and `unchecked` for a component that was not loaded."""

    @property
    def where(self) -> str:
        return ", ".join(filter(None, [self.origin, ".".join(map(str, self.path))]))

    def __str__(self) -> str:
        return str(RecError(self.what, where=self.where, remedy=self.remedy))


class Mistakes(RecError):
    """Every mistake that a validation found, as one error."""

    def __init__(self, mistakes: Iterable[Mistake], note: str = "") -> None:
        self.mistakes = list(mistakes)
        if len(self.mistakes) == 1:
            only = self.mistakes[0]
            super().__init__(only.what, where=only.where, remedy=f"{only.remedy} {note}".strip())
            return
        lines = [textwrap.indent(str(mistake), "  ") for mistake in self.mistakes[:_MOST_SHOWN]]
        if len(self.mistakes) > _MOST_SHOWN:
            lines.append(f"  and {len(self.mistakes) - _MOST_SHOWN} more")
        super().__init__("\n".join([f"{len(self.mistakes)} mistakes", *lines]), remedy=note)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mistakes, (self.mistakes,), self.__dict__


class Unchecked(RecError):
    """Stands in for a component that was deliberately not loaded."""


def mistakes_in(error: ValidationError, data: Any, keys: Collection[str] = ()) -> list[Mistake]:
    """What is wrong with `data`. If it is a block of options, `keys` are those that it may have."""
    found: list[Mistake] = []
    misfits: dict[KeyPath, list[ErrorDetails]] = {}
    for details in error.errors(include_url=False):
        path = _key_path(details, data, keys)
        cause = details.get("ctx", {}).get("error")
        # Pydantic gathers only ValueErrors, so a RecError travels as the cause of one.
        carried = getattr(cause, "__cause__", None)
        if isinstance(carried, RecError) and str(carried) == str(cause):
            inner_keys = [*details["input"]] if isinstance(details["input"], Mapping) else []
            found += mistakes_of(carried, path, inner_keys if path else [*keys, *inner_keys])
        elif details["type"] == "extra_forbidden":
            remedy = suggest(str(path[-1]), keys) if len(path) == 1 else ""
            found.append(Mistake(path, "unknown key", remedy, kind="unknown"))
        elif details["type"] == "missing":
            found.append(Mistake(path, "this key is required", kind="missing"))
        elif _expected(details):
            misfits.setdefault(path, []).append(details)
        elif isinstance(cause, Exception):
            found.append(Mistake(path, str(cause)))
        else:
            rule = re.sub(r"^(Input|List|Tuple|String|Value) | after validation.*", "", details["msg"])
            found.append(Mistake(path, f"{rule}, not {shown(details['input'], path)}"))
    # Every member of a union reports an error. The user meant the member that matched deepest into the value.
    entered = {path[:n] for path in [m.path for m in found] for n in range(len(path) + 1)}
    entered |= {path[:n] for path in misfits for n in range(len(path))}
    found += [_misfit(path, members) for path, members in misfits.items() if path not in entered]
    return without_misspelt(found, keys)


def without_misspelt(mistakes: Sequence[Mistake], keys: Collection[str], at: KeyPath = ()) -> list[Mistake]:
    """A misspelt key of the block `at` a path is one mistake, so it is not also reported as missing."""
    misspelt = {
        (*at, nearest)
        for mistake in mistakes
        if mistake.kind == "unknown" and mistake.path[:-1] == at
        for nearest in difflib.get_close_matches(str(mistake.path[-1]).lower(), keys, n=1)
    }
    return [m for m in dict.fromkeys(mistakes) if not (m.kind == "missing" and m.path in misspelt)]


def mistakes_of(error: RecError, path: KeyPath = (), keys: Collection[str] = ()) -> list[Mistake]:
    """The mistakes that a validator at `path` raised. A `where` that starts with one of `keys` extends it."""
    if isinstance(error, Mistakes):
        return [replace(mistake, path=(*path, *mistake.path)) for mistake in error.mistakes]
    if isinstance(error, Unchecked):
        return [Mistake(path, error.what, kind="unchecked")]
    steps = split_key_path(error.where)
    if steps[0] in keys:
        return [Mistake((*path, *steps), error.what, error.remedy)]
    return [Mistake(path, f"{error.where}: {error.what}" if error.where else error.what, error.remedy)]


def split_key_path(dotted: str) -> tuple[str, ...]:
    """The steps of `features.0.name`, or of `features[0].name`."""
    return tuple(re.sub(r"\[(-?\d+)\]", r".\1", dotted).split("."))


def shown(value: Any, path: KeyPath = ()) -> str:
    """A value as a message quotes it: short, and without credentials."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    if hasattr(type(value), "columns"):
        return f"a {type(value).__name__}"
    if any(looks_secret(str(step)) for step in path[-1:]):
        return "the value given"
    if isinstance(value, str):
        text = without_credentials(value)
        return repr(text if len(text) <= 80 else f"{text[:77]}...")
    return str(value) if isinstance(value, float) else reprlib.repr(value)


def _key_path(details: ErrorDetails, data: Any, keys: Collection[str]) -> KeyPath:
    """Pydantic's location, less the labels that it adds for the members of unions."""
    path: list[str | int] = []
    for step in details["loc"]:
        if isinstance(data, Mapping) and step in data:
            data = data[step]
        elif isinstance(step, int):
            data = data[step] if isinstance(data, list | tuple) and step < len(data) else None
        elif not path and step in keys:
            data = None
        elif not (details["type"] in ("missing", "extra_forbidden") and step == details["loc"][-1]):
            continue
        path.append(step)
    return tuple(path)


def _expected(details: ErrorDetails) -> str:
    """The kind of value that was wanted, if the error is that of getting another kind."""
    if details["type"] in ("literal_error", "enum"):
        return str(details["ctx"]["expected"])
    kind, _, failure = details["type"].partition("_")
    return _EXPECTED.get(kind, "") if failure in ("type", "parsing", "from_float") else ""


def _misfit(path: KeyPath, members: Sequence[ErrorDetails]) -> Mistake:
    value = members[0]["input"]
    expected = list(dict.fromkeys(map(_expected, members)))
    remedy = ""
    if isinstance(value, str) and (choices := re.findall(r"'([^']*)'", " ".join(expected))):
        remedy = suggest(value, choices)
    elif "a list" in expected and isinstance(value, str | int | float):
        remedy = f"Put it in brackets: [{shown(value, path)}]."
    elif "text" in expected and (value is None or isinstance(value, bool)):
        remedy = "If it is meant as text, put it in quotes."
    return Mistake(path, f"should be {' or '.join(expected)}, not {shown(value, path)}", remedy)
