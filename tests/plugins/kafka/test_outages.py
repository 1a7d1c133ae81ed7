"""Brokers that are down, slow or failing."""

import signal
import threading
import time
from contextlib import closing

import pytest
from counting import numbered_rows, times_seen, write_job
from interruptions import on_call
from plugins.kafka.topics import bounded, endless, numbers, stream, take

import rec
from rec.train.stepper import Stepper

FETCH, LIST_OFFSETS, STORAGE_ERROR = 1, 2, 56


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("rec_kafka.fetcher._PROBE_AFTER_SECONDS", 0.1)


def test_a_short_outage_is_ridden_out_however_long_reading_has_gone_well(brokers, logged, quick, monkeypatch):
    topic = brokers.topic()
    reader = endless(topic.uri("request.timeout.ms=500"), max_outage_seconds=60)
    with closing(reader.read_split(reader.plan_splits(1)[0], None)) as chunks:
        topic.send(numbers(0, 3))
        assert take(chunks, 3)[0] == [0, 1, 2]
        monotonic = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)
        logged.clear()
        with brokers.down():
            while not logged:
                assert next(chunks) is None
        topic.send(numbers(3, 6))
        assert take(chunks, 3)[0] == [3, 4, 5]
    assert "partition 0: no broker answers; trying for up to 60 s" in logged[0]
    assert "the brokers are back" in logged[1]


def test_a_broker_that_takes_five_seconds_over_offsets_is_waited_for(own_brokers, logged, monkeypatch):
    monkeypatch.setattr("rec_kafka.outage._SLOW_SECONDS", 1)
    topic = own_brokers.topic()
    topic.send(numbers(0, 5))
    own_brokers.fault("broker_push_request_error_rtts", 1, LIST_OFFSETS, 1, 0, 5000)
    reader = bounded(topic.uri("request.timeout.ms=600000"), max_outage_seconds=30)
    assert reader.plan_splits(1)[0].size == 5
    assert "a request is still open" in logged[0]
    assert "back after 5 s" in logged[1] or "back after 6 s" in logged[1]


@pytest.mark.parametrize("failures", [12, 400])
def test_fetches_that_keep_failing_count_as_an_outage(own_brokers, logged, quick, failures):
    topic = own_brokers.topic()
    topic.send(numbers(0, 5))
    reader = bounded(topic.uri(), max_outage_seconds=60 if failures == 12 else 1)
    [split] = reader.plan_splits(1)
    for _ in range(failures):
        own_brokers.fault("broker_push_request_error_rtts", 1, FETCH, 1, STORAGE_ERROR, 100)
    with closing(reader.read_split(split, None)) as chunks:
        if failures == 12:
            assert take(chunks, 5)[0] == [0, 1, 2, 3, 4]
            assert "fetches bring nothing" in logged[0]
        else:
            with pytest.raises(rec.RecError, match="for 1 s"):
                take(chunks, 5)


def test_sigterm_during_an_outage_saves_and_the_rerun_reads_the_rest(own_brokers, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("rec.runtime.stopping.GRACE_SECONDS", 0.2)
    topic = own_brokers.topic()
    topic.send([stream(numbered_rows(1, 32))])
    source = {"uri": topic.uri(topic.group, "request.timeout.ms=60000"), "bounded": True}
    job = write_job(tmp_path, source, 32, num_epochs=2, checkpoint={"every_epochs": None})
    terminate = threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM))

    def fail():
        own_brokers.fault("broker_set_down", 1)
        terminate.start()

    on_call(monkeypatch, Stepper, "step", 2, fail)
    status, printed = cli("run", job)
    assert status == 143, printed
    assert "offsets not committed" not in printed  # That would have taken the whole request timeout.
    assert times_seen(tmp_path) == [1] * 32
    own_brokers.fault("broker_set_up", 1)
    assert cli("run", job)[0] == 0
    assert times_seen(tmp_path) == [2] * 32
