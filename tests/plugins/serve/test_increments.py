"""Incremental exports, from the run that writes them to the readers. The truth is the run's whole export."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import torch
from plugins.serve.served import JOBS, serving
from safetensors.torch import load_file
from toy import JOB, exported_weights, rows

import rec
from rec.export.precision import StoredTable
from rec.task import update_model

USER, ITEM, *OTHERS = JOB["features"]
FEATURES = [USER, ITEM | {"hash_bucket_size": 70_000}, *OTHERS]
ROWS = rows(100, seed=5).select(["user", "item", "tags", "price", "history"])


class Online:
    """A run that is resumed for one more step at a time, and publishes each."""

    def __init__(self, project, *overrides, uri=None, **keys):
        project.define(**{"features": FEATURES} | keys)
        self.project, self.folder, self._steps = project, project.folder / "published", count(1)
        self.uri = uri or str(self.folder)
        self._overrides = ["export.increments=3", f"export.uri={self.uri}", "data.eval=null", *overrides]

    def step(self, *overrides):
        self.project.run(*self._overrides, f"train.num_steps={next(self._steps)}", *overrides)
        return rec.load_model(self.project.export, copy=True)

    def version(self, number):
        (folder,) = self.folder.glob(f"versions/{number:06d}-*")
        return folder

    def numbers(self):
        return sorted(int(folder.name[:6]) for folder in self.folder.glob("versions/*"))

    def chain(self):
        return [
            int(link["folder"][9:15])
            for link in json.loads((self.folder / "export.json").read_text())["chain"]
        ]


def assert_same(model, whole):
    assert (model.export_id, model.step) == (whole.export_id, whole.step)
    assert model.predict(ROWS).equals(whole.predict(ROWS))


def served_scores(client):
    answer = client.post({"rows": ROWS.drop_columns("history").to_pylist()})
    assert answer.status == 200
    return answer.headers["Rec-Step"], tuple(torch.tensor(answer.json["score"]).tolist())


def scores_of(model):
    return str(model.step), tuple(model.predict(ROWS)["score"].to_pylist())


def catch_up(client):
    client.watcher.check()
    client.watcher.check()


ZCH = {key: ITEM[key] for key in ("name", "type", "embedding_dim")} | {
    "zch": {"zch_size": 24, "eviction_interval": 1}
}


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        (["export.tables=int8"], {}),
        (["export.tables=fp16"], {}),
        (["train.sparse_optimizer={type: adamw, lr: 0.1, weight_decay: 0.1}"], {}),
        ([], {"features": [USER, ZCH]}),
        ([], JOBS["retrieval"] | {"features": FEATURES[:2]}),
    ],
    ids=["int8", "fp16", "all rows move", "zero collision", "retrieval"],
)
def test_increments_give_the_whole_exports_scores(project, bucket, overrides, keys):
    run = Online(project, *overrides, uri=f"{bucket}/model", **keys)
    first = run.step()
    before, _, whole = first.predict(ROWS), run.step(), run.step()
    second = rec.load_model(run.uri)
    assert_same(second, whole)
    assert not whole.predict(ROWS).equals(before)
    if "adamw" in str(overrides) or ZCH in keys.get("features", ()):  # Their chains soon begin again.
        first, whole = second, run.step()
        before = first.predict(ROWS)
    assert_same(updated := update_model(first, run.uri), whole)
    assert first.predict(ROWS).equals(before)
    if whole.item_id_field:
        assert (updated.item_vectors() == whole.item_vectors()).all()
        assert updated.recommend(ROWS).equals(whole.recommend(ROWS))


def test_a_live_run_publishes_only_the_rows_that_changed(project):
    run = Online(project)
    run.step()
    before = exported_weights(project.export)["tables.item"].clone()
    whole = run.step()
    after = exported_weights(project.export)["tables.item"]
    file = project.manifest()["tables"]["item"]["file"]
    sent = load_file(run.version(2) / "increment" / file)
    assert sent["row_numbers"].tolist() == (before != after).any(1).nonzero().flatten().tolist()
    assert not (run.version(2) / file).exists()
    assert_same(rec.load_model(run.version(2)), whole)

    copy = project.folder / "copy"
    for name in rec.export_files(run.folder):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(run.folder / name, copy / name)
    assert_same(rec.load_model(copy), whole)

    frozen = ["train.sparse_optimizer={type: sgd, lr: 1.0e-30}", "train.num_steps=1"]
    warm = project.run_in("warm", f"train.warm_start={run.folder}", *frozen)
    assert torch.allclose(exported_weights(Path(warm.export_dir))["tables.item"], after, rtol=0, atol=1e-20)


def test_chains_stay_bounded_and_kept_versions_whole(project, cli):
    run = Online(project)
    run.step("train.num_steps=6", "train.export_every_steps=1")
    assert (run.numbers(), run.chain()) == ([1, 2, 3, 4, 5, 6], [5])
    listed = cli("versions", run.uri)[1].splitlines()[1:]
    assert [(line.split()[0], line.endswith("increment")) for line in listed] == [
        ("4", True),
        ("5", False),
        ("6", True),
    ]
    fourth = rec.load_model(run.version(4))
    cli("rollback", run.uri, "--to", "4")
    assert fourth.step == 4
    assert_same(rec.load_model(run.uri), fourth)
    for number in "56":
        cli("rollback", run.uri, "--to", number)
    whole = run.step("train.num_steps=7")
    assert (run.numbers(), run.chain()) == ([5, 6, 7], [5, 6])
    assert_same(rec.load_model(run.uri), whole)

    (run.version(5) / "tables/1.safetensors").write_bytes(b"")
    assert "000005" in cli("rollback", run.uri)[1]
    assert run.chain() == [5, 6]


@pytest.mark.parametrize("is_published", [True, False])
def test_a_server_applies_increments_under_load(project, is_published):
    run = Online(project)
    expected, answers = [scores_of(run.step())], []
    with serving(run.folder if is_published else project.export) as client, ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            expected.append(scores_of(run.step()))
            if not is_published:  # It must not need the table's file.
                table = (project.export / "tables/1.safetensors").rename(project.folder / "aside")
            applying = pool.submit(catch_up, client)
            while not applying.done():
                answers.append(served_scores(client))
            assert served_scores(client) == expected[-1]
            if not is_published:
                table.rename(project.export / "tables/1.safetensors")
        assert set(answers) <= set(expected)
        assert client.figure("rec_model_increments_total") == 2


def test_gaps_are_mended_by_whole_exports(project, cli):
    run = Online(project)
    first = scores_of(run.step())
    with serving(run.folder) as client:
        run.step()
        rows_file = run.version(2) / "increment/tables/1.safetensors"
        rows_file.write_bytes(rows_file.read_bytes()[:-4] + b"oops")
        catch_up(client)
        assert served_scores(client) == first
        assert str(rows_file) in client.get("/healthz").json["problem"]

        third = scores_of(run.step())
        catch_up(client)
        assert (served_scores(client), run.chain()) == (third, [])

        run.step("export.uri=null")
        fifth = scores_of(run.step())
        catch_up(client)
        assert (served_scores(client), run.chain()) == (fifth, [])

        cli("rollback", run.uri)
        catch_up(client)
        assert served_scores(client) == third
        assert client.figure("rec_model_increments_total") == 0


def test_changed_rows_pile_up_and_leave_earlier_tables_alone():
    random = torch.Generator().manual_seed(0)
    weight = torch.rand(70_000, 4, generator=random)
    pairs = [(StoredTable({"weight": weight}), weight.clone())]
    for _ in range(6):  # Enough for the changed rows to be joined with the table once.
        numbers = torch.randperm(70_000, generator=random)[:5000].sort().values
        values, (table, expected) = torch.rand(5000, 4, generator=random), pairs[-1]
        pairs.append((table.with_rows(numbers, {"weight": values}), expected.index_copy(0, numbers, values)))
    for table, expected in pairs:
        assert torch.equal(table(torch.arange(70_000)), expected)


def test_a_network_cannot_be_sent_in_increments(project):
    with pytest.raises(rec.RecError, match="holds all the tables"):
        project.job("export.increments=5", "export.network=pt2")
