"""The options of a URI, named as librdkafka names them, and what kafka-python calls each."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Option(NamedTuple):
    keyword: str | None
    """None for an option that is accepted and not needed."""
    parse: Callable[[str], Any] = str
    """Raises a ValueError that says what is expected. It never quotes the value, which may be secret."""


def _number(text: str) -> int:
    if not re.fullmatch(r"\d+", text):
        raise ValueError("a whole number")
    return int(text)


def _version(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(\.\d+){1,3}", text):
        raise ValueError("a version such as 2.3")
    return tuple(map(int, text.split(".")))[:3]


def _choice(*names: str, **aliases: Any) -> Callable[[str], Any]:
    return _one_of({name: name for name in names} | aliases)


def _one_of(values: Mapping[str, Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        for name, value in values.items():
            if name.lower() == text.lower():
                return value
        raise ValueError(" or ".join(values))

    return parse


_flag = _choice(true=True, false=False)
_mechanism = _choice("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_compression = _choice("gzip", "snappy", "lz4", "zstd", none=None)
_reset = _choice(
    "earliest",
    "latest",
    "error",
    smallest="earliest",
    beginning="earliest",
    largest="latest",
    end="latest",
)
_SAME_NAME: dict[str, Callable[[str], Any]] = {
    "acks": _one_of({"all": -1, "-1": -1, "1": 1}),
    "auto.offset.reset": _reset,
    "batch.size": _number,
    "check.crcs": _flag,
    "client.id": str,
    "client.rack": str,
    "compression.type": _compression,
    "enable.idempotence": _flag,
    "fetch.max.bytes": _number,
    "fetch.min.bytes": _number,
    "group.id": str,
    "isolation.level": _choice("read_committed", "read_uncommitted"),
    "linger.ms": _number,
    "max.partition.fetch.bytes": _number,
    "metadata.max.age.ms": _number,
    "reconnect.backoff.max.ms": _number,
    "reconnect.backoff.ms": _number,
    "request.timeout.ms": _number,
    "sasl.mechanism": _mechanism,
    "security.protocol": _choice("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "start.timestamp.ms": _number,
    "transaction.timeout.ms": _number,
    "transactional.id": str,
}

OPTIONS = {name: Option(name.replace(".", "_"), parse) for name, parse in _SAME_NAME.items()} | {
    "broker.version.fallback": Option("api_version", _version),
    "compression.codec": Option("compression_type", _compression),
    "fetch.message.max.bytes": Option("max_partition_fetch_bytes", _number),
    "fetch.wait.max.ms": Option("fetch_max_wait_ms", _number),
    "message.max.bytes": Option("max_request_size", _number),
    "sasl.mechanisms": Option("sasl_mechanism", _mechanism),
    "sasl.password": Option("sasl_plain_password"),
    "sasl.username": Option("sasl_plain_username"),
    "socket.timeout.ms": Option("request_timeout_ms", _number),
    "ssl.ca.location": Option("ssl_cafile"),
    "ssl.certificate.location": Option("ssl_certfile"),
    "ssl.endpoint.identification.algorithm": Option("ssl_check_hostname", _choice(https=True, none=False)),
    "ssl.key.location": Option("ssl_keyfile"),
    "ssl.key.password": Option("ssl_password"),
    # Offsets are committed by checkpoints alone, and no topic is created by a slip of the keyboard.
    "enable.auto.commit": Option(None, _choice("false")),
    "allow.auto.create.topics": Option(None, _choice("false")),
    # Partitions are assigned by the plan, so no reader is a member of its group.
    "heartbeat.interval.ms": Option(None, _number),
    "max.poll.interval.ms": Option(None, _number),
    "session.timeout.ms": Option(None, _number),
}

SECRETS = frozenset({"sasl.username", "sasl.password", "ssl.key.password"})
