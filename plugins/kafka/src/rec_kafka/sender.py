"""Sending messages in bounded memory, and knowing that each has arrived."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

from kafka import KafkaProducer
from kafka.errors import BrokerResponseError, KafkaError, KafkaTimeoutError, RetriableError

from rec import RecError, World
from rec_kafka.clients import open_producer
from rec_kafka.offsets import spans_of
from rec_kafka.outage import explained, log
from rec_kafka.topic import Topic

Message = tuple[bytes, int]
"""A message, and the number of rows in it."""

_PENDING_BYTES = 16 << 20
_PENDING_MESSAGES = 20_000
_SLOW_SECONDS = 5.0
_LONGEST_TRANSACTION_MS = 900_000
"""The most that a broker allows by default."""


def send_all(
    messages: Iterable[Message], topic: Topic, partitions: Sequence[int], limit: float, world: World
) -> None:
    """Called on every rank. With a transactional.id, each commits only once all have sent everything."""
    is_transaction = "transactional_id" in topic.options
    producer, sender, failure = None, _Sender(topic, limit), None
    with explained(str(topic)), ExitStack() as stack:
        try:
            producer = stack.enter_context(
                open_producer(topic, int(1000 * limit), **_tuning(topic, limit, world))
            )
            if is_transaction:
                _within(limit, producer.init_transactions, "so the brokers may have no transactions")
                producer.begin_transaction()
            else:
                _await_producer_id(producer, topic, limit)
            sender.send(producer, messages, partitions, first_turn=world.rank)
        except Exception as error:  # The other ranks are told first, or they would wait for this one.
            failure = error
        except BaseException:
            if not is_transaction:
                stack.close()
                log.warning("%s: rank %d was stopped. %s", topic, world.rank, _left_behind([sender.count()]))
            raise
        if not is_transaction:
            stack.close()  # Closing sends what it still can, so the rows are counted afterwards.
        faults, counts = zip(*world.gather((failure and _fault(failure), sender.count())), strict=True)
        if is_transaction and producer and not any(faults):
            _within(limit, producer.commit_transaction, "so the transaction may or may not hold")
        elif is_transaction and producer:
            with suppress(KafkaError):  # The brokers abort it themselves in the end.
                _within(min(limit, _SLOW_SECONDS), producer.abort_transaction, "so it is still open")
    if fault := next(filter(None, faults), None):
        left = "Nothing was committed." if is_transaction else _left_behind(counts)
        raise RecError(f"sending failed: {fault}", where=str(topic), remedy=left) from failure


def _fault(error: Exception) -> str:
    return error.what if isinstance(error, RecError) else str(error) or type(error).__name__


def _left_behind(counts: Iterable[tuple[int, int]]) -> str:
    arrived, unsure = map(sum, zip(*counts, strict=True))
    if not arrived + unsure:
        return "No row was written."
    perhaps = f", and up to {unsure:,} more may be" if unsure else ""
    return f"{arrived:,} row(s) are in the topic{perhaps}. Running again adds them once more."


def _await_producer_id(producer: KafkaProducer, topic: Topic, limit: float) -> None:
    """An idempotent producer needs an id. Without one, the client fails obscurely, or just waits."""
    if not (manager := producer._transaction_manager):
        return
    for _ in range(2):  # An outage may explain one wait, but hardly two with an answer in between.
        deadline = time.monotonic() + min(topic.request_seconds, limit) / 2
        while not (manager.has_producer_id() or manager.has_error()) and time.monotonic() < deadline:
            time.sleep(0.005)
        if manager.has_producer_id():
            return
        spans_of(topic, limit)
    raise RecError(
        f"the brokers do not allow idempotent writes ({manager.last_error or 'they give no producer id'}). "
        "Add enable.idempotence=false to the URI; a request that is retried may then repeat its rows"
    )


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
        self._pending: deque[tuple[Any, int, int]] = deque()
        """The future, the bytes and the rows of each message that is not known to have arrived."""
        self._arrived = 0

    def send(
        self, producer: KafkaProducer, messages: Iterable[Message], partitions: Sequence[int], first_turn: int
    ) -> None:
        pending_bytes = 0
        for turn, (message, rows) in enumerate(messages, first_turn):
            future = producer.send(self._topic.name, message, partition=partitions[turn % len(partitions)])
            self._pending.append((future, len(message), rows))
            pending_bytes += len(message)
            while pending_bytes > _PENDING_BYTES or len(self._pending) > _PENDING_MESSAGES:
                pending_bytes -= self._settle_oldest()
        while self._pending:
            self._settle_oldest()

    def count(self) -> tuple[int, int]:
        """How many rows have arrived, and how many more were neither confirmed nor refused."""
        arrived, unsure = self._arrived, 0
        for future, _, rows in self._pending:
            error = future.exception
            if future.succeeded():
                arrived += rows
            elif isinstance(error, RetriableError) or not isinstance(error, BrokerResponseError):
                unsure += rows
        return arrived, unsure

    def _settle_oldest(self) -> int:
        """Wait until the oldest pending message has arrived, and give its bytes."""
        future, size, rows = self._pending[0]
        slow = min(_SLOW_SECONDS, self._limit / 2)
        try:
            future.get(slow)
        except KafkaTimeoutError:
            log.warning("%s: no broker answers; trying for up to %g s", self._topic, self._limit)
            future.get(self._limit - slow)
        self._pending.popleft()
        self._arrived += rows
        return size


def _within(seconds: float, call: Callable[[], None], consequence: str) -> None:
    """The client waits for the start and the end of a transaction for ever."""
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
        raise KafkaTimeoutError(f"no answer in {seconds:g} s, {consequence}") from None
