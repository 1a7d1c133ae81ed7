"""The report, read as a browser would read it."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score
from toy import HISTORY, JOB, Project, rows

import rec
from rec_tools.report import headline, sample, sections

ON = "train.report=true"
PRINTED = 6e-5
"""How far a number with four decimals may be off."""


class Page(HTMLParser):
    def __init__(self, model_dir):
        super().__init__()
        self._tree = TreeBuilder()
        self.feed((model_dir / "report.html").read_text())
        self.root = self._tree.close()

    def handle_starttag(self, tag, attributes):
        if tag != "meta":
            self._tree.start(tag, dict(attributes))

    def handle_endtag(self, tag):
        self._tree.end(tag)

    def handle_data(self, data):
        self._tree.data(data)

    def text(self, section):
        return " ".join("".join(self.root.find(f".//*[@id='{section}']").itertext()).split())

    def interval(self, metric):
        [tile] = [each for each in self.root.iter("div") if each.findtext("dt") == metric]
        return [float(end) for end in tile.findtext("dd[@class='interval']").split(" to ")]

    def figures(self, title):
        return [each for each in self.root.iter("figure") if each.findtext(".//h3") == title]

    def table(self, title, index=0):
        """Each row's other cells, by its first."""
        lines = self.figures(title)[index].findall(".//table/tr")
        return {line[0].text: [cell.text for cell in line[1:] if not len(cell)] for line in lines}

    def last_column(self, title, index=0):
        return {name: float(cells[-1]) for name, cells in self.table(title, index).items()}

    def lines(self, title, index=0):
        """The drawn points, read off the axes' labels."""
        figure, scales = self.figures(title)[index], []
        for side in "xy":
            ticks = figure.findall(f".//text[@class='{side}']")
            scales.append(np.polyfit([float(t.get(side)) for t in ticks], [float(t.text) for t in ticks], 1))
        places = [
            np.array([point.split(",") for point in line.get("points").split()], float)
            for line in figure.iter("polyline")
        ]
        return [(np.polyval(scales[0], at[:, 0]), np.polyval(scales[1], at[:, 1])) for at in places]


def scores(project, column="score"):
    return np.array(rec.load_model(project.export).predict(project.eval_rows)[column].to_pylist())


def labels(project, column="label"):
    return project.eval_rows[column].to_numpy()


def area(line):
    return np.trapezoid(line[1], line[0])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The label follows `user`, `item` and `price`, and `planted` most of all."""
    project = Project(tmp_path_factory.mktemp("report"))
    for seed, name in enumerate(("train", "eval")):
        project.write(name, rows(3000, seed))
        told = getattr(project, f"{name}_rows")["label"].to_numpy()
        project.replace(name, "planted", told ^ (np.random.default_rng(seed + 5).random(3000) < 0.1))
    planted = {"name": "planted", "type": "id", "num_buckets": 2, "embedding_dim": 4}
    project.define(features=[*JOB["features"], planted])
    project.run(ON, "data.batch_size=250", "train.num_epochs=4")
    return project


def test_the_roc_curve_is_scikit_learns(trained):
    page, auc = Page(trained.model_dir), roc_auc_score(labels(trained), scores(trained))
    assert area(*page.lines("ROC")) == pytest.approx(auc, abs=1e-3)
    assert f"AUC {auc:.4f}" in page.text("model")
    assert f"auc{auc:.4f}" in page.text("summary")
    assert "On all 3,000 rows of data.eval" in page.text("model")


def test_a_headline_has_the_interval_of_all_its_rows(project, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 50)
    project.write("eval", rows(3000, 1))
    project.replace("eval", "visitor", np.arange(3000))
    result = project.run(ON, "metrics=[mse, {type: grouped_auc, grouping_key: visitor}]")
    page, errors = Page(project.model_dir), (scores(project) - labels(project)) ** 2
    low, high = page.interval("mse")
    assert (low + high) / 2 == pytest.approx(result.metrics["mse"], abs=PRINTED)
    assert (high - low) / 2 == pytest.approx(1.96 * errors.std() / 3000**0.5, rel=0.25)
    assert "resampling all these rows by visitor" in page.text("summary")
    assert "no interval, as the metric is undefined" in page.text("summary")


def test_a_headline_gets_no_interval_from_other_rows(trained, monkeypatch):
    model, source = rec.load_model(trained.export), rec.load_job(trained.job_file).data.eval
    auc = roc_auc_score(labels(trained), scores(trained))

    def measured(rows, value):
        return headline.measure_headline(model, source, rec.Evaluation(0, rows, {"auc": value}), 0)

    assert measured(3000, auc).intervals["auc"].low < auc
    assert "another value" in measured(3000, auc - 0.1).intervals["auc"].note
    assert "has changed" in measured(2999, auc).about
    monkeypatch.setattr(headline, "MOST_SECONDS", 0)
    assert "resampling would take too long" in measured(3000, auc).intervals["auc"].note
    monkeypatch.setattr(headline, "_TRIAL_SECONDS", 0)
    assert "would take over" in measured(10**12, auc).about


def test_the_calibration_curve_is_scikit_learns(trained):
    observed, predicted = calibration_curve(labels(trained), scores(trained), n_bins=10, strategy="quantile")
    [drawn] = Page(trained.model_dir).lines("Calibration")
    np.testing.assert_allclose(drawn, [predicted, observed], atol=1e-3)


def test_a_planted_feature_ranks_first_and_noise_near_zero(trained):
    importance = Page(trained.model_dir).last_column("Feature importance")
    table = trained.eval_rows
    shuffled = table.drop_columns("planted").append_column("planted", table["planted"][::-1])
    without = roc_auc_score(labels(trained), rec.load_model(trained.export).predict(shuffled)["score"])
    assert next(iter(importance)) == "planted"
    assert importance["planted"] == pytest.approx(
        roc_auc_score(labels(trained), scores(trained)) - without, abs=0.04
    )
    assert abs(importance["tags"]) < 0.005 < importance["user"]


def test_without_slices_of_its_own_a_job_gets_columns_with_few_values(trained):
    page, predicted = Page(trained.model_dir), scores(trained)
    assert "The job names no slices" in page.text("slices")
    assert not page.figures("user")
    for value in (0, 1):
        among = labels(trained, "planted") == value
        count, auc = page.table("planted")[str(value)]
        assert count == f"{among.sum():,}"
        assert float(auc) == pytest.approx(
            roc_auc_score(labels(trained)[among], predicted[among]), abs=PRINTED
        )


def test_the_page_needs_no_script_and_no_network_and_holds_the_job(trained):
    root = Page(trained.model_dir).root
    addresses = [each.get(key) for each in root.iter() for key in ("href", "src") if each.get(key)]
    assert all(address.startswith("#") for address in addresses)
    assert root.find(".//script") is None
    assert not re.search(r"url\(|@import", root.findtext(".//style"))
    assert root.findtext(".//pre") == (trained.model_dir / "job.yaml").read_text()


def test_hostile_names_and_values_stay_text(project):
    column, values = '<img src x>"&amp;', ["</table><script>alert(1)</script>", "{{ 7 * 7 }}"]
    for name in ("train", "eval"):
        project.replace(name, column, values * (len(getattr(project, f"{name}_rows")) // 2))
    feature = {"name": "odd", "type": "id", "expression": f"item:{column}", "vocab_list": values}
    metrics = [{"type": "auc", "name": '"><b>', "slice_by": column}]
    project.define(features=[feature | {"embedding_dim": 4}, *JOB["features"]], metrics=metrics)
    project.run_in("<u>run", ON, "train.num_epochs=2")
    page = Page(project.export.parents[1] / "<u>run")
    assert not {"img", "script", "b", "u"} & {each.tag for each in page.root.iter()}
    assert list(page.table(column)) == values
    assert page.figures('"><b>')
    assert "The job's own slices" in page.text("slices")


def test_regression(project):
    for name in ("train", "eval"):
        project.replace(name, "label", getattr(project, f"{name}_rows")["user"].to_numpy() % 3 * 1.5)
        project.replace(name, "tags", ["a", "b"] * (len(getattr(project, f"{name}_rows")) // 2))
    project.run(ON, "loss=l2", "train.num_epochs=3")
    page, predicted = Page(project.model_dir), scores(project)
    [(errors, shares)] = page.lines("Errors")
    assert np.interp(0.5, shares, errors) == pytest.approx(np.median(predicted - labels(project)), abs=0.01)
    assert page.last_column("tags")["a"] == pytest.approx(
        mean_squared_error(labels(project)[::2], predicted[::2]), abs=PRINTED
    )
    assert next(iter(page.table("Feature importance"))) == "user"
    assert not page.figures("ROC")


def test_classes_named_by_words(project):
    words = np.array(["low", "mid", "top"])
    for name in ("train", "eval"):
        table = getattr(project, f"{name}_rows")
        project.replace(name, "label", words[(table["user"].to_numpy() % 2 + table["label"].to_numpy())])
        project.replace(name, "tags", ["a", "b"] * (len(table) // 2))
    loss = "loss={type: softmax_cross_entropy, num_classes: 3}"
    project.run(ON, loss, "data.label_values={label: {low: 0, mid: 1, top: 2}}")
    page, predicted = Page(project.model_dir), scores(project)
    expected = [roc_auc_score(labels(project) == word, predicted[:, at]) for at, word in enumerate(words)]
    assert [area(line) for line in page.lines("ROC")] == pytest.approx(expected, abs=2e-3)
    assert page.last_column("tags")["a"] == pytest.approx(
        log_loss(labels(project)[::2], predicted[::2]), abs=PRINTED
    )


def test_each_task_is_judged_within_its_space(project):
    for name in ("train", "eval"):
        project.replace(name, "bought", getattr(project, f"{name}_rows")["weight"].to_numpy() > 1)
    project.define(model={"type": "mmoe", "tasks": ["label", {"name": "bought", "space": "label"}]})
    project.run(ON, "data.label_fields=[label, bought]")
    page, space = Page(project.model_dir), labels(project) == 1
    expected = [
        roc_auc_score(labels(project), scores(project, "score_label")),
        roc_auc_score(labels(project, "bought")[space], scores(project, "score_bought")[space]),
    ]
    assert [area(*page.lines("ROC", task)) for task in (0, 1)] == pytest.approx(expected, abs=2e-3)
    middles = [np.mean(page.interval(name)) for name in ("auc_label", "auc_bought")]
    assert middles == pytest.approx(expected, abs=PRINTED)


def test_sequences_of_one_length_are_shuffled_together(project):
    twin = HISTORY | {"name": "twin", "value_dim": 0}
    project.define(features=[*JOB["features"], HISTORY, twin])
    for name in ("train", "eval"):
        history = getattr(project, f"{name}_rows")["history"].to_pylist()
        project.replace(name, "label", [int(bool(each)) for each in history])
    project.run(ON, "train.num_epochs=4")
    assert next(iter(Page(project.model_dir).table("Feature importance"))) == "history, twin"


@pytest.mark.parametrize("mode", ["none", "bucketize"])
def test_encoded_rows(project, cli, mode):
    for name in ("train", "eval"):
        source, sink = project.folder / f"{name}.parquet", project.folder / f"{name}-{mode}.parquet"
        assert cli("encode", project.job_file, "--input", source, "--output", sink, "--to", mode)[0] == 0
    sources = [f"data.{name}={project.folder}/{name}-{mode}.parquet" for name in ("train", "eval")]
    result = project.run(ON, f"data.fg_mode={mode}", *sources)
    page = Page(project.model_dir)
    assert area(*page.lines("ROC")) == pytest.approx(result.metrics["auc"], abs=2e-3)
    assert set(page.table("Feature importance")) == {"user", "item", "tags", "price"}


def test_a_holdout_is_sampled_and_the_page_says_so(project, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 50)
    project.replace("train", "tags", ["a"] * 500 + ["b", "c"] * 70)
    project.run(ON, "data.eval=null", "data.holdout={by: row, since: 500}")
    page = Page(project.model_dir)
    assert "On a sample of 50 of the 140 rows" in page.text("model")
    assert set(page.table("tags")) == {"b", "c"}


def test_retrieval_gets_its_curves(project):
    project.define(features=JOB["features"][:2], model="dssm", retrieval={"item_id_field": "item"})
    result = project.run(ON, "train.num_epochs=2", "metrics=[recall@5]")
    page = Page(project.model_dir)
    assert page.last_column("recall@5")["20"] == pytest.approx(result.metrics["recall@5"], abs=PRINTED)
    assert "A retrieval model ranks" in page.text("model")
    assert np.mean(page.interval("recall@5")) == pytest.approx(result.metrics["recall@5"], abs=PRINTED)
    shown = [float(cell) for cell in page.table("Baselines")["recall@5"]]
    expected = [result.metrics["recall@5"], result.eval.baselines["popular"]["recall@5"]]
    assert shown == pytest.approx(expected, abs=PRINTED)


STEPLESS = """
import rec

class Fixed(rec.BaseTask):
    def fit(self, run):
        run.part("model", lambda folder: (folder / "value").write_text("1"))

    def evaluate(self, checkpoint, rows, world):
        return rec.Evaluation(checkpoint.step, 7, {"score": 0.25}, baselines={"<b>coin": {"score": 0.5}})

    def export(self, checkpoint, folder):
        (folder / "value").write_text("1")

    def open(self, export):
        return rec.ExportedModel(self.job, export)

class Constant(rec.Model):
    task = "fixed"

    class Config(rec.ComponentConfig):
        pass

@rec.hookimpl
def rec_components():
    return {"rec.tasks": {"fixed": Fixed}, "rec.models": {"constant": Constant}}
"""


def test_a_plugins_task_without_steps_gets_a_page(project, caplog):
    (project.folder / "fixed.py").write_text(STEPLESS)
    data = {"train": "train.parquet", "eval": "eval.parquet"}
    job = {"model_dir": str(project.model_dir), "plugins": ["fixed.py"], "model": "constant", "data": data}
    project.job_file.write_text(json.dumps(job))
    for _ in range(2):  # A second run finds the first one's work done.
        project.run()
        page = Page(project.model_dir)
        assert page.table("Baselines") == {"score": ["0.2500", "0.5000"]}
        assert "<b>coin" in page.text("summary")
        assert "step" not in page.text("summary")
        assert "It predicts no label" in page.text("model")
        assert not page.figures("Training loss") + page.figures("Throughput")
        assert {"compute", "evaluation"} <= page.table("Where the time went").keys()
    assert "report" not in " ".join(
        each.message for each in caplog.records if each.levelno >= logging.WARNING
    )


def test_without_rows_to_evaluate_on(project):
    project.run(ON, "data.eval=null")
    page = Page(project.model_dir)
    assert "Set data.eval or data.holdout" in page.text("model")
    assert len(page.table("Training loss")) == 10


def test_a_stopped_run_has_a_page_and_its_curves_go_on(project, monkeypatch):
    from rec.train.progress import Progress

    losses = {}

    @rec.hookimpl
    def rec_step(self, step):
        losses[str(step.step)] = step.loss
        if step.step == 13:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Progress, "rec_step", rec_step)
    with pytest.raises(rec.Stopped):
        project.run(ON, "train.num_epochs=2")
    page = Page(project.model_dir)
    assert page.root.findtext(".//h1/span") == "Unfinished"
    assert "for the weights of step 10" in page.text("summary")

    project.run(ON, "train.num_epochs=2")
    page = Page(project.model_dir)
    assert page.root.findtext(".//h1/span") == "Finished"
    assert page.last_column("Training loss") == pytest.approx(losses, abs=PRINTED)
    [(steps, drawn)] = page.lines("Training loss")
    np.testing.assert_allclose([steps, drawn], [range(1, 21), list(losses.values())], atol=0.01)
    assert list(page.table("auc")) == ["10", "20"]
    assert "rows trained on1,280" in page.text("summary")


def test_a_failed_analysis_is_a_warning(project, monkeypatch, caplog):
    monkeypatch.setattr("rec_tools.report.analysis.draw_sample", None)
    with caplog.at_level(logging.WARNING):
        assert project.run(ON).step == 10
    assert "the report lacks its analysis" in caplog.text
    assert "The analysis failed" in Page(project.model_dir).text("model")


def test_somebodys_own_file_is_kept_and_the_run_succeeds(project, caplog):
    project.model_dir.mkdir()
    (project.model_dir / "report.html").write_text("mine")
    assert project.run(ON).step == 10
    assert "rec did not write this file" in caplog.text
    assert (project.model_dir / "report.html").read_text() == "mine"


def test_it_can_be_switched_off(project):
    project.run("train.report=false")
    assert not list(project.model_dir.glob("*report*"))


def test_the_listener_loads_nothing_heavy():
    heavy = "{'torch', 'numpy', 'pyarrow', 'jinja2'}"
    code = f"import sys, rec_tools.report.listener; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def add_sections(monkeypatch, function):
    def entry_points(group, name):
        return [SimpleNamespace(load=lambda: function)] * ((group, name) == ("rec_tools.report", "ranking"))

    monkeypatch.setattr(sections, "entry_points", entry_points)


def test_a_task_adds_sections_whose_text_stays_text(project, monkeypatch):
    markup = "<script>alert(1)</script>"

    def of_the_task(job, result):
        cells = [[markup, result.metrics["auc"], 1200, markup], ["undefined", None, 0, "x"]]
        return [
            sections.Section(markup, markup, [sections.Table("Mine", [markup] * 4, cells, has_bars=True)])
        ]

    add_sections(monkeypatch, of_the_task)
    auc = project.run(ON).metrics["auc"]
    page = Page(project.model_dir)
    assert page.table("Mine") == {markup: [f"{auc:.4f}", "1,200", markup], "undefined": ["n/a", "0", "x"]}
    assert page.text("section-1").startswith(f"{markup} {markup} Mine")
    assert page.root.find(".//script") is None


def test_the_page_is_written_without_sections_that_fail(project, monkeypatch, caplog):
    add_sections(monkeypatch, lambda job, result: 1 / 0)
    project.run(ON)
    assert Page(project.model_dir).figures("Feature importance")
    assert "lacks the sections of its task: division by zero" in caplog.text
