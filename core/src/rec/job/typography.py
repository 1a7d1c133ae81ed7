"""What word processors, web pages and chats put in a job file, and YAML takes for part of a value."""

import re
import unicodedata

from rec.errors import RecError

_QUOTES = "\u00ab\u00bb\u2018\u2019\u201a\u201c\u201d\u201e"
_DASHES = "\u2013\u2014\u2212"
_INVISIBLE = "\u00a0\u00ad\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff"

# An apostrophe or a dash within a word is meant.
_IN_UNQUOTED = re.compile(rf"\A[{_QUOTES}]|\A[{_DASHES}](?=[ .0-9])|[{_INVISIBLE}]")
_IN_BROKEN = re.compile(rf"\A *\t|\A```|[{_QUOTES}{_DASHES}{_INVISIBLE}\uff0c\uff1a]")


def in_unquoted(text: str, where: str) -> RecError | None:
    """What is wrong with a key or a value that was written without quotes."""
    found = _IN_UNQUOTED.search(text)
    return _refusal(found[0], where) if found else None


def in_broken(line: str, where: str) -> RecError | None:
    """Why a line is not valid YAML, if the cause is one of these."""
    found = _IN_BROKEN.search(line.partition(" #")[0])
    if not found or line.lstrip().startswith("#"):
        return None
    if found[0].endswith("\t"):
        return RecError("not valid YAML: a tab indents this line", where=where, remedy="Indent with spaces.")
    if found[0] == "```":
        return RecError("not valid YAML: this is a Markdown code fence", where=where, remedy="Remove it.")
    return _refusal(found[0], where)


def _refusal(character: str, where: str) -> RecError:
    name = f"{unicodedata.name(character).lower()} (U+{ord(character):04X})"
    if character in _QUOTES:
        plain = 'Type a straight quote (") in its place'
    elif character in _DASHES:
        plain = "Type a hyphen (-) in its place"
    else:
        plain = "Delete it, or type the plain character in its place"
    return RecError(
        f"this line has the {name}",
        where=where,
        remedy=f"{plain}. If it is part of a value, put the value in straight quotes.",
    )
