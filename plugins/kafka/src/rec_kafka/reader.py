"""Rows from Kafka topics."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import pyarrow as pa

from rec import BaseReader, Chunk, RecError, Split
from rec_kafka import offsets
from rec_kafka.config import KafkaReaderConfig
from rec_kafka.decoder import Decoder, schema_in
from rec_kafka.fetcher import Fetched, Fetcher
from rec_kafka.outage import log
from rec_kafka.stretches import Stretch, consumed, in_ranges, in_stripes
from rec_kafka.topic import Topic

_LATEST_MESSAGES = 8192
_SAMPLE_MESSAGES = 256
_SAMPLE_BYTES = 1 << 20
_SAMPLE_PARTITIONS = 4
_ASIDE_SECONDS = 3.0
"""The most that a checkpoint waits for the brokers, for each question, unless the URI sets a timeout."""


class KafkaReader(BaseReader):
    """Reads Kafka topics whose messages are Arrow or JSON."""

    # A cursor holds the next `offset` and the number of messages `skipped`.

    Config = KafkaReaderConfig
    config: KafkaReaderConfig

    def __init__(self, config: KafkaReaderConfig, **selection: Any) -> None:
        super().__init__(config, **selection)
        self.keeps_plan = config.is_training
        self._planned: list[Stretch] = []

    @cached_property
    def _topics(self) -> dict[str, Topic]:
        return {topic.name: topic for topic in self.config.topics}

    def read_schema(self) -> pa.Schema:
        if self.config.declared_schema:
            return self.config.declared_schema
        stretches, is_past = self._sample_stretches()
        sample = [message for each in stretches for message in self._sample(each)[:: -1 if is_past else 1]]
        where = ", ".join(map(str, self._topics.values()))
        try:
            schema = schema_in(sample, self.text_columns)
        except RecError as error:
            raise error.within(where) from None
        if schema is None:
            what = "no message that is Arrow or a JSON object" if sample else "no message yet"
            remedy = "Declare them in `input_fields`, each with its type."
            raise RecError(f"there is {what} to tell the columns", where=where, remedy=remedy)
        return schema

    def plan_splits(self, parts: int) -> list[Split]:
        partitions = [
            Stretch(name, partition, start, max(start, span.end) if self.config.bounded else None)
            for name, partition, span, start in self._starts()
        ]
        self._planned = partitions
        cut = in_ranges if self.config.bounded else in_stripes
        return [stretch.split() for stretch in cut(partitions, parts)]

    def is_outdated(self) -> bool:
        """Evaluations read the same messages for as long as the topic keeps them all."""
        limit = self.config.max_outage_seconds
        spans = {name: offsets.spans_of(topic, limit) for name, topic in self._topics.items()}
        return any(
            each.start != each.stop and each.start < spans[each.topic][each.partition].first
            for each in self._planned
        )

    def check_plan(self, splits: Sequence[Split], parts: int) -> None:
        saved = _described({split.extent.get("topic", split.origin) for split in splits}, splits[0].endless)
        if saved != (now := _described(set(self._topics), self.config.is_endless)):
            remedy = "Undo the change, or train in another model_dir."
            raise RecError(f"this run was begun on {saved}, and is now given {now}", remedy=remedy)

    def read_split(self, split: Split, cursor: Any) -> Iterator[Chunk | None]:
        stretch = Stretch(**split.extent)
        skipped = cursor["skipped"] if cursor else 0

        def on_bad(offset: int, fault: str) -> None:
            nonlocal skipped
            if self.config.on_bad_message == "error":
                remedy = "Mend the producer, declare types in `input_fields`, or set `on_bad_message: skip`."
                raise RecError(f"bad message: {fault}", where=f"offset {offset}", remedy=remedy)
            skipped += 1
            if skipped.bit_count() == 1:  # Ever more rarely, so that a broken producer cannot fill the log.
                log.warning("%s, offset %d: skipped bad message %d: %s", split.origin, offset, skipped, fault)

        decoder = Decoder(self.selected_schema, self.config.declared_schema, on_bad)
        no_rows = pa.RecordBatch.from_pylist([], self.selected_schema)
        reached = _offset(stretch, cursor)
        with closing(self._fetches(stretch, reached)) as fetches:
            for messages, offset in fetches:
                try:
                    rows = decoder.decode(messages)
                except RecError as error:
                    raise error.within(split.origin) from None
                # The cursor also moves past tombstones and markers, or a commit would stop short of them.
                has_moved, reached = offset > reached, offset
                yield Chunk(rows or no_rows, {"offset": offset, "skipped": skipped}) if has_moved else None
        if skipped:
            log.warning("%s: %d bad messages skipped before offset %d", split.origin, skipped, stretch.stop)

    def on_checkpoint(self, cursors: Sequence[tuple[Split, Any]]) -> None:
        if skipped := sum(cursor["skipped"] for _, cursor in cursors if cursor):
            log.warning("%d bad messages skipped so far", skipped)
        places = [(Stretch(**split.extent), cursor) for split, cursor in cursors]
        for topic in self._topics.values():
            if "group_id" in topic.options:
                own = [(each, _offset(each, cursor)) for each, cursor in places if each.topic == topic.name]
                try:
                    offsets.commit(topic, consumed(own), self._aside_seconds(topic))
                except RecError as error:
                    log.warning(
                        "%s: offsets not committed, but the checkpoint has them: %s", topic, error.what
                    )

    def later_splits(self, splits: Sequence[Split]) -> list[Split]:
        known = {(split.extent["topic"], split.extent["partition"]) for split in splits}
        added = []
        for name, topic in self._topics.items() if self.config.is_endless else ():
            try:
                spans = offsets.spans_of(topic, self._aside_seconds(topic))
            except RecError as error:
                log.warning("%s: new partitions will be looked for later: %s", topic, error.what)
                continue
            # From 0 and not from the first offset that is left, so that a loss is noticed.
            added += [Stretch(name, partition, 0) for partition in spans if (name, partition) not in known]
        return [stretch.split() for stretch in added]

    def _aside_seconds(self, topic: Topic) -> float:
        seconds = topic.request_seconds if "request_timeout_ms" in topic.options else _ASIDE_SECONDS
        return min(seconds, self.config.max_outage_seconds)

    def _starts(self) -> Iterator[tuple[str, int, offsets.Span, int]]:
        reset, limit = "earliest" if self.config.bounded else "latest", self.config.max_outage_seconds
        for name, topic in self._topics.items():
            spans = offsets.spans_of(topic, limit)
            if self.config._looks_back and "start_timestamp_ms" not in topic.options:
                starts = {n: max(span.first, span.end - _LATEST_MESSAGES) for n, span in spans.items()}
            else:
                starts = offsets.starts_of(topic, spans, reset, limit)
            yield from ((name, partition, span, starts[partition]) for partition, span in spans.items())

    def _fetches(
        self, stretch: Stretch, offset: int, *, any_left: bool = False
    ) -> Generator[Fetched, None, None]:
        skip_lost = any_left or self.config.on_data_loss == "skip"
        topic = self._topics[stretch.topic]
        return Fetcher(topic, stretch, offset, self.config.max_outage_seconds, skip_lost).fetches()

    def _sample_stretches(self) -> tuple[list[Stretch], bool]:
        """The first messages that will be read. If none is there yet, the latest before them, and True."""
        coming, past = [], []
        for name, partition, (first, end), start in self._starts():
            if (start := max(start, first)) < end:
                coming.append(Stretch(name, partition, start, min(end, start + _SAMPLE_MESSAGES)))
            elif first < end:
                past.append(Stretch(name, partition, max(first, end - _SAMPLE_MESSAGES), end))
        return (coming or past)[:_SAMPLE_PARTITIONS], not coming

    def _sample(self, stretch: Stretch) -> list[Any]:
        sample: list[Any] = []
        with closing(self._fetches(stretch, stretch.start, any_left=True)) as fetches:
            for messages, _ in fetches:
                sample += messages
                if sum(message.serialized_value_size for message in sample) >= _SAMPLE_BYTES:
                    break
        return sample


def _offset(stretch: Stretch, cursor: Any) -> int:
    return int(cursor["offset"]) if cursor else stretch.start


def _described(topics: set[str], endless: bool) -> str:
    return f"{', '.join(sorted(topics))} ({'endless' if endless else 'bounded'})"
