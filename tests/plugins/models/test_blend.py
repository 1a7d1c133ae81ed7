"""The retrieval model that fuses others by rank."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import yaml
from plugins.serve.served import serving

import rec
from rec.task import check, evaluate, export
from rec_models.blend import task
from rec_models.blend.fusion import Fusion, Proposals, chosen_fusion
from rec_models.blend.model import part_jobs

ITEMS = pa.table({"item": [f"{n:03}" for n in range(30)], "kind": list("abc") * 10, "price": list(range(30))})
ID = {"type": "id", "vocab": {}, "embedding_name": "item", "embedding_dim": 8}
SASREC = {"type": "sasrec", "history": ["history"], "num_layers": 1}
JOB = {
    "model_dir": "run",
    "data": {"train": "train.csv", "eval": "eval.csv", "test": "test.csv", "batch_size": 64},
    "retrieval": {
        "item_id_field": "item",
        "user_id_field": "user",
        "seen_field": "history",
        "exclude_seen": True,
        "items": "items.csv",
        "sampler": {"type": "negative", "num_sample": 8},
    },
    "features": [
        {"name": "item", **ID},
        {"name": "history", "expression": "user:history", "sequence_length": 4, "sequence_delim": "|", **ID},
    ],
    "model": {
        "type": "blend",
        "models": [SASREC, "item_knn"],
        "weights": [1, 2],
        "rank_offset": 3,
        "candidates": 8,
    },
    "metrics": ["hit_rate@3"],
    "train": {"num_steps": 1, "report": False, "tensorboard": False},
}
COUNTING = ["features=[]", "train={report: false, tensorboard: false}", "retrieval.sampler=null"]


def walks(count, seed):
    """Each user steps through the items by ones and twos."""
    random = np.random.default_rng(seed)
    paths = (random.integers(0, 30, (count, 1)) + random.integers(1, 3, (count, 4)).cumsum(1)) % 30
    return pa.table(
        {
            "user": [f"u{seed}-{n}" for n in range(count)],
            "item": [f"{path[-1]:03}" for path in paths],
            "history": ["|".join(f"{n:03}" for n in path[-2::-1]) for path in paths],
        }
    )


USERS = walks(40, 2)


def job_in(folder, *overrides):
    if not (folder / "job.yaml").exists():
        for name, table in {
            "train": walks(200, 0),
            "eval": walks(60, 1),
            "test": USERS,
            "items": ITEMS,
        }.items():
            pyarrow.csv.write_csv(table, folder / f"{name}.csv")
        (folder / "job.yaml").write_text(yaml.safe_dump(JOB))
    return rec.load_job(folder / "job.yaml", overrides)


def counting_job(folder, model, *overrides):
    return job_in(
        folder, *COUNTING, 'retrieval.item_id_delim="|"', f"model={{type: blend, {model}}}", *overrides
    )


def lists_in(table):
    lists = {}
    for entry in table.to_pylist():
        lists.setdefault(entry["row"], {})[entry["item"]] = entry["score"]
    return list(lists.values())


def fused_by_hand(folder, k, depth=8, **options):
    scores = [Counter() for _ in range(len(USERS))]
    for name, weight in {"sasrec": 1, "item_knn": 2}.items():
        part = rec.load_model(folder / "run/parts" / name / "export")
        for entry in part.recommend(USERS, depth, **options).to_pylist():
            scores[entry["row"]][entry["item"]] += weight / (3 + entry["rank"])
    return scores, [sorted(each.values())[::-1][:k] for each in scores]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blend")
    rec.run(job_in(folder))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return rec.load_model(folder / "run/export")


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (5, {}),
        (20, {}),
        (5, {"exclude_seen": False}),
        (5, {"where": {"kind": "a"}, "exclude": ["003"]}),
        (2, {"only": ["001", "011", "021"]}),
    ],
)
def test_lists_are_fused_by_weighted_reciprocal_rank(folder, model, k, options):
    scores, best = fused_by_hand(folder, k, max(k, 8), **options)
    for found, own, expected in zip(
        lists_in(model.recommend(USERS, k, **options)), scores, best, strict=True
    ):
        assert len(found) == k
        assert list(found.values()) == pytest.approx(expected)
        assert found == pytest.approx({item: own[item] for item in found})


def test_a_cap_holds_for_the_fused_list_and_leaves_it_full(model):
    for found in lists_in(model.recommend(USERS, 6, cap={"kind": 2})):
        assert sorted(int(item) % 3 for item in found) == [0, 0, 1, 1, 2, 2]


def test_it_follows_a_fresh_table_of_items(model):
    fresh = model.with_items(ITEMS.set_column(2, "price", pa.array(range(30, 0, -1))))
    for each, expected in ((model, {"000", "001", "002"}), (fresh, {"028", "029"})):
        assert set(each.recommend(USERS, 5, where={"price": {"max": 2}})["item"].to_pylist()) == expected


def test_neighbours_are_fused_too(model):
    found = model.similar("010", 3, exclude=["011"])
    assert len(found) == 3
    assert "012" in found["item"].to_pylist()
    assert not {"010", "011"} & set(found["item"].to_pylist())


def test_the_metrics_are_those_of_the_export_beside_each_model_alone(folder, model):
    def hit_rate(model):
        lists = lists_in(model.recommend(USERS, 3))
        return {
            "hit_rate@3": pytest.approx(
                np.mean([x in y for x, y in zip(USERS["item"].to_pylist(), lists, strict=True)])
            )
        }

    saved = json.loads((folder / "run/metrics.json").read_text())
    assert saved["metrics"] == hit_rate(model)
    assert saved["baselines"]["item_knn alone"] == hit_rate(
        rec.load_model(folder / "run/parts/item_knn/export")
    )
    assert evaluate(job_in(folder)).metrics == saved["eval"]["metrics"]
    assert check(job_in(folder), 50).tables


def test_the_export_stands_alone_for_the_command_and_the_server(folder, model, tmp_path, cli):
    moved = shutil.copytree(export(job_in(folder)), tmp_path / "moved")
    expected, output = model.recommend(USERS, 4)["item"].to_pylist(), tmp_path / "top.csv"
    assert cli("recommend", moved, "--input", folder / "test.csv", "--output", output, "-k", 4)[0] == 0
    assert pyarrow.csv.read_csv(output)["item"].to_pylist() == list(map(int, expected))
    with serving(moved) as server:
        request = {"rows": USERS.select(["history"]).to_pylist(), "k": 4}
        assert server.scores(request, "/v1/recommend")["item"] == expected


def test_a_model_that_does_not_help_gets_no_weight_and_is_not_exported(tmp_path):
    result = rec.run(counting_job(tmp_path, "models: [item_knn, item_knn]"))
    assert json.loads((result.export_dir / "fusion.json").read_text())["weights"] == [1, 0]
    assert [path.name for path in result.export_dir.glob("model-*")] == ["model-0"]
    alone = rec.load_model(tmp_path / "run/parts/item_knn/export").recommend(USERS, 5)["item"]
    assert rec.load_model(result.export_dir).recommend(USERS, 5)["item"] == alone


def test_the_filters_of_the_job_hold_and_cannot_be_lifted_later(tmp_path):
    options = "models: [popular, popular]", "retrieval.cap={kind: 1}"
    result = rec.run(counting_job(tmp_path, *options, "retrieval.where={kind: [a, b]}"))
    for found in lists_in(rec.load_model(result.export_dir).recommend(USERS, 3)):
        assert sorted(int(item) % 3 for item in found) == [0, 1]
    with pytest.raises(rec.RecError, match=r"retrieval\.where was"):
        evaluate(counting_job(tmp_path, *options))
    pyarrow.csv.write_csv(ITEMS.set_column(1, "kind", pa.array(["a"] * 30)), tmp_path / "items.csv")
    for command in (evaluate, export):
        with pytest.raises(rec.RecError, match="this table has changed"):
            command(counting_job(tmp_path, *options, "retrieval.where={kind: [a, b]}"))


def test_a_finished_blend_refuses_to_train_longer(folder):
    with pytest.raises(rec.RecError, match="num_steps was 1 and is now 5"):
        rec.run(job_in(folder, "train.num_steps=5"))


def test_a_stopped_run_goes_on_after_its_last_finished_model(folder, tmp_path, monkeypatch):
    trained, train_into = [], task._train_into

    def failing_once(name, job, into):
        trained.append(name)
        if len(trained) == 2:
            raise KeyboardInterrupt
        train_into(name, job, into)

    monkeypatch.setattr(task, "_train_into", failing_once)
    with pytest.raises(KeyboardInterrupt):
        rec.run(job_in(tmp_path))
    assert (
        rec.run(job_in(tmp_path)).metrics == json.loads((folder / "run/metrics.json").read_text())["metrics"]
    )
    assert trained == ["sasrec", "item_knn", "item_knn"]


def test_the_search_finds_the_best_mixture_and_offset():
    def measure(fusion):
        return -abs(np.subtract(fusion.weights, (0.7, 0, 0.3))).sum() - abs(fusion.rank_offset - 20)

    assert chosen_fusion(measure, 3, None, None) == Fusion((0.7, 0, 0.3), 20)
    assert chosen_fusion(measure, 3, [1, 1, 1], None) == Fusion((1, 1, 1), 20)


def test_a_tie_goes_to_the_earlier_model_and_not_to_the_lower_index():
    items, scores = Proposals([np.array([[7, -1]]), np.array([[2, -1]])]).best(Fusion((1, 1), 0), 3)
    assert (items.tolist(), scores.tolist()) == ([[7, 2, -1]], [[1, 1, -np.inf]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.models=[item_knn]"], "at least 2"),
        (["model.models=[item_knn, deepfm]"], "deepfm is not a retrieval model"),
        (["model.models=[item_knn, popular]"], "features: this has no effect on item_knn"),
        (["features=[]"], "for sasrec, features"),
        (["model.weights=[1]"], "1 weights for 2 models"),
        (["model.weights=[0, 0]"], "every weight is 0"),
        (["model.weights=null", "data.eval=null"], "nothing to choose them by"),
        (["retrieval.eval_negatives=5"], "no effect on blend"),
    ],
)
def test_a_job_that_cannot_work_is_refused(folder, overrides, message):
    with pytest.raises(rec.RecError, match=message):
        job_in(folder, *overrides)


def test_the_example_trains_the_sasrec_of_its_own_job(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    examples = Path(__file__).resolve().parents[3] / "examples/beauty"
    parts, own = part_jobs(rec.load_job(examples / "blend.yaml")), rec.load_job(examples / "job.yaml")
    assert list(parts) == ["sasrec", "item_knn"]
    keys = {"features", "model", "retrieval"}
    assert parts["sasrec"].model_dump(include=keys) == own.model_dump(include=keys)
    assert parts["sasrec"].train.model_dump(exclude={"report"}) == own.train.model_dump(exclude={"report"})


def test_the_export_is_measured_as_its_job_is(folder, model):
    of_export, of_job = evaluate(model, folder / "eval.csv"), evaluate(job_in(folder))
    assert (of_export.metrics, of_export.baselines) == (of_job.metrics, of_job.baselines)
