"""Reading, writing and checkpoints on S3 and OSS, through the real drivers."""

import io
import logging
import os
import shutil
import signal
from collections import Counter
from functools import cache
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from commands import REC, Command, run_rec, wait_until
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile
from interruptions import assert_same_export
from object_stores import DROP, oss, s3, store  # noqa: F401

import rec
from rec.io.file_systems import locate
from rec.io.files import fetching
from rec.runtime.stores import outage
from rec.runtime.stores.drivers import S3, Oss

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setenv("REC_MAX_OUTAGE_SECONDS", "20")
    monkeypatch.setattr(outage, "_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(outage, "_QUIET_SECONDS", 0)


@cache
def wide(rows=400_000, columns=21):
    draw = np.random.default_rng(0)
    return pa.table({f"c{n}": draw.integers(0, 1 << 62, rows) for n in range(columns)})


def parquet(table, **options):
    pq.write_table(table, content := io.BytesIO(), use_dictionary=False, compression="none", **options)
    return content.getvalue()


def csv(table):
    pa.csv.write_csv(table, content := io.BytesIO())
    return content.getvalue()


def read(uri, columns=rec.ALL_COLUMNS):
    return pa.Table.from_batches(list(rec.open_reader(uri, columns=columns).to_batches(8192)))


def write(uri, table):
    with rec.open_writer(uri, table.schema) as output:
        for rows in table.to_batches(8192):
            output.write(rows)


def read_shuffled_plan(uri, columns, ranks):
    """The sum of `c0`, with the cache emptied before each split, as if another process read it."""
    reader, total = rec.open_reader(uri, columns=columns), 0
    for split in reader.make_shuffled_plan(ranks).splits:
        fetching.cache.clear()
        for chunk in reader.read_split(split, None):
            total += int(chunk.rows["c0"].to_numpy().astype(np.uint64).sum())
    return total % 2**64


@pytest.mark.parametrize("ranks", [1, 2])
def test_two_columns_of_21_cost_about_a_tenth(oss, ranks):
    uri = oss.put("a.parquet", content := parquet(wide(), row_group_size=50_000))
    assert read_shuffled_plan(uri, ["c0", "c7"], ranks) == wide()["c0"].to_numpy().astype(np.uint64).sum()
    assert oss.fetched < 1.15 * len(content) * 2 / 21
    assert len(oss.requests) < 45


def test_neighbouring_columns_and_row_groups_share_requests(store):
    table = wide().slice(0, 40_000)
    uri = store.put("a.parquet", content := parquet(table, row_group_size=1000))
    assert read(uri) == table
    assert store.fetched == len(content)
    assert sum(bool(request.fetched) for request in store.requests) <= 6


def test_a_long_column_is_fetched_once_in_pieces(oss, monkeypatch):
    monkeypatch.setattr(fetching, "_PIECE_BYTES", 1 << 20)
    monkeypatch.setattr(fetching, "CACHE_BYTES", 1 << 20)
    table = wide().select(["c0", "c1", "c2"])
    uri = oss.put("a.parquet", content := parquet(table, data_page_size=1 << 16))
    assert read(uri, ["c0", "c2"]) == table.select(["c0", "c2"])
    assert oss.fetched < 1.1 * len(content) * 2 / 3
    assert max(request.fetched for request in oss.requests) <= 1 << 20


@pytest.mark.parametrize("is_quoted", [False, True])
def test_csv_is_fetched_at_most_twice_with_its_cuts(oss, monkeypatch, is_quoted):
    monkeypatch.setattr(fetching, "CACHE_BYTES", 6 << 20)
    table = pa.concat_tables([wide().select(["c0", "c1"])] * 3)
    content = csv(table.cast(pa.schema({"c0": pa.int64(), "c1": pa.string() if is_quoted else pa.int64()})))
    uri = oss.put("a.csv", content)
    reader = rec.open_reader(uri, columns=["c0"])
    rec.open_reader(uri, columns=["c0"]).make_plan(4)
    plan = reader.make_shuffled_plan(1)
    rows = sum(chunk.rows.num_rows for split in plan.splits for chunk in reader.read_split(split, None))
    assert rows == len(table)
    assert oss.fetched < 2.2 * len(content) + (6 << 20)  # Judging the columns takes a fixed amount.
    assert len(oss.requests) < 8 * len(plan.splits) + 60


@pytest.mark.parametrize(("suffix", "encode"), [("csv", csv), ("parquet", parquet)])
def test_planning_asks_once_for_each_small_file(store, suffix, encode):
    for n in range(40):
        store.put(f"days/{n}.{suffix}", encode(pa.table({"n": [n, n], "m": [1, 2]})))
    reader = rec.open_reader(f"{store.uri}/days/*.{suffix}", columns=["n"])
    assert len(reader.make_shuffled_plan(1).splits) == len(reader.contents()) == 40
    assert not reader.is_outdated()
    assert sum(request.key.endswith(suffix) and "*" not in request.key for request in store.requests) == 40
    assert len(store.requests) < 2 * 40


def test_many_small_files_are_judged_again_once_they_change(put, tmp_path):
    for n in range(70):
        put(f"t/{n:02}.csv", "a,b\n1,2\n")
    assert read(str(tmp_path / "t"), ["a", "b"])["a"].to_pylist() == [1] * 70
    put("t/00.csv", "b;a\n1;2\n")
    assert read(str(tmp_path / "t"), ["a", "b"])["a"].to_pylist() == [2] + [1] * 69


def test_a_listing_goes_on_past_its_first_page(oss):
    for n in range(1005):
        oss.put(f"days/{n}.csv", b"n\n1\n")
    assert len(rec.DatasetScanner(f"{oss.uri}/days").scan()) == 1005


def test_a_key_with_two_slashes_is_not_lost_in_silence(store):
    for key in ("t/a.csv", "t//", "t//_SUCCESS"):
        store.put(key, b"n\n1\n")
    assert len(rec.DatasetScanner(f"{store.uri}/t").scan()) == 1
    store.put("t//b.csv", b"n\n2\n")
    for uri in (f"{store.uri}/t", f"{store.uri}/t/*.csv"):
        with pytest.raises(rec.RecError, match=r"t//b\.csv: .* two slashes"):
            rec.DatasetScanner(uri).scan()


@pytest.mark.parametrize("key", ["export.uri", "train.checkpoint.uri", "data.train", "train.warm_start"])
def test_keys_in_the_uri_of_a_bucket_are_refused_and_not_shown(store, project, cli, key):
    uri = store.uri.replace("://", "://someone:hunter2/made+up@")
    status, printed = cli("run", project.job_file, f"{key}={uri}/a.csv")
    assert (status, "cannot hold keys" in printed, "hunter2" in printed) == (2, True, False), printed


def test_markers_of_folders_are_no_data(store, put, tmp_path):
    for name in ("t/day=1/a.parquet", "t/day=1_$folder$", "t/day=1/_$folder$"):
        content = parquet(pa.table({"n": [1]})) if name.endswith("parquet") else b""
        store.put(name, content)
        put(name, content)
    store.put("t/", b"")
    store.put("t/day=2/", b"")
    for uri in (f"{store.uri}/t", f"{store.uri}/t/*", str(tmp_path / "t"), str(tmp_path / "t/*")):
        assert read(uri).to_pylist() == [{"n": 1, "day": "1"}]


def test_a_file_that_is_replaced_while_it_is_read_is_refused(s3):
    uri = s3.put("a.csv", b"n\n" + b"1\n" * 200_000)
    [file] = rec.DatasetScanner(uri).scan()
    with file.open() as stream:
        stream.read(10)
        s3.put("a.csv", b"n\n" + b"2\n" * 200_000)
        with pytest.raises(OSError, match="has changed"):
            stream.read()


@pytest.mark.parametrize("part_bytes", [5 << 20, 50 << 20])
def test_a_large_output_arrives_whole_through_failed_requests(store, monkeypatch, part_bytes):
    monkeypatch.setattr(S3, "part_bytes", part_bytes)
    monkeypatch.setattr(Oss, "part_bytes", part_bytes)
    store.fail(503, 2, lambda request: request.method == "PUT")
    store.fail(DROP, 1, lambda request: request.method == "POST")
    write(f"{store.uri}/out/a.parquet", table := wide().select(["c0", "c1"]))
    assert store.keys() == ["out/a.parquet"]
    assert pq.read_table(io.BytesIO(store.get("out/a.parquet"))) == table


@pytest.mark.parametrize("status", [503, DROP])
@pytest.mark.parametrize("kind", ["listing", "HEAD", "GET"])
def test_an_outage_is_waited_out_with_one_warning(store, caplog, monkeypatch, status, kind):
    monkeypatch.setattr(logging.getLogger("rec"), "propagate", True)
    store.put("t/a.csv", b"n\n1\n2\n")
    store.fail(status, 3, lambda request: kind == (request.method if request.key else "listing"))
    assert read(f"{store.uri}/t")["n"].to_pylist() == [1, 2]
    assert len({id(each) for each in caplog.records if "does not answer" in each.message}) == 1


def test_an_outage_past_the_limit_is_not_taken_for_a_missing_file(store, monkeypatch):
    monkeypatch.setenv("REC_MAX_OUTAGE_SECONDS", "0.05")
    filesystem, path = locate(store.put("a", b"x"))
    with store.outage(), pytest.raises(rec.RecError, match=r"has not answered for 0\.05 s \(HTTP 503\)"):
        filesystem.exists(path)
    assert filesystem.exists(path)


def test_what_cannot_succeed_is_not_asked_again(store):
    with pytest.raises(rec.RecError, match="no such file"):
        read(f"{store.uri}/absent.csv")
    uri = store.put("a.csv", b"n\n1\n")
    store.requests.clear()
    with store.outage(403), pytest.raises(rec.RecError, match="access is denied"):
        read(uri)
    assert max(Counter(map(repr, store.requests)).values()) <= 2


def test_a_mistyped_bucket_is_refused_and_not_created(store):
    with pytest.raises(rec.RecError, match="no such bucket"):
        write(f"{store.uri}x/a.csv", pa.table({"n": [1]}))
    with pytest.raises(rec.RecError, match="no such bucket"):
        read(f"{store.uri}x/a.csv")
    assert f"{store.name}x" not in store.server.names()


def test_oss_takes_its_key_from_either_set_of_variables(oss, monkeypatch):
    uri = oss.put("a.csv", b"n\n1\n")
    monkeypatch.delenv("OSS_ACCESS_KEY_ID")
    with pytest.raises(rec.RecError, match="OSS_ACCESS_KEY_ID"):
        read(uri)
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_ID", "made-up-key")
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_SECRET", "made-up-secret")
    assert read(uri)["n"].to_pylist() == [1]


@pytest.mark.long
def test_a_run_reads_in_forked_workers_and_resumes_from_the_store(store, project, cli):
    data = store.put("train.parquet", (project.folder / "train.parquet").read_bytes())
    options = [f"data.train={data}", "data.num_workers=2", "train.num_epochs=2"]
    unbroken = project.run_in("unbroken", *options)
    options.append(f"train.checkpoint.uri={store.uri}/saved")
    store.fail(503, 2, lambda request: request.method == "PUT" and request.key.endswith(".distcp"))
    project.run(*options, "train.num_steps=7")
    shutil.rmtree(project.model_dir)

    store.fail(DROP, 2, lambda request: request.key.endswith("checkpoint.json"))
    status, printed = cli("run", project.job_file, *options)
    assert (status, "Resuming after step 7." in printed) == (0, True), printed
    assert_same_export(project.export, unbroken.export_dir)


def test_a_place_that_takes_no_checkpoint_is_found_before_training(oss, project, cli):
    oss.fail(403, when=lambda request: request.method == "PUT")
    status, printed = cli("run", project.job_file, f"train.checkpoint.uri={oss.uri}/saved")
    assert (status, "checkpoints cannot be written here" in printed) == (2, True), printed
    assert not any("step-" in request.key for request in oss.requests)


def test_sigterm_does_not_wait_out_an_outage_of_a_save(oss, project, cli, monkeypatch):
    def terminate(request):
        is_save = request.key.endswith(".distcp")
        if is_save and not signals:
            signals.append(os.kill(os.getpid(), signal.SIGTERM))
        return is_save

    signals = []
    monkeypatch.setenv("REC_MAX_OUTAGE_SECONDS", "3600")
    monkeypatch.setattr(outage, "_STOPPING_SECONDS", 0)
    oss.fail(when=terminate)
    status, printed = cli("run", project.job_file, f"train.checkpoint.uri={oss.uri}/saved")
    assert (status, "asked to stop while the store does not answer" in printed) == (143, True), printed


@pytest.mark.long
def test_two_ranks_fetch_their_own_row_groups_and_save_to_the_store(oss, project):
    table = wide().append_column("label", pa.array(wide()["c1"].to_numpy() % 2 == 0))
    content = parquet(table, row_group_size=50_000)
    project.define(
        data={"train": oss.put("a.parquet", content), "label_fields": ["label"], "batch_size": 50_000},
        features=[
            {"name": name, "type": "id", "hash_bucket_size": 9, "embedding_dim": 4} for name in ("c0", "c7")
        ],
    )
    saved = f"train.checkpoint.uri={oss.uri}/saved"
    status, _, printed = run_rec(project.folder, "run", project.job_file, saved, "--nproc", 2)
    assert status == 0, printed
    assert any(key.endswith("checkpoint.json") for key in oss.keys())  # noqa: SIM118
    # After the checkpoint, the export reads a sample for its statistics.
    training = takewhile(lambda each: not each.key.endswith("checkpoint.json"), oss.requests)
    fetched = sum(each.fetched for each in training if each.key == "a.parquet")
    assert 0.99 < fetched / (len(content) * 2 / 21) < 1.3


def test_a_driver_that_reads_ahead_is_asked_only_for_what_is_needed(bucket, monkeypatch):
    class ReadingAhead(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(part := content[start:end]))
            return part

    def open_ahead(self, path, mode="rb", cache_type="readahead", **options):
        return ReadingAhead(self, path, block_size=50 << 20, cache_type=cache_type)

    fetched, content = [], parquet(table := wide().select(["c0", "c1"]), row_group_size=50_000)
    MemoryFileSystem().pipe_file(f"{bucket}/a.parquet", content)
    monkeypatch.setattr(MemoryFileSystem, "_open", open_ahead)
    assert read(f"{bucket}/a.parquet") == table
    assert sum(fetched) == len(content)


def test_sigterm_does_not_wait_out_an_outage_of_reading(oss, project):
    data = oss.put("train.parquet", (project.folder / "train.parquet").read_bytes())
    options = [f"data.train={data}", "train.num_epochs=100000", "train.checkpoint.every_steps=5"]
    with Command(
        project.folder, REC, "run", project.job_file, *options, REC_MAX_OUTAGE_SECONDS="3600"
    ) as run:
        wait_until(lambda: project.checkpoint_steps() or run.process.poll() is not None)
        oss.fail()
        wait_until(lambda: "does not answer" in run.stderr() or run.process.poll() is not None)
        run.process.terminate()
        status, _, printed = run.finish()
    assert (status, "Stopped after step" in printed) == (143, True), printed
