"""Retries a request to a busy or broken service, for a bounded time."""

import logging
import random
import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import pyarrow as pa
import tenacity
from odps import errors
from odps.tunnel.pb.errors import DecodeError
from urllib3.exceptions import HTTPError

from rec import RecError

logger = logging.getLogger("rec.io.odps")

T = TypeVar("T")

FIRST_WAIT = 0.5
_LONGEST_WAIT = 30.0
_jitter = random.SystemRandom()  # Ranks seed the global generator alike, and would all come back at once.


class Refused(RecError):
    """The service answered, and would answer the same again."""

    status: int | None = None


def retried(request: Callable[[], T], seconds: float, where: str, scrub: Callable[[str], str]) -> T:
    """Call `request` until it succeeds, for up to `seconds` after its first failure.

    A failure that is not the service's or the network's is raised as it is.
    """
    backoff = tenacity.wait_exponential(FIRST_WAIT, _LONGEST_WAIT)
    deadline = cache(lambda: time.monotonic() + seconds)  # A long upload may take `seconds` to fail at all.

    def cause(error: BaseException | None) -> str:
        return " ".join(scrub(str(error) or type(error).__name__).split())

    def report(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        what = cause(state.outcome.exception()).rstrip(".")
        logger.warning("%s: %s. Trying again in %.1f s.", where, what, state.upcoming_sleep)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=lambda state: min(backoff(state) * _jitter.uniform(0.5, 1), deadline() - time.monotonic()),
        stop=lambda state: state.upcoming_sleep <= 0,
        before_sleep=report,
    )
    try:
        return retrying(request)
    except tenacity.RetryError as error:
        raise RecError(
            f"MaxCompute still fails after {seconds:g} s of retries: {cause(error.last_attempt.exception())}",
            where=where,
            remedy="Check the endpoint and the quota. `retry_seconds` sets how long to try.",
        ) from None
    except errors.BaseODPSError as error:
        refusal = Refused(f"MaxCompute refused: {cause(error)}", where=where, remedy=_remedy(error))
        refusal.status = error.status_code
        raise refusal from None


def may_pass(error: BaseException) -> bool:
    if status := getattr(error, "status_code", None):
        return bool(status in (408, 429) or status >= 500)
    return isinstance(error, OSError | HTTPError | pa.ArrowInvalid | DecodeError)


def _remedy(error: errors.BaseODPSError) -> str:
    if error.status_code in (401, 403):
        return (
            "Check the credentials, their rights to the table and the quota, and that the Storage API is on."
        )
    return "Check the URI and the endpoint." if error.status_code == 404 else ""
