import json
import signal
import sys
from pathlib import Path

import counting
import pyarrow as pa
import pyarrow.csv as csv
import pytest
import yaml
from cluster import RankError, run_on_ranks
from interruptions import on_call
from plugins.odps.tables import read

import rec
from rec.cli.main import main
from rec.plugins import installed, registry
from rec.train.stepper import Stepper
from rec_odps import retries, writer

TABLE = "odps://shop/tables/clicks"
ROWS = 403
DATASETS = ["OdpsDataset", "OdpsDatasetV1"]


def counting_job(folder, service, dataset="OdpsDataset"):
    service.reorders, service.batch_rows = True, 5
    for day, (first, last) in enumerate([(1, 300), (301, 301), (302, ROWS)]):
        service.put(f"{TABLE}/dt={day}", counting.numbered_rows(first, last))
    job = counting.write_job(folder, {"uri": TABLE, "type": dataset}, ROWS, checkpoint={"every_steps": 3})
    return [
        str(job),
        f"plugins={json.dumps([counting.__file__, str(Path(__file__).with_name('killing.py'))])}",
    ]


def run_jobs(*jobs):
    retries.FIRST_WAIT, writer.BLOCK_BYTES = 0.002, 1000
    for arguments in jobs:
        assert main(["run", *arguments]) == 0


def run_until_killed(ranks, step, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILL_AT_STEP", str(step))
        with pytest.raises(RankError, match="ended with status"):
            run_on_ranks(ranks, run_jobs, arguments)


@pytest.mark.parametrize(
    ("dataset", "ranks", "options"),
    [
        ("OdpsDataset", 1, ["data.shuffle=true", "data.shuffle_buffer_size=2", "data.num_workers=2"]),
        ("OdpsDataset", 2, ["data.train.ordered=true"]),
        ("OdpsDatasetV1", 1, []),
        ("OdpsDatasetV1", 2, ["data.shuffle=true", "data.shuffle_buffer_size=2"]),
    ],
)
@pytest.mark.long
def test_a_killed_trainer_on_a_failing_service_sees_every_row_once(
    service, tmp_path, dataset, ranks, options
):
    arguments = [*counting_job(tmp_path, service, dataset), *options]
    faults = ["short", 429, None, "cut", 500, 503, "lost"]
    service.fail("read", *faults)
    run_until_killed(ranks, 6, arguments)
    assert sum(counting.times_seen(tmp_path)) == 6 * 16 * ranks
    service.fail("read", *faults)
    service.fail("session", 429, 502)
    if ranks == 1:
        assert main(["run", *arguments]) == 0
    else:
        run_on_ranks(ranks, run_jobs, arguments)
    assert counting.times_seen(tmp_path) == [1] * ROWS
    assert not any(service.faults.values())


def test_the_remedy_for_an_expired_session_works_and_no_output_holds_a_secret(
    service, tmp_path, cli, monkeypatch
):
    monkeypatch.setenv("ALIBABA_CLOUD_SECURITY_TOKEN", service.TOKEN)
    arguments = [*counting_job(tmp_path, service), "data.shuffle=false"]
    service.fail("read", None, 403)
    assert cli("run", *arguments)[0] == 2
    trained = sum(counting.times_seen(tmp_path))
    assert 0 < trained < ROWS
    service.clock += 25
    status, refusal = cli("run", *arguments)
    assert status == 2
    assert "expired the read session" in refusal
    assert "model_dir=NEW train.warm_start=OLD/checkpoints/step-N" in refusal
    newest = max(tmp_path.glob("run/checkpoints/step-*"))
    service.fail("read", 500)
    status, printed = cli("run", *arguments, f"model_dir={tmp_path}/new/run", f"train.warm_start={newest}")
    assert status == 0, printed
    assert "Trying again" in printed
    assert sorted(counting.times_seen(tmp_path / "new")) == [1] * (ROWS - trained) + [2] * trained

    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"job.yaml", "checkpoint.json", "export.json"} <= {path.name for path in files}
    everything = b"".join(path.read_bytes() for path in files) + (refusal + printed).encode()
    assert not [
        each for each in (service.KEY_ID, service.SECRET, service.TOKEN) if each.encode() in everything
    ]


@pytest.mark.parametrize("partition", ["", "/dt=1"])
def test_an_epoch_resumes_on_a_changed_table_but_a_finished_run_is_refused(
    service, tmp_path, cli, monkeypatch, partition
):
    service.put(TABLE + partition, counting.numbered_rows(1, 48))
    job = counting.write_job(tmp_path, TABLE, 64)
    on_call(monkeypatch, Stepper, "step", 1, lambda: signal.raise_signal(signal.SIGTERM))
    assert cli("run", job)[0] == 143
    service.put(TABLE + partition, counting.numbered_rows(17, 64))
    assert cli("run", job)[0] == 0
    assert counting.times_seen(tmp_path) == [1] * 48 + [0] * 16
    status, printed = cli("run", job)
    assert status == 2
    assert f"{TABLE}{partition} has changed" in printed
    assert cli("run", job, "train.num_epochs=2")[0] == 0
    assert counting.times_seen(tmp_path) == [1] * 16 + [2] * 32 + [1] * 16
    assert "already finished" in cli("run", job, "train.num_epochs=2")[1]


def test_each_epoch_reads_the_partitions_as_they_are_when_it_begins(service, tmp_path, cli, monkeypatch):
    service.put(f"{TABLE}/dt=1", counting.numbered_rows(1, 16))
    on_call(
        monkeypatch, Stepper, "step", 1, lambda: service.put(f"{TABLE}/dt=2", counting.numbered_rows(17, 32))
    )
    assert cli("run", counting.write_job(tmp_path, TABLE, 32, num_epochs=3))[0] == 0
    assert counting.times_seen(tmp_path) == [3] * 16 + [2] * 16


def encoding_job(folder, source, output, **more):
    features = [{"name": "kind", "type": "id", "expression": "item:item", "vocab_list": ["i1", "i2"]}]
    features[0]["embedding_dim"] = 4
    job = {"data": {"train": source, "label_fields": ["label"]}, "features": features, **more}
    if output:
        job |= {"output": output, "encode": {"keep": ["number"]}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return str(folder / "job.yaml")


def assert_encoded(rows, count):
    rows = rows.sort_by("number").to_pydict()
    assert rows["number"] == list(range(1, count + 1))
    assert rows["label"] == [n % 7 % 2 for n in rows["number"]]
    # Ids 0 and 1 are those of the default and of words outside the vocabulary.
    assert rows["kind"] == [[{1: 2, 2: 3}.get(n % 7, 1)] for n in rows["number"]]


def test_two_ranks_write_an_output_with_one_commit_even_if_one_has_no_row(service, tmp_path):
    service.reorders, jobs = True, []
    for count in (1, 3000):
        service.put(f"{TABLE}{count}", counting.numbered_rows(1, count))
        (folder := tmp_path / str(count)).mkdir()
        jobs.append([encoding_job(folder, f"{TABLE}{count}", f"{TABLE}_encoded/size={count}")])
    service.fail("write", 429, "lost")
    run_on_ranks(2, run_jobs, *jobs)
    for count in (1, 3000):
        assert_encoded(service.rows(f"{TABLE}_encoded/size={count}"), count)
    assert [len(json.loads(request.body)["CommitMessages"]) for request in service.asked("commit")] == [1, 2]


def test_with_only_the_core_a_table_is_encoded_and_a_model_is_asked_for(
    warehouse, tmp_path, cli, monkeypatch
):
    absent = ["rec-csv", "rec-kafka", "rec-models", "rec-parquet", "rec-tools"]
    entries, version = registry.entry_points(), installed._version
    entries = type(entries)(entry for entry in entries if entry.dist.name not in absent)
    monkeypatch.setattr(registry, "entry_points", lambda **wanted: entries.select(**wanted))
    monkeypatch.setattr(installed, "_version", lambda name: None if name in absent else version(name))
    for name in absent:
        monkeypatch.setitem(sys.modules, name.replace("-", "_"), None)
    source = warehouse.put("clicks", counting.numbered_rows(1, 30))

    status, printed = cli("run", encoding_job(tmp_path, source, warehouse.uri("encoded")))
    assert status == 0, printed
    assert_encoded(warehouse.rows("encoded"), 30)
    status, printed = cli("run", encoding_job(tmp_path, source, None, model="deepfm", model_dir="run"))
    assert status == 2
    assert "pip install rec-models" in printed


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.long
def test_movielens_has_the_rows_of_its_csv_trains_and_is_scored(shared, warehouse, tmp_path, cli, dataset):
    uris = {}
    for name in ("train", "valid"):
        path = shared / f"data/movielens-100k/{name}.csv"
        text = csv.ConvertOptions(column_types={"release_year": pa.string(), "zip_code": pa.string()})
        rows = csv.read_csv(path, convert_options=text)
        uris[name] = warehouse.put(name, rows)
        order = [(column, "ascending") for column in rows.column_names]
        assert read(uris[name], dataset).sort_by(order) == rows.sort_by(order)

    train, valid = (json.dumps({"uri": uri, "type": dataset}) for uri in uris.values())
    changes = [f"model_dir={tmp_path}", f"data.train={train}", f"data.eval={valid}", "train.num_epochs=1"]
    result = rec.run(rec.load_job(shared / "jobs/movielens.yaml", changes))
    assert result.metrics["auc"] > 0.72

    for source, output in [(valid, warehouse.uri("scores/dt=1")), (path, tmp_path / "scores.parquet")]:
        status, printed = cli(
            "predict", tmp_path / "export", "--input", source, "--output", output, "--keep", "user_id,item_id"
        )
        assert status == 0, printed
    expected = pa.Table.from_batches(rec.open_reader(str(tmp_path / "scores.parquet")).to_batches(4096))
    found = read(warehouse.uri("scores/dt=1"), dataset)

    assert found.column_names == [*expected.column_names, "dt"]
    score = expected.column_names[-1]

    def by_pair(scores):
        return {(int(row["user_id"]), int(row["item_id"])): row[score] for row in scores.to_pylist()}

    assert len(found) == 10_000
    assert by_pair(found) == pytest.approx(by_pair(expected), abs=1e-5)


def test_an_epoch_on_the_tunnel_replaces_sessions_that_have_grown_old(service, tmp_path, monkeypatch):
    job = rec.load_job(counting_job(tmp_path, service, "OdpsDatasetV1")[0])
    loader = rec.create_dataloader(job)
    service.clock += 25
    with pytest.raises(rec.RecError, match="expired the read session"):
        list(loader)
    monkeypatch.setattr(type(loader.reader), "plan_seconds", 0)
    assert sum(batch.size for batch in loader) == ROWS


def test_an_ordered_source_is_not_shuffled_and_an_output_is_no_part_of_the_input(service, tmp_path, cli):
    job = counting_job(tmp_path, service)[0]
    with pytest.raises(rec.RecError, match=r"data\.shuffle: an ordered source"):
        rec.load_job(job, ["data.train.ordered=true", "data.shuffle=true"])
    status, printed = cli("encode", job, "--input", TABLE, "--output", f"{TABLE}/dt=9")
    assert (status, "become part of it" in printed) == (2, True)
