"""File systems by URI, with failures that a user can act on and that show no credential."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec
from fsspec.implementations.local import make_path_posix

from rec.errors import RecError
from rec.runtime.secrets import without_credentials
from rec.runtime.stores.drivers import store_of

_EXTRAS = {"s3": "s3", "s3a": "s3", "oss": "oss", "gs": "gs", "gcs": "gs"}
_URI = re.compile(r"\w+://\S+")
_LOGIN = re.compile(r"(?<=://)(?:[^/@:\s]+:[^@\s]*|[^/@\s]+)@")
_QUERY = re.compile(r"\?[^/\s]*=\S*")
_FORMAT_SUFFIX = re.compile(r"(\.[^.]+?)(\.(gz|gzip|bz2|xz|zst|zstd|lz4))?$", re.IGNORECASE)


def format_suffix(name: str) -> str:
    """The end of a file's name that tells its format and compression, such as `.csv.gz`."""
    return found[0] if (found := _FORMAT_SUFFIX.search(name)) else ""


def is_file_system(scheme: str) -> bool:
    return scheme in fsspec.available_protocols() or scheme in fsspec.registry


def locate(uri: str) -> tuple[Any, str]:
    """The fsspec file system that holds `uri`, and the path within it."""
    if "://" not in uri:
        return fsspec.filesystem("file"), make_path_posix(uri)
    scheme = uri.partition("://")[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = f"pip install 'rec-core[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else str(error)
        what = f"the driver for {scheme}:// is not installed"
        raise RecError(what, where=without_credentials(uri), remedy=remedy) from None
    except ValueError:
        remedy = "Use a path, or a scheme of fsspec such as s3://, oss:// or gs://."
        what = f"{scheme}:// is not a known file system"
        raise RecError(what, where=without_credentials(uri), remedy=remedy) from None
    with reporting("cannot be reached", uri):
        filesystem, path = store_of(uri)
    return filesystem, path


@contextmanager
def reporting(what: str, uri: str) -> Iterator[None]:
    """Turn a storage failure into a `RecError`. Remote drivers share no base class for theirs."""
    try:
        yield
    except RecError:
        raise
    except Exception as error:
        if "://" not in uri and not isinstance(error, OSError):
            raise
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise RecError(f"{what}: {_scrub(cause, uri)}", where=without_credentials(uri)) from None


def _scrub(message: str, uri: str) -> str:
    """A driver may quote a credential apart from its URI."""
    message = _URI.sub(lambda found: without_credentials(found[0]), message)
    if "://" in uri:
        passwords = [login[:-1].split(":", 1)[-1] for login in _LOGIN.findall(uri)]
        tokens = [token for query in _QUERY.findall(uri) for token in re.findall(r"=([^&]{6,})", query)]
        for secret in filter(None, passwords + tokens):
            message = message.replace(secret, "***")
    return message
