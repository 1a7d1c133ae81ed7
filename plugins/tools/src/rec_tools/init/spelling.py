"""Users' text as it is safely written in a job file."""

import re
import sys
from collections.abc import Collection, Mapping

import yaml

_PLAIN = re.compile(r"(?!(?i:true|false|null|none|yes|no|on|off)\Z)([A-Za-z_]|\.\.?/)[\w./=-]*", re.ASCII)


def quoted(text: str) -> str:
    """The text as a quoted YAML string on one line, which is also safe in a comment."""
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).rstrip("\n")


def shown(text: str) -> str:
    """The text as it is if it is plain, and otherwise quoted."""
    return text if _PLAIN.fullmatch(text) else quoted(text)


def flow(value: object) -> str:
    """A value as one line of YAML, which a job reads back unchanged."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_key(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, str):
        return shown(value.replace("${", "$${"))
    return yaml.safe_dump(value).partition("\n")[0]


def _key(key: object) -> str:
    return shown(str(key))  # Variables are not replaced in keys.


def new_name(wanted: str, taken: Collection[str]) -> str:
    """A name for a feature or a task that overrides and metrics can refer to."""
    name = stem = re.sub(r"\W+", "_", wanted).strip("_") or "column"
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name


def rounded(number: float) -> float:
    return float(f"{number:.3g}")
