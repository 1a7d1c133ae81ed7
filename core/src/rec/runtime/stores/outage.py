"""Waiting for a store that does not answer."""

import logging
import os
import time
from collections.abc import Callable
from typing import TypeVar

from rec.errors import OutageError, RecError
from rec.runtime.watchdog import stop_was_requested

T = TypeVar("T")

logger = logging.getLogger("rec.io")

LIMIT_VARIABLE = "REC_MAX_OUTAGE_SECONDS"
_LIMIT_SECONDS = 300.0
_STOPPING_SECONDS = 3.0
"""The limit after SIGTERM or Ctrl-C. It lets the last checkpoint survive a request that fails."""
_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
_QUIET_SECONDS = 1.0
"""A busy store fails a request now and then, which deserves no warning."""
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "IncompleteRead"),  # Python's, and their namesakes in the clients
    *("HTTPClientError", "IncompleteReadError"),  # botocore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("RequestError", "InconsistentError", "Timeout", "ChunkedEncodingError"),  # oss2 and requests
}
"""They are known by name, since each driver is optional."""

_warned_at: dict[str, float] = {}
_gave_up_at: dict[str, float] = {}


def patiently(where: str, request: Callable[[], T]) -> T:
    """Make a request, and repeat it while it fails in a way that may pass. `where` names the store."""
    began, pause = time.monotonic(), _PAUSE_SECONDS
    while True:
        try:
            answer = request()
        except Exception as error:
            if not (cause := _passing_cause(error)):
                raise
            _require_patience(where, began, cause)
        else:
            _gave_up_at.pop(where, None)
            if began < _warned_at.get(where, 0) and _warned_at.pop(where, None) is not None:
                logger.info("%s: the store is back after %.0f s", where, time.monotonic() - began)
            return answer
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _require_patience(where: str, began: float, cause: str) -> None:
    now, limit = time.monotonic(), _limit()
    # The tidying that follows a failure must not wait for the same outage again.
    is_known = where in _gave_up_at and began - _gave_up_at[where] < _LONGEST_PAUSE_SECONDS
    is_stopping = stop_was_requested() and now - began >= _STOPPING_SECONDS
    if is_known or is_stopping or now - began >= limit:
        _gave_up_at[where] = now
        if stop_was_requested():
            raise OutageError(f"asked to stop while the store does not answer ({cause})", where=where)
        remedy = f"Check the endpoint and the network, or raise {LIMIT_VARIABLE}."
        raise OutageError(f"the store has not answered for {limit:g} s ({cause})", where=where, remedy=remedy)
    if now - began >= _QUIET_SECONDS and (where not in _warned_at or now - _warned_at[where] > limit):
        _warned_at[where] = now
        logger.warning("%s: the store does not answer; trying for up to %g s (%s)", where, limit, cause)


def _limit() -> float:
    try:
        return float(os.environ.get(LIMIT_VARIABLE) or _LIMIT_SECONDS)
    except ValueError:
        raise RecError("this must be a number of seconds", where=LIMIT_VARIABLE) from None


def _passing_cause(error: BaseException) -> str | None:
    """A name for a failure that may pass. The driver's own message is left out, as it may quote a key."""
    if isinstance(error, RecError):
        return None
    if status := http_status(error):
        return f"HTTP {status}" if status in (408, 429, 500, 502, 503, 504) else None
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & _NETWORK_ERRORS and "CERTIFICATE_VERIFY_FAILED" not in str(error):
        return type(error).__name__
    return _passing_cause(error.__cause__) if error.__cause__ else None


def http_status(error: BaseException) -> int | None:
    """The status of the answer behind an error of botocore, oss2, aiohttp or gcsfs."""
    if isinstance(response := getattr(error, "response", None), dict):
        if response.get("Error", {}).get("Code") == "RequestTimeout":  # S3 sends this with status 400.
            return 408
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int) and status >= 300:
        return status
    return http_status(error.__cause__) if error.__cause__ else None
