"""Reads the files that features name in their options."""

import fsspec

from rec.errors import RecError


def read_asset(location: str) -> bytes:
    """The whole file. The caller adds the option's name to an error."""
    try:
        filesystem, path = fsspec.url_to_fs(location)
        content: bytes = filesystem.cat_file(path)
    except (OSError, ImportError, ValueError) as error:
        # A driver's own message may quote a credential.
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise RecError(f"it cannot be read ({reason})") from None
    return content
