"""Waiting for brokers that do not answer, and explaining those that refuse."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from kafka import KafkaConsumer
from kafka.errors import KafkaError, RetriableError

from rec import RecError
from rec_kafka.clients import open_consumer
from rec_kafka.topic import Topic

T = TypeVar("T")

log = logging.getLogger("rec.io.kafka")

_SLOW_SECONDS = 5.0
"""A request that takes longer is logged, and waited for."""
_PAUSE_SECONDS = 0.2


class Outage:
    """Adds up the time spent waiting since the brokers last served us, and ends the run at `limit` seconds.

    It counts only waits, since a reader may be left alone for long, as during an evaluation.
    """

    def __init__(self, topic: Topic, where: str, limit: float) -> None:
        self.seconds = 0.0
        self._request_seconds = topic.request_seconds
        self._where = where
        self._limit = limit
        self._is_logged = False

    @property
    def timeout_ms(self) -> int:
        """How long the next request may take."""
        left = max(self._limit - self.seconds, _PAUSE_SECONDS)
        return int(1000 * min(self._request_seconds, left))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallow a failure that may pass, for the caller to try again."""
        with explained(self._where):
            try:
                yield
            except RetriableError as error:
                self.report(str(error))
                time.sleep(_PAUSE_SECONDS)
                self.seconds += _PAUSE_SECONDS

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the time that the block's requests take, and log the outage if they are slow."""
        began = time.monotonic()
        reminder = threading.Timer(_SLOW_SECONDS, self._log, ["a request is still open"])
        reminder.daemon = True
        reminder.start()
        try:
            yield
        finally:
            reminder.cancel()
            reminder.join()
            self.seconds += time.monotonic() - began

    def report(self, cause: str) -> None:
        """Log the outage once, or raise if it has lasted too long."""
        if self.seconds >= self._limit:
            raise RecError(
                f"no broker has answered for {self._limit:g} s ({cause})",
                where=self._where,
                remedy="Check the brokers, the address and security.protocol, or raise `max_outage_seconds`.",
            ) from None
        self._log(cause)

    def end(self) -> None:
        if self._is_logged:
            log.info("%s: the brokers are back after %.0f s", self._where, self.seconds)
        self.seconds, self._is_logged = 0.0, False

    def _log(self, cause: str) -> None:
        if not self._is_logged:
            self._is_logged = True
            log.warning("%s: no broker answers; trying for up to %g s (%s)", self._where, self._limit, cause)


@contextmanager
def explained(where: str) -> Iterator[None]:
    try:
        yield
    except KafkaError as error:
        raise RecError(str(error), where=where) from None


def ask(topic: Topic, limit: float, question: Callable[[KafkaConsumer, int], T], in_group: bool = False) -> T:
    """The answer to `question(consumer, timeout_ms)`, asked until it comes or `limit` seconds have passed."""
    outage = Outage(topic, str(topic), limit)
    while True:
        with outage.attempt():
            with outage.waiting(), open_consumer(topic, outage.timeout_ms, in_group=in_group) as consumer:
                answer = question(consumer, outage.timeout_ms)
            outage.end()
            return answer
