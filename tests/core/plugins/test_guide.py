"""The code in docs/plugins.md, docs/reading.md and docs/contracts/. A page's blocks make one plugin file."""

import json
import re
import runpy
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from toy import JOB

import rec
from rec.testing import check_reader, check_writer

DOCS = Path(__file__).resolve().parents[3] / "docs"


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL))


def load(page, folder):
    (folder / "page.py").write_text(code_of(page), "utf-8")
    return runpy.run_path(str(folder / "page.py"))


PAGES = ["plugins.md", *(f"contracts/{path.name}" for path in sorted(DOCS.glob("contracts/*.md")))]


@pytest.mark.parametrize("page", [page for page in PAGES if "\ndef test_" in code_of(page)])
def test_a_page_passes_its_own_tests(page, tmp_path):
    for name, test in load(page, tmp_path).items():
        if name.startswith("test_"):
            test()


def test_the_model_metric_optimizer_schedule_and_hook_work_in_a_job(project):
    pages = ["model", "metric", "optimizer", "hooks"]
    for page in pages:
        (project.folder / f"{page}.py").write_text(code_of(f"contracts/{page}.md").partition("def prices")[0])
    optimizer = {"type": "adamax", "lr": 0.02, "schedule": "inverse_time"}
    project.define(
        plugins=[f"./{page}.py" for page in pages],
        model={"type": "plain", "hidden_units": [8]},
        metrics=["auc", "worst_error"],
        train=JOB["train"] | {"num_epochs": 4, "dense_optimizer": optimizer},
        journal={"file": "evaluations.jsonl"},
    )
    metrics = project.run().metrics
    assert metrics["auc"] > 0.65

    journal = (project.folder / "evaluations.jsonl").read_text().splitlines()
    assert json.loads(journal[-1]) == {"step": 40, **metrics}
    scores = rec.load_model(project.export, trust_plugins=True).predict(project.eval_rows)["score"]
    errors = scores.to_numpy() - project.eval_rows["label"].to_numpy()
    assert metrics["worst_error"] == pytest.approx(abs(errors).max(), abs=1e-5)


def test_the_sampler_draws_from_its_window(project):
    load("contracts/sampler.md", project.folder)
    project.define(
        plugins=["./page.py"],
        data={"train": "train.parquet", "batch_size": 64},
        features=JOB["features"][:2],
        model="dssm",
        retrieval={"item_id_field": "item", "sampler": {"type": "newest", "window": 5}},
    )
    first, *_ = rec.create_dataloader(project.job())
    assert set(first.candidates.item_index[-256:].tolist()) == set(range(25, 30))


def test_the_command_copies_its_columns(project):
    prices = load("contracts/hooks.md", project.folder)["prices"]
    prices(str(project.folder / "eval.parquet"), str(project.folder / "prices.parquet"))
    assert pq.read_table(project.folder / "prices.parquet")["price"] == project.eval_rows["price"]


def test_the_reader_and_the_writer_keep_their_contracts(tmp_path):
    page, rows = load("reading.md", tmp_path), pa.table({"n": range(20_000)})
    check_reader({"type": page["CountReader"], "uri": "count://", "rows": 20_000}, rows)
    check_writer(
        lambda word: {"type": page["ArrowWriter"], "uri": str(tmp_path / f"{word}.arrow")},
        rows[:10],
        read=lambda uri: pa.dataset.dataset(uri, format="arrow").to_table(),
    )
