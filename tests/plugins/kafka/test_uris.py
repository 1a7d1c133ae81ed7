"""What a URI may say, and that its secrets stay out of every message."""

import socket
import struct
import threading
import traceback

import pytest
from plugins.kafka.topics import open_source, read

import rec
from rec_kafka.clients import open_consumer, open_producer
from rec_kafka.options import OPTIONS
from rec_kafka.topic import Topic

SASL = "security.protocol=sasl_plaintext&sasl.mechanism=PLAIN&sasl.username=LTAIuser"


def refusal(uri, **options):
    with pytest.raises(rec.RecError) as caught:
        read(uri, **options)
    return "".join(traceback.format_exception(caught.value))


def test_a_datahub_uri():
    topic = Topic.parse(
        "kafka://a.example:9092,b.example:9092/shop.clicks?group.id=shop.17&security.protocol=SASL_SSL"
        "&sasl.mechanism=PLAIN&sasl.username=me&sasl.password=a+b/c=#d%26e&auto.offset.reset=smallest"
        "&enable.auto.commit=false&session.timeout.ms=60000"
    )
    assert (topic.servers, topic.name) == ("a.example:9092,b.example:9092", "shop.clicks")
    assert topic.options == {
        "group_id": "shop.17",
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": "PLAIN",
        "sasl_plain_username": "me",
        "sasl_plain_password": "a+b/c=#d&e",
        "auto_offset_reset": "earliest",
    }
    assert "a+b" not in repr(topic)


def test_every_option_reaches_a_client(brokers):
    given = (
        "fetch.message.max.bytes=2000&check.crcs=FALSE&ssl.endpoint.identification.algorithm=none&acks=all"
    )
    topic = Topic.parse(brokers.topic().uri(given, "compression.codec=lz4"))
    with open_consumer(topic, 30_000) as consumer, open_producer(topic, 30_000) as producer:
        reading, writing = consumer.config, producer.config
    assert (reading["max_partition_fetch_bytes"], reading["check_crcs"]) == (2000, False)
    assert (reading["ssl_check_hostname"], reading["isolation_level"]) == (False, "read_committed")
    assert (writing["acks"], writing["compression_type"]) == (-1, "lz4")
    assert {option.keyword for option in OPTIONS.values()} - {*reading, *writing} == {
        None,
        "start_timestamp_ms",
    }


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("/t?group_id=g", "unknown option 'group_id'\n  Did you mean 'group.id'?"),
        ("/t?sasl.password=hunter2&queued.min.messages=5", "unknown option 'queued.min.messages'"),
        ("/t?sasl.passwd=hunter2", "Did you mean 'sasl.password'?"),
        ("/t?sasl.password:hunter2", "sasl.password has no value"),
        ("/t?sasl.password=a&hunter2", "something after sasl.password is no known option"),
        ("/t?sasl.password=a&hunter2=b", "write each & in the value as %26"),
        ("/t?sasl.password=a#b+c&hunter.two=b", "something after sasl.password"),
        ("/t?sasl.password=a&acks=hunter2", "acks should be all or -1 or 1"),
        ("/t?sasl.password=hunter2&sasl.password=hunter2", "given twice"),
        ("/t?enable.auto.commit=true", "enable.auto.commit should be false"),
        ("/t?linger.ms=soon", "should be a whole number"),
        (f"/t?{SASL}", "SASL needs the option sasl.password"),
        ("/t&sasl.password=hunter2", "names brokers and one topic"),
        ("?sasl.password=hunter2", "names brokers and one topic"),
    ],
)
def test_a_mistake_is_named_before_any_connection(rest, expected, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it looked for a broker"))
    message = refusal(f"kafka://127.0.0.1:1{rest}")
    assert expected in message
    assert "hunter" not in message


@pytest.mark.parametrize("uri", ["kafka:///t", "kafka://me:hunter2@127.0.0.1:1/t"])
def test_no_broker_is_assumed_and_no_user_is_taken(uri):
    message = refusal(uri)
    assert "names brokers and one topic" in message
    assert "hunter" not in message


def test_an_at_sign_in_a_secret_does_not_expose_the_rest():
    address = "kafka://127.0.0.1:1,127.0.0.1:2/t"
    (uri,) = open_source(f"{address}?sasl.password=a@hunter2").config.uri
    assert rec.without_credentials(uri) == address
    assert Topic.parse(uri).options == {"sasl_plain_password": "a@hunter2"}


def test_the_broker_gets_the_password_as_written_and_its_refusal_ends_the_run():
    versions, handshake, authenticate, failed = 18, 17, 36, 58
    answers = {
        versions: struct.pack(">hi6hi", 0, 2, handshake, 0, 1, authenticate, 0, 1, 0),
        handshake: struct.pack(">hih5s", 0, 1, 5, b"PLAIN"),
        authenticate: struct.pack(">hh7siq", failed, 7, b"not you", 0, 0),
    }
    requests = []

    def serve():
        connection, _ = server.accept()
        with connection, connection.makefile("rb") as incoming:
            for _ in answers:
                requests.append(incoming.read(int.from_bytes(incoming.read(4))))
                answer = requests[-1][4:8] + answers[int.from_bytes(requests[-1][:2])]
                connection.sendall(len(answer).to_bytes(4) + answer)
            incoming.read()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        address = f"kafka://127.0.0.1:{server.getsockname()[1]}/t?broker.version.fallback=2.3"
        message = refusal(f"{address}&{SASL}&sasl.password=hunter+2#%26", max_outage_seconds=20)
    assert requests[-1].endswith(b"\0LTAIuser\0hunter+2#&")
    assert "SaslAuthenticationFailed" in message
    assert "hunter" not in message
    assert "LTAI" not in message


def test_a_missing_certificate_is_named(brokers, tmp_path):
    uri = f"kafka://{brokers.servers}/t?security.protocol=SSL&ssl.ca.location={tmp_path}/ca.pem"
    assert "ssl.ca.location" in refusal(uri)


def test_tls_to_a_broker_without_it_says_why_it_fails(brokers):
    if "SSL" in brokers.query.upper():
        pytest.skip("these brokers speak TLS")
    assert "Handshake failed" in refusal(
        f"kafka://{brokers.servers}/t?security.protocol=SSL", max_outage_seconds=1
    )


def test_options_that_the_protocol_leaves_unused_are_named(caplog):
    open_source("kafka://127.0.0.1:1/t?ssl.ca.location=ca.pem&security.protocol=SSL")
    assert not caplog.text
    open_source("kafka://127.0.0.1:1/t?ssl.ca.location=ca.pem")
    assert "the ssl options have no effect with security.protocol=PLAINTEXT" in caplog.text
