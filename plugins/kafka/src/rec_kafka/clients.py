"""Clients that never outlive their use, since one that is open across a fork hangs in the child."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from kafka import KafkaConsumer, KafkaProducer
from kafka.consumer.fetcher import Fetcher
from kafka.errors import BrokerResponseError, KafkaTimeoutError, RetriableError
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslBytesRequest

from rec import RecError
from rec_kafka.topic import Topic

_DEFAULTS = {"client_id": "rec", "isolation_level": "read_committed", "reconnect_backoff_max_ms": 2000}


def _holds_no_credentials(record: logging.LogRecord) -> bool:
    """At DEBUG the client logs every request, and a request to log in holds the password."""
    return not any(isinstance(each, SaslAuthenticateRequest | SaslBytesRequest) for each in record.args or ())


logging.getLogger("kafka.net.connection").addFilter(_holds_no_credentials)


@contextmanager
def open_consumer(topic: Topic, timeout_ms: int, *, in_group: bool = False) -> Iterator[KafkaConsumer]:
    """A consumer that has reached a broker, and neither commits nor moves to another offset by itself."""
    own = {
        "auto_offset_reset": "none",
        "enable_auto_commit": False,
        "group_id": topic.options.get("group_id") if in_group else None,
        # The client refuses a request timeout that is above this.
        "connections_max_idle_ms": 540_000 + int(1000 * topic.request_seconds),
    }
    with ExitStack() as stack:
        consumer = KafkaConsumer(**_keywords(KafkaConsumer, topic, timeout_ms, stack) | own)
        stack.callback(consumer.close, autocommit=False, timeout_ms=1000)
        consumer._fetcher.PartitionRecords = _Records
        yield consumer


@contextmanager
def open_producer(topic: Topic, timeout_ms: int, **keywords: Any) -> Iterator[KafkaProducer]:
    """A producer that has reached a broker. What it has not sent when the block ends is dropped."""
    with ExitStack() as stack:
        producer = KafkaProducer(**_keywords(KafkaProducer, topic, timeout_ms, stack) | keywords)
        stack.pop_all()  # Its sending thread now owns the connections.
    try:
        yield producer
    finally:
        # It flushes first, and stops short of closing if that times out.
        with suppress(KafkaTimeoutError):
            producer.close(timeout=1)
        producer._sender.force_close()


class _Records(Fetcher.PartitionRecords):  # type: ignore[misc]
    """Passes over a transaction's marker that compaction has emptied, on which the client fails."""

    def _contains_abort_marker(self, batch: Any) -> bool:
        try:
            return bool(super()._contains_abort_marker(batch))
        except StopIteration:
            return False


class _Connections(KafkaConnectionManager):  # type: ignore[misc]
    """Keeps the reason why connecting fails, such as a certificate, which the client only logs."""

    def reach_a_broker(self, topic: str, timeout_ms: int) -> None:
        self._failures: list[Exception] = []
        self.cluster.config["allow_auto_create_topics"] = False  # The client's keyword does not reach it.
        self.bootstrap_async(timeout_ms)
        self.cluster.set_topics([topic])  # The first answer then describes it, which saves a pause of 0.1 s.
        try:
            self.bootstrap(timeout_ms, refresh=False)
        except KafkaTimeoutError as timeout:
            # The last attempt may have been cut short by the deadline.
            raise KafkaTimeoutError(str(self._failures[0])) if self._failures else timeout from None

    def get_connection(self, node_id: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.bootstrapped:
            return super().get_connection(node_id, *arguments, **keywords)
        for failure in self._failures:
            if isinstance(failure, BrokerResponseError) and not isinstance(failure, RetriableError):
                raise failure  # The client would go on trying a password that has been refused.
        connection = super().get_connection(node_id, *arguments, **keywords)
        connection.init_future.add_errback(self._failures.append)
        return connection


def _keywords(client: Any, topic: Topic, timeout_ms: int, stack: ExitStack) -> dict[str, Any]:
    def connected(**config: Any) -> KafkaNetClient:
        # Left to itself, a client with a pinned version waits for a broker without end, and a constructor
        # that fails leaves its thread and sockets behind.
        selector = NetworkSelector(**config)
        connections = _Connections(selector, **config)
        network = KafkaNetClient(selector, connections)
        stack.callback(network.close)
        connections.reach_a_broker(topic.name, timeout_ms)
        return network

    topic.require_credentials()
    given = {key: value for key, value in (_DEFAULTS | topic.options).items() if key in client.DEFAULT_CONFIG}
    return given | {
        "bootstrap_servers": topic.servers.split(","),
        "metrics_enabled": False,
        "ssl_context": _tls(topic) if topic.options.get("security_protocol", "").endswith("SSL") else None,
        "kafka_client": connected,
    }


def _tls(topic: Topic) -> ssl.SSLContext:
    """Made here, since the client would take a file that it cannot read for an outage."""
    option, names = topic.options.get, "ssl.ca.location"
    try:
        context = ssl.create_default_context(cafile=option("ssl_cafile"))
        if certificate := option("ssl_certfile"):
            names = "ssl.certificate.location and ssl.key.location"
            # Without a password, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(certificate, option("ssl_keyfile"), option("ssl_password", ""))
    except OSError as error:
        raise RecError(f"{names} cannot be loaded: {error}", where=str(topic)) from None
    context.check_hostname = option("ssl_check_hostname", True)
    return context
