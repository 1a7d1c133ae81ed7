"""The readers and writers of Kafka and MaxCompute keep their contracts."""

# ruff: noqa: F401, F811 (the fixtures are those of the plugins' own tests)
import pyarrow as pa
import pytest
from plugins.kafka.conftest import brokers
from plugins.kafka.topics import numbers
from plugins.odps.conftest import route, sealed, service, warehouse

from rec.testing import check_reader, check_writer

ROWS = pa.table({"n": range(300), "text": [f"é {n}" if n % 7 else None for n in range(300)]})


def test_the_kafka_reader(brokers):
    topic = brokers.topic(2)
    topic.send(numbers(0, 30, 4), partition=0)
    topic.send(numbers(30, 50, 3), partition=1)
    check_reader(topic.uri(), pa.table({"n": range(50)}))


@pytest.mark.parametrize("format", ["arrow", "json"])
def test_the_kafka_writer(brokers, format):
    check_writer(lambda name: {"uri": brokers.topic(2).uri(), "format": format}, ROWS, atomic=False)


def test_the_maxcompute_readers(warehouse, route):
    check_reader({"uri": warehouse.put("rows", ROWS), "type": route}, ROWS)


def test_the_maxcompute_writer(warehouse):
    check_writer(warehouse.uri, ROWS)
