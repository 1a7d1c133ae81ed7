"""Where partitions begin and end, where reading starts, and the offsets of a group."""

from collections.abc import Mapping
from typing import NamedTuple

from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition

from rec import RecError
from rec_kafka.outage import ask, log
from rec_kafka.topic import Topic

# A look-up by time reads the broker's disk, and times out if it covers many partitions.
_PARTITIONS_IN_A_LOOK_UP = 16


class Span(NamedTuple):
    """The offsets that a partition holds."""

    first: int
    end: int


def spans_of(topic: Topic, limit: float) -> dict[int, Span]:
    def question(consumer: KafkaConsumer, timeout_ms: int) -> dict[int, Span]:
        keys = [TopicPartition(topic.name, n) for n in sorted(consumer.partitions_for_topic(topic.name))]
        if not keys:
            remedy = "Check its name and your rights to it. rec creates no topics."
            raise RecError("the brokers know no such topic", where=str(topic), remedy=remedy)
        consumer.assign(keys)
        firsts, ends = consumer.beginning_offsets(keys, timeout_ms), consumer.end_offsets(keys, timeout_ms)
        return {key.partition: Span(firsts[key], ends[key]) for key in keys}

    return ask(topic, limit, question)


def starts_of(topic: Topic, spans: Mapping[int, Span], default_reset: str, limit: float) -> dict[int, int]:
    """By the timestamp, else the group's committed offset, else the reset policy."""
    if "start_timestamp_ms" in topic.options:
        return _starts_by_time(topic, spans, limit)
    starts = _committed(topic, list(spans), limit) if "group_id" in topic.options else {}
    reset = topic.options.get("auto_offset_reset", default_reset)
    if topic.options.get("auto_offset_reset") in ("earliest", "latest"):
        # Without a policy in the URI, the offset stands, and reading reports the loss.
        for partition in [n for n, offset in starts.items() if offset < spans[n].first]:
            offset = starts.pop(partition)
            what = f"the group's offset {offset} is no longer kept, so auto.offset.reset={reset} applies"
            log.warning("%s, partition %d: %s", topic, partition, what)
    for partition in sorted(spans.keys() - starts.keys()):
        if reset == "error":
            raise RecError(
                "no offset is committed, and auto.offset.reset is error",
                where=f"{topic}, partition {partition}",
                remedy="Set it to earliest or latest, or give start.timestamp.ms.",
            )
        starts[partition] = spans[partition].first if reset == "earliest" else spans[partition].end
    return starts


def commit(topic: Topic, offsets: Mapping[int, int], limit: float) -> None:
    wanted = {TopicPartition(topic.name, n): OffsetAndMetadata(at, "", -1) for n, at in offsets.items()}
    ask(topic, limit, lambda consumer, timeout_ms: consumer.commit(wanted, timeout_ms), in_group=True)


def _committed(topic: Topic, partitions: list[int], limit: float) -> dict[int, int]:
    def question(consumer: KafkaConsumer, timeout_ms: int) -> dict[int, int]:
        found = {n: consumer.committed(TopicPartition(topic.name, n), False, timeout_ms) for n in partitions}
        return {partition: offset for partition, offset in found.items() if offset is not None}

    return ask(topic, limit, question, in_group=True)


def _starts_by_time(topic: Topic, spans: Mapping[int, Span], limit: float) -> dict[int, int]:
    # A partition with nothing so new starts at its end.
    starts = {partition: span.end for partition, span in spans.items()}
    keys = [TopicPartition(topic.name, partition) for partition in spans]

    def question(consumer: KafkaConsumer, timeout_ms: int) -> None:
        consumer.assign(keys)
        while keys:
            times = dict.fromkeys(keys[:_PARTITIONS_IN_A_LOOK_UP], topic.options["start_timestamp_ms"])
            for key, found in consumer.offsets_for_times(times, timeout_ms).items():
                if found is not None:
                    starts[key.partition] = min(found.offset, starts[key.partition])
            del keys[:_PARTITIONS_IN_A_LOOK_UP]

    ask(topic, limit, question)
    return starts
