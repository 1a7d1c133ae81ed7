"""Waiting for brokers that do not answer, and explaining those that refuse."""

import logging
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

_ATTEMPT_SECONDS = 4.0
_PAUSE_SECONDS = 0.2


class Outage:
    """Times how long the brokers have been silent, and ends the run after `limit` seconds."""

    def __init__(self, where: str, limit: float) -> None:
        self.timeout_ms = int(1000 * min(limit, _ATTEMPT_SECONDS))
        """For one attempt."""
        self._where = where
        self._limit = limit
        self._since: float | None = None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallow a failure that may pass, for the caller to try again."""
        began = time.monotonic()
        with explained(self._where):
            try:
                yield
            except RetriableError as error:
                self._failed(began, error)

    def end(self) -> None:
        if self._since is not None:
            log.info("%s: the brokers are back after %.0f s", self._where, time.monotonic() - self._since)
            self._since = None

    def _failed(self, began: float, error: Exception) -> None:
        is_new = self._since is None
        self._since = self._since or began
        if time.monotonic() - self._since >= self._limit:
            raise RecError(
                f"no broker has answered for {self._limit:g} s ({error})",
                where=self._where,
                remedy="Check the address and security.protocol, or raise `max_outage_seconds`.",
            ) from None
        if is_new:
            log.warning("%s: no broker answers; trying for up to %g s (%s)", self._where, self._limit, error)
        time.sleep(_PAUSE_SECONDS)


@contextmanager
def explained(where: str) -> Iterator[None]:
    try:
        yield
    except KafkaError as error:
        raise RecError(str(error), where=where) from None


def ask(topic: Topic, limit: float, question: Callable[[KafkaConsumer, int], T], in_group: bool = False) -> T:
    """The answer to `question(consumer, timeout_ms)`, asked until it comes or `limit` seconds have passed."""
    outage = Outage(str(topic), limit)
    while True:
        with outage.attempt(), open_consumer(topic, outage.timeout_ms, in_group=in_group) as consumer:
            answer = question(consumer, outage.timeout_ms)
            outage.end()
            return answer
