"""Keeping credentials out of messages and saved jobs."""

import re

_SECRET_NAME = re.compile(
    r"secret|passw|pwd|token(?!iz)|credential|signature|auth(?!or(?!iz))|(access|api|account|private).?(key|id)"
    r"|^(key|sig)$|sasl.(username|jaas)|key.pem",
    re.IGNORECASE,
)
# A password may hold a slash, as those of S3 do. Digits after the colon are a port.
_USER_INFO = re.compile(r"(?<=://)([^/\s]*@|[^/:@\[\s]+:(?!\d*/)[^@\s]*@)")
# Azure writes the container, which is no secret, where others write the user.
_CONTAINER = re.compile(r"(abfss?|wasbs?|az)://[^/:]*@")


def looks_secret(name: str) -> bool:
    """Whether a key or a query parameter of this name is likely to hold a credential."""
    return _SECRET_NAME.search(name) is not None


def without_credentials(text: str) -> str:
    """A URI less its user, password and secret query parameters. Other text is left as it is."""
    if "://" not in text:
        return text
    if not _CONTAINER.match(text):
        text = _USER_INFO.sub("", text)
    address, _, query = text.partition("?")
    parameters = query.split("&")
    kept = [pair for pair in parameters if not ("=" in pair and looks_secret(pair.partition("=")[0]))]
    if kept == parameters:
        return text
    return f"{address}?{'&'.join(kept)}" if kept else address
