"""Keeping credentials out of messages and saved jobs."""

import re

_SECRET_NAME = re.compile(
    r"secret|passw|pwd|token(?!iz)|credential|signature|auth(?!or(?!iz))|(access|api|account|private).?(key|id)"
    r"|^(key|sig)$|sasl.(username|jaas)|key.pem",
    re.IGNORECASE,
)
# A password may hold a slash, as those of S3 do. Digits after the colon are a port, perhaps in a list.
_USER_INFO = re.compile(r"(?<=://)([^/\s]*@|[^/:@\[\s]+:(?!\d*(,[^/@\s]+)?/)[^@\s]*@)")
# Azure writes the container, which is no secret, where others write the user.
_CONTAINER = re.compile(r"(abfss?|wasbs?|az)://[^/:]*@")


def looks_secret(name: str) -> bool:
    """Whether a key or a query parameter of this name is likely to hold a credential."""
    return _SECRET_NAME.search(name) is not None


def without_credentials(text: str) -> str:
    """Remove the user, password and secret query parameters from a URI. Other text is returned unchanged."""
    if "://" not in text:
        return text
    # The query goes first, since an @ in a password there would pass for the end of a user's name.
    address, _, query = text.partition("?")
    if (kept := _without_secrets(query.split("&"))) != query.split("&"):
        text = f"{address}?{'&'.join(kept)}" if kept else address
    return text if _CONTAINER.match(text) else _USER_INFO.sub("", text)


def _without_secrets(parameters: list[str]) -> list[str]:
    kept, is_secret = [], False
    for pair in parameters:
        # A part with no name is the rest of the value before it, which held an unescaped &.
        is_secret = looks_secret(pair.partition("=")[0]) if "=" in pair else is_secret
        kept += [] if is_secret else [pair]
    return kept
