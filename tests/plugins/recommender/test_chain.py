"""The model `recommender`, on a small shop whose users each keep to one of four categories."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml

import rec
from rec_recommender.fitting import Fitting
from rec_recommender.jobs import PartJob
from rec_recommender.measures import list_intervals
from rec_recommender.report import sections

DAYS, PERIOD, ITEMS = 60, 10, 80
FEW_TREES = {"type": "lightgbm", "num_trees": 30}
CATEGORIES = ["tea", "tools", "toys", "books"]


def shop_events(users: int = 240, *, repeats: bool = True) -> pd.DataFrame:
    """Odd users keep to three favourites, and even ones roam their category, so no one source suits both."""
    random, rows = np.random.default_rng(0), []
    for user in range(users):
        own = user // 2 % 4 * 20 + random.permutation(20)
        items = random.choice(own[:3], 12) if repeats and user % 2 else own[:12]
        rows += zip([f"u{user}"] * 12, items, np.sort(random.choice(DAYS, 12, replace=False)), strict=True)
    events = pd.DataFrame(rows, columns=["who", "what", "day"])
    return events.assign(what="i" + events["what"].astype(str), quantity=1)


def shop_items() -> pd.DataFrame:
    categories = np.repeat(CATEGORIES, 20)
    return pd.DataFrame(
        {
            "what": [f"i{item}" for item in range(ITEMS)],
            "title": [f"{category} number{item}" for item, category in enumerate(categories)],
            "category": categories,
            "price": np.arange(ITEMS) % 20,
        }
    )


def write_job(folder: Path, events: pd.DataFrame, *, items: pd.DataFrame | None = None, **model) -> Path:
    folder.mkdir(exist_ok=True)
    events.to_csv(folder / "events.csv", index=False)
    log = {"events": "events.csv", "user": "who", "item": "what", "time": "day"}
    log["positive"] = {"quantity": {"min": 1}}
    if items is not None:
        items.to_csv(folder / "items.csv", index=False)
        log["items"] = "items.csv"
    model = {"type": "recommender", "period": PERIOD, "candidates": 20, "ranker": FEW_TREES, **model}
    job = {"model_dir": "run", "log": log, "model": model, "train": {"report": False}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def fitted(folder: Path, events: pd.DataFrame, **options) -> rec.RunResult:
    return rec.run(rec.load_job(write_job(folder, events, **options)))


def chain_of(result: rec.RunResult) -> dict:
    return json.loads((result.export_dir / "chain.json").read_text())


def list_of(model: rec.ExportedModel, user: str | None, k: int = 10, **options) -> list[str]:
    return model.recommend({"who": pa.array([user], pa.string())}, k, **options)["what"].to_pylist()


def category_of(item: str) -> str:
    return CATEGORIES[int(item[1:]) // 20]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("shop"), shop_events(), items=shop_items())


@pytest.fixture(scope="module")
def model(shop):
    return rec.load_model(shop.export_dir)


def test_users_who_are_spelt_otherwise_are_drift(model):
    def moved(users):
        return {each.signal for each in drift.compare(drift.count(pa.table({"who": users}))) if each.moved}

    drift = rec.Drift(model)
    assert moved([f"u{user}" for user in range(245)]) == set()
    assert "unknown" in moved([f"user-{user}" for user in range(240)])


def test_the_chain_beats_each_of_its_sources_on_the_last_period(shop):
    events = shop_events()
    assert chain_of(shop)["ranker"] == "lightgbm"
    assert shop.eval.rows == events[events["day"] >= DAYS - PERIOD]["who"].nunique()
    assert list(shop.eval.baselines) == ["repeat", "popular", "item_knn", "ease"]
    assert all(shop.metrics["ndcg@10"] > each["ndcg@10"] for each in shop.eval.baselines.values())
    assert shop.metrics["candidate_recall"] >= shop.metrics["recall@10"]
    assert any("before the last fit" in note for note in shop.eval.notes)


def test_a_source_is_measured_as_a_plain_count_of_the_earlier_events_gives(tmp_path):
    events = shop_events(40)
    events["what"] = "i" + (events["what"].str[1:].astype(int) ** 2 // 400).astype(str)
    events["day"] += np.random.default_rng(0).random(len(events)) / 2
    source = {"type": "popular", "half_life": 7}
    result = fitted(tmp_path, events, sources=[source], ranker="none", exclude_seen=False)

    is_later = events["day"] > events["day"].max() - PERIOD
    newest = events[~is_later].groupby(["what", "who"])["day"].max()
    best = (2 ** (newest / 7)).groupby("what").sum().nlargest(10).index
    gains = [
        sum(1 / math.log2(place + 2) for place, item in enumerate(best) if item in had)
        / sum(1 / math.log2(place + 2) for place in range(len(had)))
        for had in events[is_later].groupby("who")["what"].agg(set)
    ]
    assert result.eval.baselines["popular"]["ndcg@10"] == pytest.approx(np.mean(gains))


def test_nothing_of_the_last_period_reaches_what_is_measured_on_it(shop, tmp_path):
    events = shop_events()
    is_later = events["day"] >= DAYS - PERIOD
    events.loc[is_later, "what"] = "i" + ((events["what"].str[1:].astype(int) + 20) % ITEMS).astype(str)
    before, after = chain_of(shop), chain_of(changed := fitted(tmp_path, events, items=shop_items()))

    assert changed.metrics["ndcg@10"] < 0.1 * shop.metrics["ndcg@10"]
    assert after["validation"] == before["validation"]
    assert [[x["item"] for x in each["list"]] for each in after["samples"]] == [
        [x["item"] for x in each["list"]] for each in before["samples"]
    ]


def test_an_item_of_the_last_period_is_in_the_export_but_in_no_measured_list(tmp_path):
    events = pd.DataFrame({"who": list("aabbab"), "what": list("xyxyzz"), "day": [0, 1, 1, 15, 30, 30]})
    result = fitted(tmp_path, events.assign(quantity=1), sources=["popular"], exclude_seen=False)
    assert result.metrics["hit_rate@10"] == result.metrics["candidate_recall"] == 0
    assert list_of(rec.load_model(result.export_dir), "c")[0] == "z"


def test_an_id_is_enough_for_a_list_that_suits_its_user(model):
    events = shop_events()
    assert set(list_of(model, "u1", 3)) == set(events[events["who"] == "u1"]["what"])
    assert {category_of(item) for item in list_of(model, "u2", 5)} == {"tools"}


def test_a_batch_gives_the_lists_that_single_requests_do(model):
    users = ["u5", "nobody", "u2", None, "u5"]
    batch = model.recommend({"who": users}).to_pandas().groupby("row")["what"].agg(list)
    assert batch.tolist() == [list_of(model, user) for user in users]


def test_an_unknown_user_and_a_short_list_are_filled_from_popular_items(model):
    assert set(model.recommend({"who": ["nobody"]}, explain=True)["source"].to_pylist()) == {"popular"}
    whole = model.recommend({"who": ["u1"]}, 1000, explain=True)
    assert sorted(whole["what"].to_pylist()) == sorted(shop_items()["what"])
    assert (np.diff(whole["score"]) <= 0).all()
    assert "repeat" in whole["source"][0].as_py().split(";")


def test_events_since_the_export_count_at_once_and_only_for_their_user(model):
    events = pa.table({"who": ["guest"] * 4, "what": ["i61", "i62", "i61", "unheard of"]})
    assert {category_of(item) for item in list_of(model, "guest", 4, events=events)} == {"books"}
    assert list_of(model, "u1", events=events) == list_of(model, "u1")
    assert not {"i61", "i62"} & set(list_of(model, "guest", ITEMS, events=events, exclude_seen=True))
    returns = events.append_column("quantity", pa.array([-1] * 4))
    assert set(model.recommend({"who": ["guest"]}, events=returns, explain=True)["source"].to_pylist()) == {
        "popular"
    }


def test_events_may_be_a_data_frame_or_a_mapping(model):
    events = {"who": ["guest"] * 2, "what": ["i61", "i62"]}
    expected = list_of(model, "guest", events=pa.table(events))
    assert expected != list_of(model, "guest")
    assert list_of(model, "guest", events=events) == expected
    assert list_of(model, "guest", events=pd.DataFrame(events)) == expected


def test_users_that_are_spelt_otherwise_than_in_the_log_are_warned_of(shop, caplog):
    model = rec.load_model(shop.export_dir)
    model.recommend({"who": [f"u{user}" for user in range(200)] + [None] * 300}, 1)
    assert "unknown" not in caplog.text
    model.recommend({"who": [f"U{user}" for user in range(1000)]}, 1)
    assert "values of 'who' are unknown" in caplog.text


def test_filters_still_give_k_items(model):
    cheap = list_of(model, "u1", where={"category": ["toys", "books"], "price": {"max": 4}})
    assert sorted(cheap) == [f"i{item}" for item in [*range(40, 45), *range(60, 65)]]
    capped = list_of(model, "u1", 8, cap={"category": 2})
    assert sorted(map(category_of, capped)) == sorted(2 * CATEGORIES)


def test_an_item_that_came_after_the_export_is_reached_by_its_text(model):
    items = shop_items()
    items.loc[ITEMS] = ["fresh", "tools number21", "tools", 3]
    fresh = model.with_items(pa.Table.from_pandas(items, preserve_index=False))
    assert "fresh" in list_of(fresh, "u2")
    assert "fresh" not in list_of(fresh, "u0")
    assert "fresh" not in list_of(model, "u2", 1000)
    assert fresh.similar({"what": ["fresh"]}, 1)["what"].to_pylist() == ["i21"]


def test_an_item_without_events_is_offered_to_those_who_had_its_twin(tmp_path):
    items = shop_items()
    items.loc[ITEMS] = ["twin", "tools number21", "tools", 3]
    model = rec.load_model(fitted(tmp_path, shop_events(40), items=items, ranker="none").export_dir)
    assert "twin" in list_of(model, "u0", events={"who": ["u0"], "what": ["i21"]})
    assert "twin" not in list_of(model, "u0")


def test_similar_items_share_their_users(model):
    assert {category_of(item) for item in model.similar({"what": ["i45"]})["what"].to_pylist()} == {"toys"}


def test_where_items_never_repeat_seen_ones_are_left_out(tmp_path):
    events = shop_events(40, repeats=False)
    result = fitted(tmp_path, events, ranker="none", period=None, max_users=20)
    assert "repeat" not in result.eval.baselines
    assert result.eval.rows == 20
    had = set(events[events["who"] == "u3"]["what"])
    assert set(list_of(rec.load_model(result.export_dir), "u3", ITEMS)) == set(events["what"]) - had


def test_a_ranker_that_does_not_beat_its_best_source_is_left_out(tmp_path):
    stump = {"type": "lightgbm", "min_data_in_leaf": 10**6}
    result = fitted(tmp_path, shop_events(80), ranker=stump)
    assert chain_of(result)["ranker"] is None
    assert any("left out" in note for note in result.eval.notes)
    assert result.metrics["ndcg@10"] > 2 * result.eval.baselines["popular"]["ndcg@10"]


def test_a_killed_run_resumes_after_its_last_finished_part(shop, tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    job = rec.load_job(write_job(tmp_path, shop_events(), items=shop_items()))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Fitting, "_measure", killed)
        rec.run(job)
    monkeypatch.setattr(Fitting, "_read_log", killed)
    monkeypatch.setattr(Fitting, "_learn_to_rank", killed)
    assert rec.run(job).metrics == shop.metrics


def test_networks_are_trained_as_jobs_of_their_own(tmp_path):
    quick = {"train": {"num_epochs": 1}}
    options = {"sources": ["sasrec"], "ranker": "deepfm", "jobs": {"sasrec": quick, "deepfm": quick}}
    events = shop_events(24, repeats=False)
    result = fitted(tmp_path, events, **options)
    assert set(chain_of(result)["validation"]) == {"sasrec", "deepfm"}
    allowed = {f"i{item}" for item in range(20)}
    found = rec.load_model(result.export_dir).recommend({"who": ["u0"]}, only=sorted(allowed), explain=True)
    had = set(events[events["who"] == "u0"]["what"])
    assert set(found["what"].to_pylist()) == allowed & set(events["what"]) - had
    assert set(found["source"].to_pylist()) == {"sasrec"}


@pytest.mark.parametrize(
    ("items", "train", "optimizer"),
    [
        (1000, {}, "adam"),
        (10**6, {}, "lazy_adam"),
        (10**6, {"sparse_optimizer": {"weight_decay": 1}}, "adam"),
    ],
)
def test_a_large_table_of_items_is_trained_lazily(tmp_path, items, train, optimizer):
    model = {"type": "recommender", "sources": ["sasrec"], "jobs": {"sasrec": {"train": train}}}
    job = rec.load_job(write_job(tmp_path, shop_events(4)), {"model": model})
    part = PartJob(job, job.model.sources[0], "sasrec")
    assert part._job(part._source_options(1000, items)).train.sparse_optimizer.type == optimizer


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("log.time=when", "no column 'when'"),
        ("model.period=40", "too short for two periods of 40"),
        ("model.where={colour: red}", "no column 'colour'"),
        ("model.text_fields=[titel]", "Did you mean 'title'"),
        ("model.sources=[deepfm]", "deepfm is not a retrieval model"),
        ("model.ranker=ease", "ease is not a ranking model"),
        ("model.jobs={ease: {seed: 1}}", "trains no job for ease"),
        ("model={type: recommender, ranker: dcn, jobs: {dcn: {trian: {}}}}", "Did you mean 'train'"),
        ("data.batch_size=8", "no effect on recommender"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(tmp_path, cli, override, cause):
    status, printed = cli("run", write_job(tmp_path, shop_events(8), items=shop_items()), override)
    assert status == 2
    assert cause in " ".join(printed.split())


def test_the_report_gives_the_chains_metrics_intervals(shop):
    intervals = sections(None, shop)[0].intervals
    assert {"ndcg@10", "recall@10", "novelty@10"} <= intervals.keys()
    assert "coverage@10" not in intervals
    for name, (low, high) in intervals.items():
        assert (low + high) / 2 == pytest.approx(shop.metrics[name])


def test_the_interval_of_a_hit_rate_is_the_binomial_one():
    hits, ones = np.zeros((4000, 10), bool), np.ones(4000, int)
    hits[:1000, 3] = True
    low, high = list_intervals(np.zeros((4000, 10), int), hits, ones, np.ones(1), ones)["hit_rate@10"]
    assert (high - low) / 2 == pytest.approx(1.96 * (0.25 * 0.75 / 4000) ** 0.5, rel=0.2)


def later_events() -> pd.DataFrame:
    events = shop_events(30).groupby("who").head(3).assign(day=DAYS)
    more = [("u0", "unheard", DAYS, 1), ("stranger", "i1", DAYS + 1, 1), ("u99", "i1", DAYS, 0)]
    return pd.concat([events, pd.DataFrame(more, columns=events.columns)], ignore_index=True)


def test_an_export_is_measured_on_later_events(shop, model):
    events = later_events()
    relevant = events[events["quantity"] > 0].groupby("who")["what"].agg(set)
    recalls = [len(items & {*list_of(model, user)}) / len(items) for user, items in relevant.items()]
    found = rec.evaluate(model, events)
    assert (found.rows, found.metrics["recall@10"]) == (31, pytest.approx(np.mean(recalls)))
    assert found.metrics["candidate_recall"] >= found.metrics["recall@10"] > 0
    assert list(found.metrics) == list(shop.eval.metrics)
    assert {x: list(y) for x, y in found.baselines.items()} == {
        x: list(y) for x, y in shop.eval.baselines.items()
    }
    ((outcome,),) = model.measuring(["recall@10"]).outcomes(events, keep=["who"])
    assert outcome.columns["who"].to_pylist() == list(relevant.index)
    assert outcome.predictions["hit"].sum(1) / outcome.labels["relevant"] == pytest.approx(recalls)


def test_an_export_is_not_measured_on_events_that_it_learned_from(model):
    events = later_events()
    events.loc[:1, "day"] = DAYS - 1
    with pytest.raises(rec.RecError, match="2 of the 93 events are not later than 59"):
        rec.evaluate(model, events)
    with pytest.raises(rec.RecError, match="its times are dates"):
        rec.evaluate(model, events.assign(day="2024-03-01"))
