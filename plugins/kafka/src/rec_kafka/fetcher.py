"""The messages of a stretch, in order and without a gap, whatever happens to the brokers."""

import time
from bisect import bisect_left
from collections.abc import Generator
from contextlib import ExitStack, closing
from operator import attrgetter
from typing import Any, NamedTuple

from kafka import KafkaConsumer, TopicPartition
from kafka.errors import KafkaTimeoutError, OffsetOutOfRangeError

from rec import RecError
from rec_kafka.clients import open_consumer
from rec_kafka.outage import Outage, log
from rec_kafka.stretches import Stretch
from rec_kafka.topic import Topic

_POLL_MS = 500
_MOST_MESSAGES = 8192
_ENOUGH_BYTES = 1 << 19
_LARGE_BYTES = 1 << 17
_PROBE_AFTER_SECONDS = 5.0

_size = attrgetter("serialized_value_size")


class Fetched(NamedTuple):
    """Consecutive messages, or none while idle. Tombstones are left out, as they hold no row."""

    messages: list[Any]
    offset: int
    """Where the next begins."""


class Fetcher:
    """Reads a stretch from `offset` on."""

    def __init__(self, topic: Topic, stretch: Stretch, offset: int, limit: float, skip_lost: bool) -> None:
        self._topic = topic
        self._stretch = stretch
        self._offset = offset
        self._highwater = 0
        self._skip_lost = skip_lost
        self._key = TopicPartition(stretch.topic, stretch.partition)
        self._outage = Outage(topic, stretch.origin, limit)
        self._probe_after = min(_PROBE_AFTER_SECONDS, limit / 4)

    def fetches(self) -> Generator[Fetched, None, None]:
        """Small fetches are joined while more messages are known to be waiting."""
        gathered: list[Any] = []
        size, deadline = 0, 0.0
        with closing(self._single_fetches()) as fetches:
            for messages, offset in fetches:
                if not gathered:
                    size, deadline = 0, time.monotonic() + _POLL_MS / 1000
                gathered += messages
                size += sum(map(_size, messages))
                is_full = size >= _ENOUGH_BYTES or len(gathered) >= _MOST_MESSAGES
                is_behind = messages and offset < (self._stretch.stop or self._highwater)
                if is_full or not is_behind or time.monotonic() >= deadline:
                    # Large messages gain nothing from being joined, which copies them.
                    alone = gathered[:-1] if size >= _LARGE_BYTES * len(gathered) else []
                    yield from (Fetched([message], message.offset + 1) for message in alone)
                    yield Fetched(gathered[len(alone) :], offset)
                    gathered = []

    def _single_fetches(self) -> Generator[Fetched, None, None]:
        # A new consumer after each failure finds the brokers afresh, should they have moved.
        while not self._is_done():
            with self._outage.attempt(), ExitStack() as stack:
                with self._outage.waiting():
                    consumer = stack.enter_context(open_consumer(self._topic, self._outage.timeout_ms))
                consumer.assign([self._key])
                consumer.seek(self._key, self._offset)
                yield from self._polls(consumer)
                return
            yield Fetched([], self._offset)

    def _is_done(self) -> bool:
        return self._stretch.stop is not None and self._offset >= self._stretch.stop

    def _polls(self, consumer: KafkaConsumer) -> Generator[Fetched, None, None]:
        outage = self._outage
        probed_at, behind_since = 0.0, None  # Both are by the outage's clock.
        while not self._is_done():
            before, messages = self._offset, self._poll(consumer)
            is_served = self._offset > before
            if not is_served and outage.seconds - probed_at > self._probe_after:
                # An outage looks just like an idle partition, until one asks.
                is_served = self._end(consumer) <= self._offset
                if not is_served and behind_since is not None:
                    self._report_failing_fetches(outage.seconds - behind_since)
                # A message may have come just now, so one such answer proves nothing.
                probed_at, behind_since = outage.seconds, behind_since or outage.seconds
            if is_served:
                outage.end()
                probed_at, behind_since = 0.0, None
            yield self._own(messages)

    def _poll(self, consumer: KafkaConsumer) -> list[Any]:
        began = time.monotonic()
        try:
            messages: list[Any] = consumer.poll(_POLL_MS, _MOST_MESSAGES).get(self._key, [])
        except OffsetOutOfRangeError:
            self._pass_gap(consumer)
            return []
        self._outage.seconds += time.monotonic() - began
        # The position also moves past the markers of transactions, which are no messages.
        position = consumer.position(self._key, 0)
        self._offset = max(messages[-1].offset + 1 if messages else self._offset, position or 0)
        self._highwater = consumer.highwater(self._key) or 0
        return messages

    def _report_failing_fetches(self, seconds: float) -> None:
        """The client retries a failed fetch for ever, and does not tell."""
        cause = f"the partition goes on after offset {self._offset}, but fetches bring nothing"
        self._outage.report(cause)
        if seconds > self._topic.request_seconds:
            raise KafkaTimeoutError(cause)

    def _own(self, messages: list[Any]) -> Fetched:
        stretch, offset = self._stretch, self._offset
        if stretch.stop is not None and offset >= stretch.stop:
            offset = stretch.stop
            messages = messages[: bisect_left(messages, offset, key=attrgetter("offset"))]
        if stretch.stripes > 1:
            messages = [each for each in messages if stretch.holds(each.offset)]
        return Fetched([each for each in messages if each.value is not None], offset)

    def _end(self, consumer: KafkaConsumer) -> int:
        """Where the partition ends now, which must not be before what this run expects."""
        with self._outage.waiting():
            end: int = consumer.end_offsets([self._key], self._outage.timeout_ms)[self._key]
        if (wanted := self._stretch.stop or self._offset) > end:
            raise RecError(
                f"the partition ends at offset {end}, but this run expects it to reach {wanted}",
                where=self._stretch.origin,
                remedy="If the topic was made anew, start a new run with another group.id.",
            )
        return end

    def _pass_gap(self, consumer: KafkaConsumer) -> None:
        stretch = self._stretch
        self._end(consumer)
        with self._outage.waiting():
            first = consumer.beginning_offsets([self._key], self._outage.timeout_ms)[self._key]
        stop = min(first, stretch.stop or first)
        if stretch.next_from(self._offset) < stop:
            what = f"offsets {self._offset} to {stop - 1} were deleted before they were read"
            if not self._skip_lost:
                remedy = "Keep messages for longer, or set `on_data_loss: skip` to go on without them."
                raise RecError(what, where=stretch.origin, remedy=remedy)
            log.warning("%s: %s; going on without them", stretch.origin, what)
        self._offset = max(self._offset, stop)
        consumer.seek(self._key, self._offset)
