"""Whole jobs that train from a topic and write to one."""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cluster import RankError, run_on_ranks
from commands import wait_until
from counting import numbered_rows, times_seen, write_job
from plugins.kafka.topics import read, stream

import rec
from rec.io.writer import open_writer, resolve_sink
from rec.plugins.registry import Plugins
from rec_kafka import fetcher, outage

SECRETS = "sasl.username=LTAIuser&sasl.password=a@hunter+2#%26hunter"


def send(topic, first, last):
    """Messages of 25 rows, which batches of 16 cut."""
    topic.send([stream(numbered_rows(n, min(n + 24, last))) for n in range(first, last + 1, 25)])


def follow(job, overrides):
    fetcher._PROBE_AFTER_SECONDS, outage._SLOW_SECONDS = 0.2, 1
    (job.parent / f"{os.environ['RANK']}.pid").write_text(str(os.getpid()))
    with (job.parent / "log").open("a") as log:
        os.dup2(log.fileno(), 2)
    with pytest.raises(rec.Stopped):
        rec.run(rec.load_job(job, overrides))


class Trainer:
    """Ranks that run beside the test."""

    def __init__(self, ranks, job, *overrides):
        self._folder, self._ranks, self.failure = job.parent, ranks, None
        overrides = ["data.batch_wait_seconds=0.05", "train.checkpoint.every_minutes=0.01", *overrides]
        self._thread = threading.Thread(target=self._run, args=(job, overrides))

    def _run(self, job, overrides):
        try:
            run_on_ranks(self._ranks, follow, job, overrides)
        except RankError as error:
            self.failure = error

    def __enter__(self):
        self._others = set(multiprocessing.active_children())
        self._thread.start()
        return self

    def __exit__(self, *error):
        for process in set(multiprocessing.active_children()) - self._others:
            process.kill()
        self._thread.join()

    def wait_until(self, condition):
        wait_until(lambda: condition() or not self._thread.is_alive())
        assert not self.failure, self.failure

    def stop(self, number):
        for rank in range(self._ranks):
            with suppress(ProcessLookupError):
                os.kill(int((self._folder / f"{rank}.pid").read_text()), number)
        self._thread.join()


@pytest.mark.parametrize(("ranks", "partitions", "workers"), [(1, 2, 2), (2, 1, 0), (2, 2, 0)])
@pytest.mark.long
def test_every_row_once_through_a_kill_and_an_outage(brokers, tmp_path, ranks, partitions, workers):
    """A second partition stays idle, and a lone one is striped over the ranks."""
    topic, log = brokers.topic(partitions), tmp_path / "log"
    source = {"uri": topic.uri(topic.group, "auto.offset.reset=earliest"), "max_outage_seconds": 100}
    job, workers = write_job(tmp_path, source, 900), f"data.num_workers={workers}"
    send(topic, 1, 200)
    with Trainer(
        ranks, job, workers, "train.checkpoint.every_minutes=60", "train.checkpoint.every_steps=5"
    ) as run:
        run.wait_until(topic.committed)
        run.stop(signal.SIGKILL)
    saved = times_seen(tmp_path)
    assert 0 < sum(saved) < 200
    assert all(saved[: 25 * topic.committed()[0]])

    send(topic, 201, 500)
    with Trainer(ranks, job, workers) as run:
        run.wait_until(lambda: topic.committed()[0] == 20)
        reported = log.read_text().count("no broker answers")
        with brokers.down():
            run.wait_until(lambda: log.read_text().count("no broker answers") > reported)
        send(topic, 501, 900)
        run.wait_until(lambda: topic.committed()[0] == 36)
        run.stop(signal.SIGTERM)
    assert not run.failure
    assert times_seen(tmp_path) == [1] * 900


def test_no_secret_is_in_what_a_run_prints_or_leaves(brokers, tmp_path, cli):
    if "sasl" in brokers.query:
        pytest.skip("these brokers need other credentials")
    topic, scores = brokers.topic(), brokers.topic()
    send(topic, 1, 50)
    twice = f"{brokers.servers},{brokers.servers}"
    source, sink = (each.uri(SECRETS).replace(brokers.servers, twice) for each in (topic, scores))
    job = write_job(tmp_path, f"{source}&{topic.group}&auto.offset.reset=earliest", 50, num_steps=3)
    predict = ["predict", tmp_path / "run/export", "--trust-plugins", "--input", source]
    outcomes = [
        cli("check", job),
        cli("run", job, f"data.eval={source}"),
        cli(*predict, "--output", sink),
        cli("run", job, f"model_dir={tmp_path}/other", "data.label_fields=[absent]"),
        cli("run", job, f"data.eval={source}&hunter3=x"),
        cli(*predict, "--output", f"{sink}&hunter3"),
    ]
    assert [status for status, _ in outcomes] == [0, 0, 0, 2, 2, 2], outcomes
    assert read(scores.uri()).num_rows == 50
    left = [path.read_bytes() for path in tmp_path.glob("*/**/*") if path.is_file()]
    assert topic.name in (tmp_path / "run/job.yaml").read_text()
    for content in [*left, *(printed.encode() for _, printed in outcomes)]:
        assert b"hunter" not in content
        assert b"LTAI" not in content


def write_parts(uri, failing_rank):
    import torch.distributed as dist

    world = rec.World(dist.get_rank(), dist.get_world_size(), dist.group.WORLD)
    rows = numbered_rows(1, 10).slice(5 * world.rank, 5)
    with open_writer(resolve_sink(uri, Plugins()), rows.schema, world) as output:
        output.write(rows)
        assert world.rank != failing_rank


def test_ranks_send_only_when_all_have_their_rows(brokers):
    topic = brokers.topic(2)
    with pytest.raises(RankError):
        run_on_ranks(2, write_parts, topic.uri(), 1)
    assert topic.messages() == []
    run_on_ranks(2, write_parts, topic.uri(f"transactional.id={topic.name}"), None)
    assert read(topic.uri("check.crcs=false")).sort_by("number") == numbered_rows(1, 10)


@pytest.mark.long
def test_movielens_goes_through_topics_and_its_scores_come_back(brokers, shared, tmp_path, cli):
    uris = {}
    for name, format in {"train": "arrow", "valid": "json"}.items():
        path = shared / f"data/movielens-100k/{name}.csv"
        rows = pa.Table.from_batches(rec.open_reader(str(path), text_columns=["zip_code"]).to_batches(2048))
        uris[name] = brokers.topic(4).uri("compression.type=zstd")
        with rec.open_writer(f"{{uri: '{uris[name]}', format: {format}}}", rows.schema) as output:
            output.write(rows)
        order = [("user_id", "ascending"), ("item_id", "ascending")]
        assert read(uris[name]).sort_by(order) == rows.sort_by(order)

    settings = [f"model_dir={tmp_path}/run", f"data.eval={uris['valid']}", "train.num_epochs=1"]
    settings += [f"data.train={{uri: '{uris['train']}', bounded: true}}"]
    result = rec.run(rec.load_job(shared / "jobs/movielens.yaml", settings))
    assert result.metrics["auc"] > 0.65

    scores, file = brokers.topic(2).uri(), tmp_path / "scores.parquet"
    for source, sink in [(uris["valid"], scores), (path, file)]:
        status, printed = cli(
            "predict", result.export_dir, "--input", source, "--output", sink, "--keep", "user_id,item_id"
        )
        assert status == 0, printed
    found, expected = read(scores).sort_by(order).to_pydict(), pq.read_table(file).sort_by(order).to_pydict()
    assert found == {name: pytest.approx(values, abs=1e-5) for name, values in expected.items()}


def test_an_export_samples_the_latest_messages_though_the_stream_starts_after_them(brokers):
    uri = brokers.topic(1).uri("auto.offset.reset=latest")
    with rec.open_writer(uri, (rows := numbered_rows(1, 20)).schema) as output:
        output.write(rows)
    source = rec.open_reader(uri).config.model_copy(update={"bounded": False}).already_read()
    assert sum(map(len, source.component(source).to_batches(8))) == 20
