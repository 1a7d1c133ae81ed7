"""Where reading starts, how it is shared and resumed, what is committed, and faults of the brokers."""

import json
import logging
import struct
import threading
from contextlib import closing

import pytest
from counting import numbered_rows, write_job
from crc32c import crc32c
from interruptions import on_call
from kafka import KafkaConsumer
from kafka.record import MemoryRecords
from kafka.structs import OffsetAndTimestamp
from plugins.kafka.topics import N, bounded, endless, numbers, open_source, read, stream, take

import rec
from rec.train.stepper import Stepper
from rec_kafka import KafkaReader
from rec_kafka.stretches import Stretch, in_stripes


def starts(reader):
    return [split.extent["start"] for split in reader.plan_splits(1)]


def at(offset):
    return {"offset": offset, "skipped": 0}


def test_the_start_is_the_timestamp_else_the_commit_else_the_reset_policy(brokers, monkeypatch):
    topic = brokers.topic(20)
    for partition in (0, 1, 19):
        topic.send(numbers(0, 5), partition)
    topic.commit(1, 2)

    def expected(first, second, last):
        return [first, second, *[0] * 17, last]

    assert starts(endless(topic.uri())) == expected(5, 5, 5)
    assert starts(endless(topic.uri(topic.group))) == expected(5, 2, 5)
    assert starts(endless(topic.uri(topic.group, "auto.offset.reset=earliest"))) == expected(0, 2, 0)
    assert starts(bounded(topic.uri(topic.group))) == expected(0, 2, 0)
    with pytest.raises(rec.RecError, match="partition 0: no offset is committed"):
        starts(endless(topic.uri(topic.group, "auto.offset.reset=error")))

    def offsets_for_times(consumer, times, timeout_ms):
        """The mock cluster keeps no index by time."""
        assert set(times.values()) == {1234}
        return {key: OffsetAndTimestamp(3, 1234, -1) if key.partition in (1, 19) else None for key in times}

    monkeypatch.setattr(KafkaConsumer, "offsets_for_times", offsets_for_times)
    uri = topic.uri(topic.group, "auto.offset.reset=earliest", "start.timestamp.ms=1234")
    assert starts(endless(uri)) == starts(open_source(uri)) == expected(5, 3, 3)


@pytest.mark.parametrize("reset", ["earliest", "latest", "error"])
def test_what_training_has_committed_is_still_there_for_all_else(brokers, reset):
    topic = brokers.topic(2)
    for partition in (0, 1):
        topic.send(numbers(0, 5), partition)
    topic.commit(0, 5)
    train = endless(topic.uri(topic.group, f"auto.offset.reset={reset}")).config
    assert starts(KafkaReader(train.up_to_now())) == [0, 0]


def test_a_bounded_read_ends_where_the_topics_ended_and_is_shared_evenly(brokers):
    one, other = brokers.topic(2), brokers.topic()
    one.send(numbers(0, 90), partition=1)
    other.send(numbers(90, 120))
    reader = open_source([one.uri(), other.uri()], type="KafkaDataset")
    splits = reader.plan_splits(4)
    other.send(numbers(120, 130))
    found = [
        [n for c in reader.read_split(split, None) if c for n in c.rows["n"].to_pylist()] for split in splits
    ]
    assert found == [[], *[list(range(first, first + 30)) for first in (0, 30, 60, 90)]]


def test_small_messages_are_gathered_and_large_ones_are_not(brokers, monkeypatch):
    monkeypatch.setattr("rec_kafka.fetcher._POLL_MS", 60_000)
    small, large = brokers.topic(), brokers.topic()
    small.send(numbers(0, 30), **{"batch.num.messages": 3})
    large.send(numbers(0, 240_000, 40_000), **{"batch.num.messages": 1})
    for topic, sizes in [(small, [30]), (large, [40_000] * 6)]:
        reader = open_source(topic.uri("max.partition.fetch.bytes=400000"), input_fields=N)
        chunks = reader.read_split(reader.plan_splits(1)[0], None)
        assert [chunk.rows.num_rows for chunk in chunks if chunk] == sizes


def test_fewer_partitions_than_ranks_are_striped(brokers):
    topic = brokers.topic(2)
    reader = endless(topic.uri())
    splits = reader.plan_splits(5)
    topic.send(numbers(0, 6), partition=0)
    topic.send(numbers(10, 14), partition=1)
    assert [take(reader.read_split(split, None), 2)[0] for split in splits] == [
        [0, 4],
        [1, 5],
        [2, 3],
        [10, 13],
        [11, 12],
    ]


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("period", [1, 2, 3, 4, 6, 8])
def test_markers_between_messages_starve_no_stripe(ranks, period):
    stripes, offsets = in_stripes([Stretch("topic", 0, 0)], ranks), range(5, 5 + 400 * period, period)
    shares = [[offset for offset in offsets if stripe.holds(offset)] for stripe in stripes]
    assert sorted(offset for share in shares for offset in share) == list(offsets)
    assert min(map(len, shares)) > 0.8 * len(offsets) / ranks
    for stripe in stripes:
        assert stripe.next_from(7) == next(offset for offset in range(7, 99) if stripe.holds(offset))


def test_a_plan_with_fixed_stripes_is_read_as_it_was_saved(brokers):
    topic = brokers.topic()
    topic.send(numbers(0, 9))
    extent = {"topic": topic.name, "partition": 0, "start": 0, "stop": None, "stripe": 1, "stripes": 3}
    split = rec.Split("a stripe", extent, 1, endless=True)
    assert take(endless(topic.uri()).read_split(split, None), 3)[0] == [1, 4, 7]


def test_tombstones_are_passed_over(brokers, logged):
    topic = brokers.topic()
    topic.send([None, b'{"n": 1}', None, *numbers(2, 3), None])
    assert read(topic.uri())["n"].to_pylist() == [1, 2]
    reader = bounded(topic.uri())
    (last,) = filter(None, reader.read_split(reader.plan_splits(1)[0], at(4)))
    assert (last.rows.num_rows, last.cursor, logged) == (0, at(5), [])


def test_a_marker_that_compaction_has_emptied_is_passed_over(brokers, monkeypatch):
    topic = brokers.topic()
    for n in range(3):
        topic.send(numbers(n, n + 1))
    # A transactional control batch of producer 7, with no record. The mock cluster never compacts.
    body = struct.pack(">hiqqqhii", 0x30, 0, 0, 0, 7, 0, -1, 0)
    marker = struct.pack(">qiibI", 1, len(body) + 9, 0, 2, crc32c(body)) + body

    def compacted(fetched):
        return MemoryRecords(marker if fetched and struct.unpack_from(">q", fetched) == (1,) else fetched)

    monkeypatch.setattr("kafka.consumer.fetcher.MemoryRecords", compacted)
    assert read(topic.uri("max.partition.fetch.bytes=1"), input_fields=N)["n"].to_pylist() == [0, 2]


@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_from_the_middle_of_a_message(brokers, shuffle):
    topic = brokers.topic(2)
    topic.send(numbers(0, 50, 10), partition=0)
    topic.send(numbers(50, 100, 10), partition=1)
    first, second = open_source(topic.uri()), open_source(topic.uri())
    options = {"shuffle": shuffle, "shuffle_buffer_size": 2}
    with closing(first.to_batches(7, **options)) as batches:
        found = [next(batches) for _ in range(3)]
    topic.send(numbers(100, 110))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    found += second.to_batches(7, **options)
    assert sorted(n for batch in found for n in batch["n"].to_pylist()) == list(range(100))


def test_only_a_prefix_that_is_wholly_consumed_is_committed(brokers):
    topic = brokers.topic()
    topic.send(numbers(0, 60))
    uri = topic.uri(topic.group, "auto.offset.reset=earliest")
    ranged, striped = bounded(uri), endless(uri)
    ranges, stripes = ranged.plan_splits(3), striped.plan_splits(3)
    assert read(uri).num_rows == 60
    assert topic.committed() == {}
    for reader, splits, cursors, offset in [
        (ranged, ranges, [at(5), at(40), None], 5),
        (ranged, ranges, [at(20), None, at(60)], 20),
        (ranged, ranges, [at(20), at(40), at(60)], 60),
        (striped, stripes, [at(30), at(30), None], 2),
        (striped, stripes, [at(30), at(11), at(12)], 12),
        (striped, stripes, [at(58), at(59), at(60)], 59),  # In this turn, the stripes have 59, 57 and 58.
        (striped, stripes, [at(60), at(58), at(59)], 60),
    ]:
        reader.on_checkpoint(list(zip(splits, cursors, strict=True)))
        assert topic.committed() == {0: offset}


def test_a_saved_plan_is_refused_for_another_topic_or_mode(brokers):
    topic, other = brokers.topic(), brokers.topic()
    splits = endless(topic.uri()).plan_splits(1)
    topic.send(numbers(0, 3))
    endless(topic.uri("client.id=other")).check_plan(splits, 1)
    for reader in (endless(other.uri()), open_source(topic.uri())):
        with pytest.raises(rec.RecError, match=rf"begun on {topic.name} \(endless\)"):
            reader.check_plan(splits, 1)


def test_a_partition_that_the_plan_lacks_is_read_from_its_beginning(brokers):
    topic = brokers.topic(2)
    topic.send(numbers(0, 3), partition=1)
    reader = endless(topic.uri())
    splits = reader.plan_splits(1)
    assert reader.later_splits(splits) == []
    (added,) = reader.later_splits(splits[:1])
    assert added.endless
    assert take(reader.read_split(added, None), 3)[0] == [0, 1, 2]


def test_messages_lost_to_retention(brokers, logged):
    topic = brokers.topic()
    topic.send(numbers(0, 10))
    topic.commit(0, 2)
    brokers.fault("partition_delete_records", topic.name, 0, 6)
    with pytest.raises(rec.RecError, match="partition 0: offsets 2 to 5 were deleted before they were read"):
        list(bounded(topic.uri(topic.group)).to_batches(10))
    (rows,) = bounded(topic.uri(topic.group), on_data_loss="skip").to_batches(10)
    assert rows["n"].to_pylist() == [6, 7, 8, 9]
    assert sum("offsets 2 to 5 were deleted" in line for line in logged) == 1


@pytest.mark.parametrize(("reset", "start"), [("earliest", 6), ("latest", 10)])
def test_a_group_offset_older_than_retention_gives_way_to_the_reset_policy(brokers, logged, reset, start):
    topic = brokers.topic()
    topic.send(numbers(0, 10))
    topic.commit(0, 2)
    brokers.fault("partition_delete_records", topic.name, 0, 6)
    assert starts(endless(topic.uri(topic.group, f"auto.offset.reset={reset}"))) == [start]
    assert "the group's offset 2 is no longer kept" in logged[0]


def test_an_evaluation_topic_may_lose_its_oldest_messages(brokers, tmp_path, cli, monkeypatch):
    train, held_out = brokers.topic(), brokers.topic()
    train.send([stream(numbered_rows(1, 48))])
    held_out.send([stream(numbered_rows(1, 10)), stream(numbered_rows(11, 30))])
    job = write_job(tmp_path, {"uri": train.uri(), "bounded": True}, 48, eval_every_steps=1)
    loader = rec.create_dataloader(rec.load_job(job, [f"data.eval={held_out.uri()}"]), "eval")
    held_out.send([stream(numbered_rows(31, 70))])
    assert sum(batch.size for batch in loader) == 30

    on_call(
        monkeypatch,
        Stepper,
        "step",
        2,
        lambda: brokers.fault("partition_delete_records", held_out.name, 0, 1),
    )
    status, printed = cli("run", job, f"data.eval={held_out.uri()}", "train.early_stopping.metric=auc")
    assert status == 0, printed
    assert printed.count("Measuring step 1 again") == 1
    assert sum(batch.size for batch in loader) == 60


def test_a_place_beyond_the_end_is_never_skipped(brokers):
    topic = brokers.topic()
    topic.send(numbers(0, 3))
    reader = endless(topic.uri(), on_data_loss="skip")
    with pytest.raises(rec.RecError, match="ends at offset 3, but this run expects it to reach 9"):
        take(reader.read_split(reader.plan_splits(1)[0], at(9)), 1)


def test_an_unknown_topic_is_not_created(brokers):
    topic = brokers.topic()
    topic.name += "-not"
    for _ in range(2):
        with pytest.raises(rec.RecError, match="no such topic"):
            read(topic.uri())


def test_the_clients_debug_log_leaves_out_requests_to_log_in(caplog):
    from kafka.net.connection import log
    from kafka.protocol.sasl import SaslAuthenticateRequest, SaslHandshakeRequest

    import rec_kafka.clients  # noqa: F401

    with caplog.at_level(logging.DEBUG, "kafka"):
        for request in (SaslHandshakeRequest(mechanism="PLAIN"), SaslAuthenticateRequest(b"me hunter2")):
            log.debug("%s Request %d: %s", "a connection", 1, request)
    assert "PLAIN" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_long_outage_ends_reading_but_not_a_checkpoint_and_leaves_no_thread(brokers, logged):
    topic, threads = brokers.topic(), set(threading.enumerate())
    splits = endless(topic.uri()).plan_splits(1)
    reader = endless(topic.uri(topic.group), max_outage_seconds=0.3)
    unpinned = endless(f"kafka://{brokers.servers}/{topic.name}", max_outage_seconds=0.3)
    with brokers.down():
        for attempt in (lambda: take(reader.read_split(splits[0], None), 1), lambda: starts(unpinned)):
            with pytest.raises(rec.RecError, match=r"no broker has answered for 0\.3 s"):
                attempt()
        reader.on_checkpoint([(splits[0], at(0))])
        assert "offsets not committed" in logged[-1]
        assert reader.later_splits(splits) == []
    assert set(threading.enumerate()) <= threads
    assert logging.getLogger("kafka").level == logging.NOTSET
