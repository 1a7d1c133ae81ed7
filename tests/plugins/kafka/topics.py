"""Topics for tests, filled and inspected with librdkafka, which shares no code with the plugin's client."""

import json
import time
import uuid
from contextlib import closing, contextmanager
from urllib.parse import unquote

import confluent_kafka
import pyarrow as pa
import pytest
from confluent_kafka.admin import AdminClient, NewTopic

import rec
from rec_kafka import KafkaReader

N = [{"name": "n", "type": "int64"}]


class Brokers:
    """The mock cluster, or a real one at `kafka://servers?options`."""

    def __init__(self, address, mock=None):
        self.servers, _, self.query = address.removeprefix("kafka://").partition("?")
        self._mock = mock
        pairs = (pair.split("=", 1) for pair in self.query.split("&") if pair and not mock)
        self.settings = {name: unquote(value) for name, value in pairs}
        self.settings |= {"bootstrap.servers": self.servers, "log_level": 0, "enable.metrics.push": False}

    def topic(self, partitions=1):
        name = f"rec-test.{uuid.uuid4().hex[:12]}"
        if self._mock:
            assert self._mock.call("topic_create", name, partitions, 1) == 0
        else:
            admin = AdminClient(self.settings)
            admin.create_topics([NewTopic(name, partitions)])[name].result()
        return Topic(self, name, partitions)

    def fault(self, name, *arguments):
        if not self._mock:
            pytest.skip("only the mock cluster takes faults")
        self._mock.call(name, *arguments)

    @contextmanager
    def down(self):
        self.fault("broker_set_down", 1)
        try:
            yield
        finally:
            self.fault("broker_set_up", 1)


class Topic:
    def __init__(self, brokers, name, partitions):
        self.brokers, self.name, self.partitions = brokers, name, partitions

    def uri(self, *options):
        query = "&".join(filter(None, [self.brokers.query, "fetch.wait.max.ms=50", *options]))
        return f"kafka://{self.brokers.servers}/{self.name}?{query}"

    @property
    def group(self):
        return f"group.id={self.name}"

    def send(self, messages, partition=0, **settings):
        producer = confluent_kafka.Producer(self.brokers.settings | settings)
        for message in messages:
            producer.produce(self.name, message, partition=partition)
        assert producer.flush(30) == 0

    def messages(self):
        """Those that are committed."""
        found, left = [], self.partitions
        with self._consumer(**{"enable.partition.eof": True, "fetch.wait.max.ms": 10}) as consumer:
            consumer.assign(self._keys(confluent_kafka.OFFSET_BEGINNING))
            while left:
                message = consumer.poll(30)
                if message.error():
                    assert message.error().code() == confluent_kafka.KafkaError._PARTITION_EOF
                    left -= 1
                else:
                    found.append(message.value())
        return found

    def committed(self):
        with self._consumer() as consumer:
            return {
                key.partition: key.offset for key in consumer.committed(self._keys(), 30) if key.offset >= 0
            }

    def commit(self, partition, offset):
        with self._consumer() as consumer:
            key = confluent_kafka.TopicPartition(self.name, partition, offset)
            consumer.commit(offsets=[key], asynchronous=False)

    def _keys(self, *offset):
        return [confluent_kafka.TopicPartition(self.name, n, *offset) for n in range(self.partitions)]

    def _consumer(self, **settings):
        settings |= {"group.id": self.name, "enable.auto.commit": False}
        return closing(confluent_kafka.Consumer(self.brokers.settings | settings))


def stream(rows, compression=None, rows_in_a_batch=None):
    rows, sink = pa.table(rows), pa.BufferOutputStream()
    with pa.ipc.new_stream(
        sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as writer:
        writer.write_table(rows, rows_in_a_batch)
    return sink.getvalue().to_pybytes()


def schemaless(rows, compression=None):
    _, batch = pa.ipc.MessageReader.open_stream(stream(rows, compression))
    return batch.serialize().to_pybytes()


def numbers(first, stop, step=1):
    """Messages of `step` rows, whose column `n` counts up."""
    return [stream({"n": range(n, min(n + step, stop))}) for n in range(first, stop, step)]


def endless(uri, **options):
    return KafkaReader(KafkaReader.Config(uri=[uri], input_fields=N, **options))


def bounded(uri, **options):
    return endless(uri, bounded=True, **options)


def take(chunks, count):
    """The next `count` numbers, and the cursor after them."""
    found, deadline = [], time.monotonic() + 60
    for chunk in chunks:
        assert time.monotonic() < deadline
        found += chunk.rows["n"].to_pylist() if chunk else []
        if len(found) >= count:
            return found, chunk.cursor
    raise AssertionError("the split has ended")


def open_source(uri, columns=rec.ALL_COLUMNS, text_columns=(), **options):
    return rec.open_reader(json.dumps({"uri": uri, **options}), columns=columns, text_columns=text_columns)


def read(uri, **options):
    reader = open_source(uri, **options)
    return pa.Table.from_batches(reader.to_batches(1000), reader.selected_schema)
