"""The shop of `make demo`: the habits that its lists find, and its report."""

import json
import runpy
from pathlib import Path

import pandas as pd
import pytest
from plugins.tools.test_report import Page

from rec.cli.main import main

SHOP = Path(__file__).resolve().parents[3] / "examples" / "shop"
MARKUP = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    runpy.run_path(SHOP / "generate.py")["main"](folder / "data", 6_000)
    items = pd.read_csv(folder / "data/items.csv")
    items.assign(title=MARKUP + " " + items.title).to_csv(folder / "data/items.csv", index=False)
    (folder / "job.yaml").write_text((SHOP / "job.yaml").read_text())
    assert main(["run", str(folder / "job.yaml")]) == 0
    return folder


def test_lists_are_in_stock_and_keep_to_each_customers_category(shop):
    files = ["--input", str(shop / "data/users.csv"), "--output", str(shop / "top.csv")]
    assert main(["recommend", str(shop / "runs/shop/export"), *files, "-k", "5"]) == 0
    items = pd.read_csv(shop / "data/items.csv")
    top, events = (pd.read_csv(shop / name).merge(items) for name in ("top.csv", "data/events.csv"))
    assert top.in_stock.all()
    assert top.groupby("user_id").size().tolist() == [5] * 200
    favourite = events.groupby("user_id").category.agg(lambda each: each.mode()[0])
    assert (top.category == top.user_id.map(favourite)).mean() > 0.8  # By chance it would be a sixth.


def test_the_report_sets_the_chain_beside_its_sources(shop):
    page = Page(shop / "runs/shop")
    metrics = json.loads((shop / "runs/shop/metrics.json").read_text())["metrics"]
    names = [cell.text for cell in page.figures("All users")[0].findall(".//thead//th")][1:]
    everyone = page.table("All users")
    assert list(everyone) == ["chain", "repeat", "popular", "item_knn", "ease"]
    assert {"ndcg@10", "coverage@10", "novelty@10"} <= set(names)
    assert everyone["chain"] == [f"{metrics[name]:.4f}" for name in names]
    known = page.table("Known users")
    assert float(known["chain"][0]) > 2 * float(known["popular"][0])
    assert page.table("New users").keys() == everyone.keys()


def test_the_report_shows_real_histories_as_text(shop):
    page, events = Page(shop / "runs/shop"), pd.read_csv(shop / "data/events.csv")
    assert page.root.find(".//script") is None
    shown = 0
    for figure in page.root.findall(".//*[@id='section-2']//figure"):
        bought = set(events.item_id[events.user_id == figure.findtext(".//h3").removeprefix("User ")])
        for cell in filter(None, (each.text for each in figure.findall(".//table/tr/th"))):
            assert cell.startswith(MARKUP)
            assert int(cell.rpartition("(")[2].rstrip(")")) in bought
            shown += 1
    assert shown
