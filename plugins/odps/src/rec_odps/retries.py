"""Riding out a busy or broken service, for a bounded time."""

import logging
import random
import time
from collections.abc import Callable

import pyarrow as pa
from odps import errors
from odps.tunnel.pb.errors import DecodeError
from urllib3.exceptions import HTTPError

from rec import RecError

logger = logging.getLogger("rec.io.odps")

FIRST_WAIT = 0.5
_LONGEST_WAIT = 30.0
_jitter = random.SystemRandom()  # Ranks seed the global generator alike, and would all come back at once.


class Refused(RecError):
    """The service answered, and would answer the same again."""

    status: int | None = None


class Retries:
    """One run of failures. A failure that is not the service's or the network's is raised as it is."""

    def __init__(self, seconds: float, where: str, scrub: Callable[[str], str]) -> None:
        self._seconds, self._where, self._scrub = seconds, where, scrub
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._wait = FIRST_WAIT

    def wait_after(self, error: Exception) -> None:
        """Return when it is time for another try, or raise."""
        cause = " ".join(self._scrub(str(error) or type(error).__name__).split())
        if not _may_pass(error):
            if not isinstance(error, errors.BaseODPSError):
                raise error
            refusal = Refused(f"MaxCompute refused: {cause}", where=self._where, remedy=_remedy(error))
            refusal.status = error.status_code
            raise refusal from None
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._seconds
        if now >= self._deadline:
            raise RecError(
                f"MaxCompute still fails after {self._seconds:g} s of retries: {cause}",
                where=self._where,
                remedy="Check the endpoint and the quota. `retry_seconds` sets how long to try.",
            ) from None
        wait = min(self._wait * _jitter.uniform(0.5, 1), self._deadline - now)
        logger.warning("%s: %s. Trying again in %.1f s.", self._where, cause.rstrip("."), wait)
        time.sleep(wait)
        self._wait = min(2 * self._wait, _LONGEST_WAIT)


def _may_pass(error: Exception) -> bool:
    if status := getattr(error, "status_code", None):
        return bool(status in (408, 429) or status >= 500)
    return isinstance(error, OSError | HTTPError | pa.ArrowInvalid | DecodeError)


def _remedy(error: errors.BaseODPSError) -> str:
    if error.status_code in (401, 403):
        return (
            "Check the credentials, their rights to the table and the quota, and that the Storage API is on."
        )
    return "Check the URI and the endpoint." if error.status_code == 404 else ""
