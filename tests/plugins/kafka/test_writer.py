"""Writing rows to a topic."""

import json
import re
import threading
from contextlib import ExitStack
from functools import partial

import pyarrow as pa
import pytest
from interruptions import on_call
from kafka import KafkaProducer
from plugins.kafka.topics import read

import rec

ROWS = pa.table({"n": range(500), "name": ["é" * 10, None] * 250, "scores": [[0.5, 1.0], []] * 250})
PRODUCE, INIT_PRODUCER_ID = 0, 22
CLUSTER_AUTHORIZATION_FAILED, UNSUPPORTED_VERSION, INVALID_RECORD = 31, 35, 87


def open_sink(uri, schema=ROWS.schema, **options):
    return rec.open_writer(json.dumps({"uri": uri, **options}), schema)


def write(uri, rows=ROWS, **options):
    with open_sink(uri, rows.schema, **options) as output:
        output.write(rows)


DECODERS = {
    "arrow": lambda value: pa.ipc.open_stream(value).read_all().to_pylist(),
    "arrow_batch": lambda value: pa.ipc.read_record_batch(pa.py_buffer(value), ROWS.schema).to_pylist(),
    "json": lambda value: [json.loads(value)],
}


@pytest.mark.parametrize("format", DECODERS)
def test_rows_arrive_in_messages_under_the_limit(brokers, format):
    topic = brokers.topic(2)
    write(topic.uri("message.max.bytes=2000", "compression.type=zstd"), format=format)
    messages = topic.messages()
    rows = [row for message in messages for row in DECODERS[format](message)]
    assert sorted(rows, key=lambda row: row["n"]) == ROWS.to_pylist()
    assert max(map(len, messages)) < 2000
    fields = [{"name": "n", "type": "int64"}, {"name": "name", "type": "string"}]
    fields = [*fields, {"name": "scores", "type": "list<float64>"}] if format == "arrow_batch" else None
    assert read(topic.uri(), input_fields=fields).sort_by("n") == ROWS


@pytest.mark.parametrize(
    ("last", "format", "refusal"),
    [
        ({"n": 0, "name": "x" * 2000}, "arrow", "one row takes"),
        ({"n": 0, "scores": [float("nan")]}, "json", "JSON cannot hold NaN"),
    ],
)
def test_nothing_is_sent_if_a_later_row_fails(brokers, last, format, refusal):
    topic = brokers.topic()
    rows = pa.concat_tables([ROWS, pa.Table.from_pylist([last], ROWS.schema)])
    with pytest.raises(rec.RecError, match=refusal):
        write(topic.uri("message.max.bytes=2000"), rows, format=format)
    assert topic.messages() == []


@pytest.mark.parametrize(
    ("format", "kind"),
    [("json", pa.binary()), ("arrow_batch", pa.list_(pa.dictionary(pa.int8(), pa.string())))],
)
def test_a_column_that_the_format_cannot_hold(brokers, format, kind):
    with pytest.raises(rec.RecError, match="cannot hold the column 'x'"):
        write(brokers.topic().uri(), pa.schema({"x": kind}).empty_table(), format=format)


def test_an_unknown_topic_is_refused_before_any_work(brokers):
    topic = brokers.topic()
    topic.name += "-not"
    with pytest.raises(rec.RecError, match="no such topic"), open_sink(topic.uri()):
        pytest.fail("the block began")


def test_a_message_that_the_broker_refuses_is_an_error(brokers):
    topic = brokers.topic()
    brokers.fault("push_request_errors", PRODUCE, 1, INVALID_RECORD)
    with pytest.raises(rec.RecError, match=r"sending failed: .*InvalidRecord.*\n  No row was written"):
        write(topic.uri())


@pytest.mark.parametrize("format", ["arrow", "json"])
def test_a_failed_write_says_how_many_rows_it_left(brokers, format):
    topic = brokers.topic(2)
    brokers.fault("push_request_errors", PRODUCE, 3, 0, 0, INVALID_RECORD)
    with pytest.raises(rec.RecError, match=r"[\d,]+ row\(s\) are in the topic") as caught:
        write(topic.uri("message.max.bytes=2000", "enable.idempotence=false"), format=format)
    left = sum(len(DECODERS[format](message)) for message in topic.messages())
    arrived, *unsure = map(int, re.findall(r"\d+", caught.value.remedy))
    assert 0 < arrived <= left <= arrived + sum(unsure) < len(ROWS)


@pytest.mark.parametrize("refusal", [CLUSTER_AUTHORIZATION_FAILED, UNSUPPORTED_VERSION, None])
def test_brokers_without_idempotence_are_named_with_the_setting(own_brokers, refusal):
    topic = own_brokers.topic()
    if refusal:
        own_brokers.fault("push_request_errors", INIT_PRODUCER_ID, 1, refusal)
    else:
        own_brokers.fault("set_apiversion", INIT_PRODUCER_ID, -1, -1)
    with pytest.raises(rec.RecError, match=r"do not allow idempotent writes .*enable\.idempotence=false"):
        write(topic.uri("request.timeout.ms=1000"))
    write(topic.uri("enable.idempotence=false"))
    assert read(topic.uri()) == ROWS


def test_a_transaction_is_committed_whole_or_aborted(brokers, monkeypatch):
    topic, ends = brokers.topic(2), []
    uri = topic.uri(f"transactional.id={topic.name}", "message.max.bytes=2000")
    # The mock cluster shows aborted messages to every reader, and gives its markers no checksum.
    for end in ("commit", "abort"):
        on_call(monkeypatch, KafkaProducer, f"{end}_transaction", 1, partial(ends.append, end))
    write(uri)
    assert read(topic.uri("check.crcs=false")).sort_by("n") == ROWS
    assert ends == ["commit"]
    brokers.fault("push_request_errors", PRODUCE, 3, 0, 0, INVALID_RECORD)
    with pytest.raises(rec.RecError, match="Nothing was committed"):
        write(uri)
    assert ends == ["commit", "abort"]


def test_an_outage_is_ridden_out_up_to_the_limit(brokers, logged):
    topic = brokers.topic()
    with ExitStack() as outage, open_sink(topic.uri()) as output:
        output.write(ROWS)
        outage.enter_context(brokers.down())
        threading.Timer(0.5, outage.close).start()
    assert read(topic.uri()) == ROWS

    def write_into_an_outage():
        with ExitStack() as outage, open_sink(topic.uri(), max_outage_seconds=1) as output:
            output.write(ROWS)
            outage.enter_context(brokers.down())

    with pytest.raises(rec.RecError, match="sending failed"):
        write_into_an_outage()
