"""A job as tidy YAML, which rec reads back with every user's text unchanged."""

import re
import sys
from collections.abc import Iterator, Mapping

import yaml

WIDTH = 110
_PLAIN = re.compile(r"(?!(?i:true|false|null|none|yes|no|on|off)\Z)([A-Za-z_]|\.{0,2}/)[\w./=-]*", re.ASCII)


def job_text(job: Mapping[str, object], comments: list[str]) -> str:
    header = "\n".join(f"# {line}".rstrip() for line in comments)
    sections = ["\n".join(_entry(key, value, "")) for key, value in job.items()]
    return "\n\n".join([header, *sections]) + "\n"


def _entry(key: str, value: object, indent: str) -> Iterator[str]:
    """On one line where that fits, except that the job's own blocks are always spread out."""
    head = f"{indent}{_text(key)}:"
    line = f"{head} {_flow(value)}"
    items = value if isinstance(value, list) else []
    has_blocks = any(isinstance(item, Mapping) for item in items)
    fits = len(line) <= WIDTH and bool(indent)
    if isinstance(value, Mapping) and value and not fits:
        yield head
        yield from _entries(value, f"{indent}  ")
    elif has_blocks and not fits:
        yield head
        for item in items:
            yield from _item(item, f"{indent}  ")
    elif items and len(line) > WIDTH:
        yield from _filled(f"{head} [", [_flow(item) for item in items], f"{indent}  ")
    else:
        yield line


def _entries(block: Mapping[str, object], indent: str) -> Iterator[str]:
    for key, value in block.items():
        yield from _entry(key, value, indent)


def _item(item: object, indent: str) -> Iterator[str]:
    line = f"{indent}- {_flow(item)}"
    if len(line) <= WIDTH or not isinstance(item, Mapping):
        yield line
        return
    first, *others = _entries(item, f"{indent}  ")
    yield f"{indent}- {first.lstrip()}"
    yield from others


def _filled(line: str, items: list[str], indent: str) -> Iterator[str]:
    line += items[0]
    for item in items[1:]:
        if len(line) + len(item) + 3 > WIDTH:
            yield f"{line},"
            line = f"{indent}{item}"
        else:
            line += f", {item}"
    yield f"{line}]"


def _flow(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_text(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, str):
        return _text(value.replace("${", "$${"))  # Keys need no such care, as they hold no variables.
    return yaml.safe_dump(value).partition("\n")[0]


def _text(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).rstrip("\n")
