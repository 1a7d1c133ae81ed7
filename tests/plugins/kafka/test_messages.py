"""The formats of messages, and what becomes of a bad one."""

import json

import pyarrow as pa
import pytest
from plugins.kafka.topics import numbers, open_source, read, schemaless, stream

import rec
from rec_kafka import KafkaReader

ROWS = pa.table({"id": [7, None, 9], "name": ["é", "", None], "tags": [[1.5], [], None]})
FIELDS = [{"name": "id", "type": "int64"}, {"name": "name", "type": "string"}]
FIELDS += [{"name": "tags", "type": "list<float64>"}]


def holding(brokers, messages, **settings):
    topic = brokers.topic()
    topic.send(messages, **settings)
    return topic.uri()


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_every_batch_of_a_stream_under_each_of_kafkas_codecs(brokers, codec):
    messages = [stream(ROWS, rows_in_a_batch=1), stream(ROWS.slice(0, 0)), stream(ROWS, "zstd")]
    uri = holding(brokers, messages, **{"compression.type": codec})
    assert read(uri) == pa.concat_tables([ROWS, ROWS])


def test_batches_without_a_schema_as_flink_compresses_them(brokers):
    messages = [schemaless(ROWS, codec) for codec in (None, "zstd", "lz4")]
    uri = holding(brokers, [*messages, messages[0] + messages[1]])
    assert (
        read(uri, input_fields=FIELDS, columns=["tags", "id"]).to_pylist()
        == ROWS.drop("name").to_pylist() * 5
    )
    with pytest.raises(rec.RecError, match="without a schema\n  Declare every column"):
        read(uri)


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_a_type_declared_too_narrow_is_not_read_as_garbage(brokers, codec):
    uri = holding(brokers, [schemaless({"n": range(rows)}, codec) for rows in (1, 100)])
    with pytest.raises(rec.RecError, match="offset 1: the column 'n' has wider values than int32"):
        read(uri, input_fields=[{"name": "n", "type": "int32"}], on_bad_message="skip")


def test_a_producer_may_add_and_reorder_columns_or_change_its_format(brokers):
    later = stream({"new": [0], "b": ["y"], "a": pa.array([2], pa.int32())})
    uri = holding(brokers, [stream({"a": [1], "b": ["x"]}), later, b'{"b": "z", "other": [{}], "a": 3}'])
    assert read(uri).to_pydict() == {"a": [1, 2, 3], "b": ["x", "y", "z"]}


def test_json_objects_alone_in_lines_or_indented(brokers):
    first, second, third = ROWS.to_pylist()
    lines = f"{json.dumps(second)}\r\n{json.dumps(third)}\n"
    uri = holding(brokers, [json.dumps(first, indent=2), lines, "{}"])
    assert read(uri).to_pylist() == [first, second, third, dict.fromkeys(first)]


def test_ids_in_json_keep_their_spelling(brokers):
    spellings = ["1.50", "18446744073709551617", "-0", "1e3"]
    messages = [
        f'{{"note": "a,\\"id\\":5", "id" : {id}, "seen": [18446744073709551615]}}' for id in spellings
    ]
    uri = holding(brokers, [*messages, '{"id": "007", "note": "2024-01-01", "seen": [3]}'])
    assert read(uri, text_columns=["id", "seen"]).to_pydict() == {
        "note": ['a,"id":5'] * 4 + ["2024-01-01"],
        "id": [*spellings, "007"],
        "seen": [[2**64 - 1]] * 4 + [[3]],
    }


def test_json_takes_declared_types(brokers):
    uri = holding(brokers, ['{"id": 1, "x": 1, "day": "2024-01-01", "weights": {"a": 0.5}}'])
    fields = [{"name": "id", "type": "string"}, {"name": "x", "type": "float32"}, "day"]
    rows = read(uri, input_fields=fields, columns=["id", "x", "day"])
    assert rows == pa.table({"id": ["1"], "x": pa.array([1], pa.float32()), "day": ["2024-01-01"]})


def test_a_type_that_json_cannot_give_is_no_fault_of_a_message(brokers):
    uri = holding(brokers, ['{"weights": {"a": 0.5}}'])
    with pytest.raises(rec.RecError, match="'weights' cannot be read from JSON"):
        read(uri, input_fields=[{"name": "weights", "type": "map<string,float>"}], on_bad_message="skip")


BAD = {
    "junk": ([b"\x00junk"], "neither Arrow nor a JSON object"),
    "empty": ([b""], "it is empty"),
    "cut short": ([stream({"n": range(99)})[:-300]], "bad message"),
    "no column": ([stream({"m": [1]})], "no column 'n'"),
    "other type": ([stream({"n": ["x"]})], "int64"),
    "json of another type": ([b'{"n": 1.5}'], "1.5"),
    "json that is no text": ([b'{"n": 1, "x": "\xff"}'], "UTF"),
    "json in halves": ([b'{"n": 50, "x":', b"{}}"], "not a whole JSON object"),
}


@pytest.mark.parametrize(("bad", "fault"), BAD.values(), ids=BAD)
def test_a_bad_message_stops_the_run_or_is_counted(brokers, logged, bad, fault):
    topic = brokers.topic(2)
    topic.send([*numbers(0, 2), b'{"n": 2}', *bad, b'{"n": 3}', *numbers(4, 6)], partition=1)
    with pytest.raises(rec.RecError, match=fault) as caught:
        read(topic.uri())
    assert caught.value.where == f"topic {topic.name}, partition 1, offset 3"
    assert read(topic.uri(), on_bad_message="skip")["n"].to_pylist() == list(range(6))
    assert f"partition 1: {len(bad)} bad messages skipped" in logged[-1]


def test_the_count_of_skipped_messages_survives_a_resume(brokers, logged):
    topic = brokers.topic()
    topic.send([b"junk", b'{"n": 0}', b"junk", b'{"n": 1}'])
    reader = open_source(topic.uri(), on_bad_message="skip")
    (split,) = reader.plan_splits(1)
    (chunk,) = filter(None, reader.read_split(split, {"offset": 2, "skipped": 1}))
    assert chunk.rows["n"].to_pylist() == [1]
    reader.on_checkpoint([(split, chunk.cursor)])
    assert logged[-1] == "2 bad messages skipped so far"


def test_the_columns_are_those_where_reading_starts_in_any_partition(brokers):
    topic = brokers.topic(3)
    with pytest.raises(rec.RecError, match="no message yet to tell the columns"):
        read(topic.uri())
    assert read(topic.uri(), input_fields=FIELDS).num_rows == 0
    topic.send([stream({"old": [1]}), stream({"new": [2]})], partition=2)
    topic.commit(2, 1)
    for start in (topic.group, "auto.offset.reset=latest"):
        assert KafkaReader(KafkaReader.Config(uri=[topic.uri(start)])).schema.names == ["new"]
