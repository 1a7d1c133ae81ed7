"""What an unquoted YAML value means, without YAML 1.1's guesses, and `${VAR}`."""

import os
import re
from pathlib import Path

from rec.config.base import Written
from rec.errors import RecError
from rec.runtime.secrets import without_credentials

# Anything else, such as `007` or `no`, stays text. A field that takes a number or a truth value converts it.
_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_FLOAT = re.compile(
    r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*|(\.[0-9]*)?[eE][-+]?[0-9]+)|\.[0-9]+([eE][-+]?[0-9]+)?|\.inf|\.nan)"
)
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)\})?")
_LOOK_ALIKE = re.compile(
    r"\A[\u00ab\u00bb\u2018-\u201e]"  # A curly quote,
    r"|\A[\u2013\u2014\u2212](?=[ .0-9])"  # a dash in place of a hyphen,
    r"|[\u00a0\u00ad\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"  # or an invisible character.
)

_expanded: dict[str, str] = {}
"""The variables that this process has expanded, by each form that their values take in a saved job."""


class _WrittenText(Written, str):
    """Text that knows which folder it was written in."""


class _WrittenInteger(Written, int):
    """A whole number that knows its folder too, since it may be a path, as in `model_dir: 2024`."""


class _WrittenFloat(Written, float):
    """A number that keeps its spelling, so that a field of text gets `1.10` and not `1.1`."""

    def __str__(self) -> str:
        return self.spelling


def is_plain_text(text: str) -> bool:
    """Whether `text` is read as text without quotes."""
    return not (text in _WORDS or text == "None" or _INTEGER.fullmatch(text) or _FLOAT.fullmatch(text))


def needs_quotes_at(text: str) -> str | None:
    """A character that looks like YAML's syntax, but that YAML would silently take for part of a text."""
    return found[0] if (found := _LOOK_ALIKE.search(text)) else None


def read_scalar(written: str, folder: Path, *, quoted: bool) -> object:
    """The value of a scalar. What a variable holds is text, and is never read as YAML."""
    text = _VARIABLE.sub(_substitute, written)
    if quoted or text != written or is_plain_text(text):
        return _WrittenText(text).at(folder, written)
    if text == "None":
        raise RecError(
            "YAML has no None", remedy='Write null for no value, or "None" in quotes for the text.'
        )
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return _WrittenInteger(text).at(folder, text)
    return _WrittenFloat(text.replace(".inf", "inf").replace(".nan", "nan")).at(folder, text)


def escape_variables(text: str) -> str:
    return text.replace("${", "$${")


def without_variables(text: str) -> str:
    """Replace the value of each environment variable that a job has used with its `${NAME}`.

    A value of under four characters is replaced only where it is a whole word.
    """
    present = sorted((value for value in _expanded if value in text), key=len, reverse=True)
    patterns = [
        re.escape(value) if len(value) >= 4 else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
        for value in present
    ]
    return re.sub("|".join(patterns), lambda match: f"${{{_expanded[match[0]]}}}", text) if present else text


def _substitute(match: re.Match[str]) -> str:
    name = match[1]
    if match[0] == "$${":
        return "${"
    if name is None:
        raise RecError("`${` does not start a variable", remedy="Write ${NAME}, or $${ for the text itself.")
    if name not in os.environ:
        raise RecError(
            f"the environment variable {name} is not set",
            remedy=f"Set it, or write $${{{name}}} for the text itself.",
        )
    value = os.environ[name]
    for form in (value, without_credentials(value), os.path.normpath(value)):
        if form.strip("./"):
            _expanded[form] = _expanded[escape_variables(form)] = name
    return value
