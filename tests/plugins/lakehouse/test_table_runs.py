import json
import signal

import counting
import pytest
from cluster import run_on_ranks
from interruptions import assert_same_export, on_call
from plugins.lakehouse.tables import Delta, Iceberg, numbers
from toy import JOB, rows

import rec
from rec.train.stepper import Stepper
from rec_lakehouse import reader

HOLDOUT = {"by": "row", "fraction": 0.2, "test_fraction": 0.2}


def define(project, train, **data):
    fitted = {"name": "price", "type": "raw", "normalizer": "method=zscore"}
    data = {"train": train, "label_fields": ["label"], "batch_size": 64, **data}
    project.define(data=data, features=[*JOB["features"][:3], fitted])


def change(table):
    table.delete("user < 5")
    table.append(rows(100, seed=2))


def stop_at(step, project, *overrides, action=lambda: None):
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, Stepper, "step", step, lambda: (action(), signal.raise_signal(signal.SIGTERM)))
        with pytest.raises(rec.Stopped):
            project.run(*overrides)


def test_a_job_on_a_table_that_changes_mid_epoch_resumes_bit_for_bit(create, project, monkeypatch):
    table, two = create(rows(640)), "train.num_epochs=2"
    define(project, table.source, holdout=HOLDOUT)
    expected = project.run_in("unbroken", two)
    stop_at(3, project, two, action=lambda: change(table))
    on_call(monkeypatch, Stepper, "step", 1, lambda: table.append(rows(50, seed=3)))
    found = project.run(two, "data.num_workers=1")
    assert_same_export(project.export, project.folder / "unbroken/export")
    assert (found.eval, found.test) == (expected.eval, expected.test)

    with pytest.raises(rec.RecError, match="has finished, on other files"):
        project.run(two)
    longer = project.run("train.num_epochs=3")
    assert longer.test.rows != expected.test.rows
    assert project.run("train.num_epochs=3").metrics == longer.metrics


def test_a_run_whose_snapshot_is_gone_says_so(create, project):
    table = create(rows(640))
    define(project, table.source)
    stop_at(3, project)
    version = table.version
    change(table)
    table.forget_history()
    reader._listed.clear()  # A new process has listed nothing.
    with pytest.raises(rec.RecError, match=rf"version {version}(.|\n)*vacuumed or has expired"):
        project.run()


def test_partitions_that_are_trained_on_are_not_evaluated_on(tmp_path, project):
    source = Delta(tmp_path, rows(640), by=["user"]).source
    first, rest = ({**source, "partitions": {"user": choice}} for choice in ({"last": 2}, {"first": 3}))
    define(project, source, eval=first)
    with pytest.raises(rec.RecError, match=r"among the files of data\.train"):
        project.run()
    define(project, rest, eval=first)
    assert project.run().eval.rows == sum(user < 3 for user in rows(640)["user"].to_pylist())
    define(project, first, eval=rest)
    with pytest.raises(rec.RecError, match="were trained on rows of"):
        project.run_in("next", f"train.warm_start={project.model_dir}")


def run_job(job):
    rec.run(rec.load_job(job))


def test_ranks_and_their_workers_take_each_row_once(tmp_path):
    table = Delta(tmp_path, counting.numbered_rows(1, 100))
    table.append(counting.numbered_rows(101, 150))
    table.delete("number = 7")
    job = counting.write_job(tmp_path, table.source, 150)
    job.write_text(job.read_text().replace("data:\n", "data:\n  num_workers: 1\n"))
    run_on_ranks(2, run_job, job)
    assert counting.times_seen(tmp_path) == [int(number != 7) for number in range(1, 151)]


def test_a_catalogs_credentials_are_in_no_file_and_no_message(tmp_path, project, monkeypatch):
    source, secret = Iceberg(tmp_path, rows(64)).source, "made-up-secret"
    source["catalog"] |= {"token": secret, "header.X-Team": secret}
    define(project, source)
    project.run()
    saved = [path.read_bytes() for path in project.model_dir.rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for content in saved)
    assert rec.run(rec.load_job(project.model_dir / "job.yaml")).step == 1

    def refuse(name, **properties):
        raise PermissionError(f"refused {json.dumps(properties)}")

    monkeypatch.setattr("pyiceberg.catalog.load_catalog", refuse)
    with pytest.raises(rec.RecError, match="refused") as refusal:
        numbers(source)
    assert secret not in str(refusal.value)
