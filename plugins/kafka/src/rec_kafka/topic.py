"""What a `kafka://` URI says. No message here quotes anything that may be a part of a secret."""

import difflib
import logging
import re
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from rec import RecError
from rec_kafka.options import OPTIONS, SECRETS

log = logging.getLogger("rec.io.kafka")

_SERVER = r"(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d{1,5})?"
_ADDRESS = re.compile(rf"(?i:kafka)://({_SERVER}(?:,{_SERVER})*)/([\w.-]{{1,249}})", re.ASCII)
_FAMILIES = "|".join({name.partition(".")[0] for name in OPTIONS} | {"queue", "queued", "statistics"})
_LIKE_AN_OPTION = re.compile(rf"(debug|({_FAMILIES})(\.[a-z]+)+)=")


@dataclass(frozen=True)
class Topic:
    """A topic, and how to reach it."""

    name: str
    servers: str
    options: dict[str, Any] = field(repr=False)
    """By kafka-python's keywords."""

    @classmethod
    def parse(cls, uri: str) -> "Topic":
        # Not urlsplit and parse_qsl: in a secret, a # does not end the query and a + is no space.
        address, _, query = uri.partition("?")
        if not (found := _ADDRESS.fullmatch(address)):
            raise RecError(
                "a Kafka URI names brokers and one topic",
                remedy="Write kafka://host:port[,host:port]/topic?option=value&..., "
                "with any credentials as sasl.username and sasl.password.",
            )
        return cls(found[2], found[1], _options_in(query))

    @property
    def request_seconds(self) -> float:
        """How long one request may take. The default is the client's."""
        return float(self.options.get("request_timeout_ms", 30_000) / 1000)

    def without_group(self) -> "Topic":
        """Also without the reset policy, which stands in for the group's offsets."""
        dropped = ("group_id", "auto_offset_reset")
        return replace(self, options={key: self.options[key] for key in self.options if key not in dropped})

    def require_credentials(self) -> None:
        """Not a part of `parse`, for a saved job has none and is still valid."""
        if self.options.get("security_protocol", "").startswith("SASL"):
            for name in ("sasl.mechanism", "sasl.username", "sasl.password"):
                if not self.options.get(OPTIONS[name].keyword or ""):
                    remedy = "Add it to the URI. A saved job holds no credentials."
                    raise RecError(f"SASL needs the option {name}", where=str(self), remedy=remedy)

    def __str__(self) -> str:
        return f"kafka://{self.servers}/{self.name}"


def checked_uri(uri: str) -> str:
    topic = Topic.parse(uri)
    protocol = topic.options.get("security_protocol", "PLAINTEXT")
    for family in ("ssl", "sasl"):
        if family.upper() not in protocol and any(key.startswith(f"{family}_") for key in topic.options):
            log.warning(
                "%s: the %s options have no effect with security.protocol=%s", topic, family, protocol
            )
    return uri


def _options_in(query: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    secret = None
    for pair in filter(None, query.split("&")):
        name, equals, text = pair.partition("=")
        if name not in OPTIONS or not equals:
            raise _unknown(pair, secret)
        keyword, parse = OPTIONS[name]
        if keyword in options:
            raise RecError(f"the option {name} is given twice", remedy="Remove one.")
        try:
            value = parse(unquote(text))
        except ValueError as expected:
            raise RecError(f"the option {name} should be {expected}") from None
        if keyword:
            options[keyword] = value
        if name in SECRETS:
            secret = name
    return options


def _unknown(pair: str, secret: str | None) -> RecError:
    if secret and not _LIKE_AN_OPTION.match(pair):
        return RecError(
            f"something after {secret} is no known option",
            remedy="If it is a part of that value, write each & in the value as %26.",
        )
    name = re.split(r"[^\w.-]", pair)[0]
    if name in OPTIONS:
        return RecError(f"the option {name} has no value", remedy=f"Write {name}=VALUE.")
    nearest = difflib.get_close_matches(name, OPTIONS, n=1, cutoff=0.75)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(sorted(OPTIONS))}."
    return RecError(f"unknown option {name!r}", remedy=remedy)
