"""Names and values that MLflow accepts."""

import hashlib
import posixpath
import re

MAX_NAME_LENGTH = 250
MAX_VALUE_LENGTH = 5000
"""MLflow allows 6,000 characters in a parameter, and some of its databases only 5,000 in a tag."""

_MAX_STEM_LENGTH = 180  # This leaves room for a checksum and a prefix.
# A server that stores metrics as files could not hold both `auc` and `auc/country`, so slashes go too.
_SPELLINGS = {"@": "_at_", "=": "_is_", "/": "__"}
_CHECKSUM = re.compile(r"-[0-9a-f]{12}\Z")


def is_valid_name(name: str) -> bool:
    is_plain_path = posixpath.normpath(name) == name and not name.startswith(("/", "."))
    return is_plain_path and len(name) <= MAX_NAME_LENGTH and bool(re.fullmatch(r"[/\w.\- ]+", name))


def safe_name(name: str) -> str:
    """A name for MLflow that no other name gets, and that is the same in every run.

    It ends in a checksum if the original could not be read back from it.
    """
    spelt = name.translate(str.maketrans(_SPELLINGS))
    stem = read_back = re.sub(r"[^\w.\- ]|\A[. ]|[. ]\Z", "_", spelt[:_MAX_STEM_LENGTH])
    for character, spelling in _SPELLINGS.items():
        read_back = read_back.replace(spelling, character)
    if name and read_back == name and not _CHECKSUM.search(stem):
        return stem
    return f"{stem}-{checksum(name)}"


def shortened(value: str) -> str:
    """A value within MLflow's limit. Values that differ only after the cut still differ."""
    if len(value) <= MAX_VALUE_LENGTH:
        return value
    ending = f"... ({len(value):,} characters, checksum {checksum(value)})"
    return value[: MAX_VALUE_LENGTH - len(ending)] + ending


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
