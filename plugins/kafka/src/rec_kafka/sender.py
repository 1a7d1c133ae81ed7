"""Sending messages in bounded memory, and knowing that each has arrived."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

from kafka import KafkaProducer
from kafka.errors import KafkaError, KafkaTimeoutError

from rec import RecError, World
from rec_kafka.clients import open_producer
from rec_kafka.outage import explained, log
from rec_kafka.topic import Topic

_PENDING_BYTES = 16 << 20
_PENDING_MESSAGES = 20_000
_SLOW_SECONDS = 5.0
_LONGEST_TRANSACTION_MS = 900_000
"""The most that a broker allows by default."""


def send_all(
    messages: Iterable[bytes], topic: Topic, partitions: Sequence[int], limit: float, world: World
) -> None:
    """Called on every rank. With a transactional.id, each commits only once all have sent everything."""
    is_transaction = "transactional_id" in topic.options
    failure = None
    with explained(str(topic)), ExitStack() as stack:
        producer, sender = None, _Sender(topic, limit)
        try:
            producer = stack.enter_context(
                open_producer(topic, int(1000 * limit), **_tuning(topic, limit, world))
            )
            if is_transaction:
                producer.init_transactions()
                producer.begin_transaction()
            sender.send(producer, messages, partitions, first_turn=world.rank)
        except Exception as error:  # The other ranks are told first, or they would wait for this one.
            failure = error
        all_sent = all(world.gather(failure is None))
        if is_transaction and producer and all_sent:
            _within(limit, producer.commit_transaction)
        elif is_transaction and producer:
            with suppress(KafkaError):  # The brokers abort it themselves in the end.
                _within(min(limit, _SLOW_SECONDS), producer.abort_transaction)
    if isinstance(failure, KafkaError):
        left = (
            "Nothing was committed." if is_transaction else f"At least {sender.arrived} messages had arrived."
        )
        raise RecError(f"sending failed: {failure}", where=str(topic), remedy=left) from None
    if failure:
        raise failure


def _tuning(topic: Topic, limit: float, world: World) -> dict[str, Any]:
    tuning = {"linger_ms": 5, "batch_size": 1 << 17, "transaction_timeout_ms": _LONGEST_TRANSACTION_MS}
    tuning["batch_size"] = min(tuning["batch_size"], topic.options.get("max_request_size", 1 << 20))
    tuning["request_timeout_ms"] = KafkaProducer.DEFAULT_CONFIG["request_timeout_ms"]
    keywords = {key: topic.options.get(key, value) for key, value in tuning.items()}
    if name := topic.options.get("transactional_id"):
        keywords["transactional_id"] = f"{name}-{world.rank}"
    # The client must not give up on a message before `limit`, and wants room for a whole request.
    patience_ms = int(1000 * limit) + keywords["request_timeout_ms"] + keywords["linger_ms"]
    return keywords | {"delivery_timeout_ms": patience_ms, "max_block_ms": int(1000 * limit)}


class _Sender:
    def __init__(self, topic: Topic, limit: float) -> None:
        self._topic = topic
        self._limit = limit
        self.arrived = 0

    def send(
        self, producer: KafkaProducer, messages: Iterable[bytes], partitions: Sequence[int], first_turn: int
    ) -> None:
        pending: deque[tuple[Any, int]] = deque()
        pending_bytes = 0
        for turn, message in enumerate(messages, first_turn):
            partition = partitions[turn % len(partitions)]
            pending.append((producer.send(self._topic.name, message, partition=partition), len(message)))
            pending_bytes += len(message)
            while pending_bytes > _PENDING_BYTES or len(pending) > _PENDING_MESSAGES:
                future, size = pending.popleft()
                self._wait_for(future)
                pending_bytes -= size
        for future, _ in pending:
            self._wait_for(future)

    def _wait_for(self, future: Any) -> None:
        slow = min(_SLOW_SECONDS, self._limit / 2)
        try:
            future.get(slow)
        except KafkaTimeoutError:
            log.warning("%s: no broker answers; trying for up to %g s", self._topic, self._limit)
            future.get(self._limit - slow)
        self.arrived += 1


def _within(seconds: float, call: Callable[[], None]) -> None:
    """The client waits for the end of a transaction for ever."""
    outcome: Future[None] = Future()

    def work() -> None:
        try:
            call()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        outcome.result(seconds)
    except TimeoutError:
        raise KafkaTimeoutError(
            f"no answer in {seconds:g} s, so the transaction may or may not hold"
        ) from None
