"""The Kafka reader's rate as a share of its bare client's, against librdkafka's mock cluster on loopback."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from kafka import KafkaConsumer, TopicPartition

from rec import BaseReader

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from plugins.kafka.mock_cluster import MockCluster
from plugins.kafka.topics import Brokers, Topic, open_source, schemaless, stream

PARTITION_BYTES = 4_500_000
"""The mock keeps about 5 MB."""
FIELDS = [
    *({"name": f"id{n}", "type": "int64"} for n in range(6)),
    *({"name": f"x{n}", "type": "float64"} for n in range(3)),
    {"name": "word", "type": "string"},
]


def make_rows(count: int) -> pa.Table:
    random = np.random.default_rng(0)
    ids = [random.integers(0, 10**6, count) for _ in range(6)]
    numbers = [random.random(count).round(4) for _ in range(3)]
    words = [f"word{n}" for n in ids[0]]
    return pa.table([*ids, *numbers, words], names=[field["name"] for field in FIELDS])


def bare(topic: Topic, each: int, decode: Callable[[bytes], object] | None) -> None:
    """One partition after another, as the reader takes them."""
    consumer = KafkaConsumer(
        bootstrap_servers=topic.brokers.servers,
        api_version=(2, 3),
        fetch_max_wait_ms=50,
        max_poll_records=8192,
        metrics_enabled=False,
        retry_backoff_ms=5,  # Else its first poll sleeps for 0.1 s.
    )
    for partition in range(topic.partitions):
        key, left = TopicPartition(topic.name, partition), each
        consumer.assign([key])
        consumer.seek(key, 0)
        while left:
            messages = consumer.poll(500).get(key, [])
            left -= len(messages)
            for message in messages if decode else ():
                decode(message.value)
    consumer.close()


def through_rec(reader: BaseReader, rows: int) -> None:
    assert sum(batch.num_rows for batch in reader.to_batches(8192)) == rows


def timed(work: Callable[[], None]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--partitions", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    schema = make_rows(1).schema
    cases = {
        "stream": (4096, stream(make_rows(4096)), lambda value: pa.ipc.open_stream(value).read_all()),
        "zstd batch": (
            128,
            schemaless(make_rows(128), "zstd"),
            lambda value: pa.ipc.read_record_batch(pa.py_buffer(value), schema),
        ),
        "json": (1, json.dumps(make_rows(1).to_pylist()[0]).encode(), json.loads),
    }
    print("messages    rows/s     against decoding (wall, CPU)   against polling only (wall, CPU)")
    with MockCluster() as mock:
        brokers = Brokers(f"kafka://{mock.servers}?broker.version.fallback=2.3", mock)
        for name, (rows_in_a_message, message, decode) in cases.items():
            topic, each = brokers.topic(arguments.partitions), PARTITION_BYTES // (len(message) + 16)
            for partition in range(topic.partitions):
                topic.send([message] * each, partition, **{"linger.ms": 200})
            rows = each * topic.partitions * rows_in_a_message
            ways = [
                partial(through_rec, open_source(topic.uri(), input_fields=FIELDS), rows),
                *(partial(bare, topic, each, d) for d in (decode, None)),
            ]
            # Interleaved, so that whatever else the machine does falls on all alike. The first warms up.
            rounds = [[timed(way) for way in ways] for _ in range(arguments.rounds + 1)][1:]
            shares = [
                statistics.median(times[way][clock] / times[0][clock] for times in rounds)
                for way in (1, 2)
                for clock in (0, 1)
            ]
            rate = rows / statistics.median(times[0][0] for times in rounds)
            print(
                f"{name:10} {rate:10,.0f}",
                "  {:.2f}  {:.2f}{:21}{:.2f}  {:.2f}".format(*shares[:2], "", *shares[2:]),
            )


if __name__ == "__main__":
    main()
