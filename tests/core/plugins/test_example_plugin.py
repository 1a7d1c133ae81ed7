"""examples/plugin, installed with pip and used as its README says."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from plain_model import initial_weights
from toy import exported_weights

import rec

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/plugin"
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("example")
    folder = shutil.copytree(EXAMPLE, root / "plugin", ignore=shutil.ignore_patterns("data", "runs"))
    subprocess.run([*PIP, "--no-deps", "--no-build-isolation", "--target", root / "site", folder], check=True)
    shutil.rmtree(folder / "src")
    subprocess.run([sys.executable, "generate.py", "data"], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root / "site")
        yield folder
    for name in [name for name in sys.modules if name.startswith("rec_acme")]:
        del sys.modules[name]


def job_in(folder, name, *overrides):
    return rec.load_job(folder / "job.yaml", [f"model_dir={folder / name}", *overrides])


@pytest.fixture(scope="module")
def result(folder):
    return rec.run(rec.load_job(folder / "job.yaml"))


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_its_own_tests_pass(folder, tmp_path):
    tests = runpy.run_path(str(folder / "tests/test_contracts.py"))
    for name in ("test_the_reader", "test_the_reader_names_a_bad_file", "test_the_task"):
        tests.pop(name)(tmp_path)
    for name in ("test_the_feature", "test_the_model", "test_the_loss"):
        tests.pop(name)()
    assert [name for name in tests if name.startswith("test_")] == []


def test_the_export_scores_new_visitors_by_their_domains(folder, result, cli):
    source, output = folder / "data/eval.jsonl", folder / "scores.csv"
    status, printed = cli(
        "predict", result.export_dir, "--input", source, "--output", output, "--keep", "email"
    )
    assert status == 0, printed
    visits, scored = lines_of(source), pyarrow.csv.read_csv(output)
    assert scored["email"].to_pylist() == [visit["email"] for visit in visits]

    scores, orders = scored["score"].to_numpy(), np.array([visit["orders"] for visit in visits])
    domains = np.unique([visit["email"].partition("@")[2] for visit in visits], return_inverse=True)[1]
    items = np.array([visit["item"] for visit in visits])
    is_suited = domains % 2 == items % 2
    assert [scores[is_suited].mean(), scores[~is_suited].mean()] == pytest.approx([4, 0.5], rel=0.25)
    assert result.metrics["mse"] == pytest.approx(np.mean((scores - orders) ** 2), rel=1e-4)

    # The table has a row for each domain, after those of the default and the unknown.
    weights = {name: value.numpy() for name, value in exported_weights(result.export_dir).items()}
    assert len(weights["tables.domain"]) == 2 + 4
    pairs = weights["tables.domain"][2:, None] * weights["tables.item"][items]
    hidden = np.maximum(pairs @ weights["model.mlp.0.0.weight"].T + weights["model.mlp.0.0.bias"], 0)
    by_row = np.exp(hidden @ weights["model.output.weight"][0] + weights["model.output.bias"])
    rows = [np.abs(by_row - scores)[:, domains == domain].max(1).argmin() for domain in range(4)]
    assert sorted(rows) == [0, 1, 2, 3]
    np.testing.assert_allclose(by_row[np.take(rows, domains), np.arange(len(visits))], scores, rtol=1e-4)


def test_one_step_moves_layers_and_tables_by_their_rates(folder):
    job = job_in(
        folder, "one step", "train.num_steps=1", "features.0.vocab=null", "features.0.hash_bucket_size=9"
    )
    before, after = initial_weights(job), exported_weights(rec.run(job).export_dir)
    for name, rate in {"tables.item": 0.02, "model.output.bias": 0.005}.items():
        # The table's eleventh row is for ids outside it.
        np.testing.assert_allclose((after[name] - before[name])[:10].abs(), rate, rtol=1e-4)


def test_a_resumed_run_ends_with_the_same_weights_and_the_hooks_tell_of_it(folder, result):
    rec.run(job_in(folder, "resumed", "train.num_steps=50"))
    resumed = rec.run(job_in(folder, "resumed"))
    torch.testing.assert_close(
        exported_weights(resumed.export_dir), exported_weights(result.export_dir), rtol=0, atol=0
    )
    assert lines_of(folder / "resumed/journal.jsonl") == [
        {"event": "start", "step": 0},
        {"event": "end", "rows": 5000},
        {"event": "start", "step": 50},
        {"event": "end", "rows": 10000},
    ]


def student_in(folder, name, *overrides):
    return rec.load_job(folder / "student.yaml", [f"model_dir={folder / name}", *overrides])


@pytest.mark.parametrize("share", [1, 0.25])
def test_a_student_learns_from_its_teacher_what_its_labels_do_not_say(folder, result, share):
    """With labels of 0, the best rate under the Poisson loss is the teacher's times its share."""
    blank = folder / "data/blank.jsonl"
    visits = lines_of(folder / "data/train.jsonl")
    blank.write_text("".join(json.dumps(visit | {"orders": 0}) + "\n" for visit in visits))
    teacher = shutil.copytree(result.export_dir, folder / f"teacher {share}")
    keys = [f"data.train={blank}", f"distillation.teacher={teacher}", f"distillation.share={share}"]
    student = rec.run(student_in(folder, f"student {share}", *keys)).export_dir
    rows = pa.Table.from_pylist(lines_of(folder / "data/eval.jsonl"))
    taught = rec.load_model(teacher).predict(rows)["score"].to_numpy()
    shutil.rmtree(teacher)
    learned = rec.load_model(student).predict(rows)["score"].to_numpy()
    assert np.corrcoef(learned, taught)[0, 1] > 0.95
    assert learned.mean() == pytest.approx(share * taught.mean(), rel=0.2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["distillation=null"], "distillation: this key is required"),
        (["distillation.share=2"], "distillation.share"),
        (["model.type=bi_interaction"], "bi_interaction learns from no teacher"),
        (["loss={type: softmax_cross_entropy, num_classes: 30}"], "cannot take a teacher's score"),
        (["loss=binary_cross_entropy"], "the teacher does not predict one probability"),
    ],
)
def test_a_student_that_cannot_learn_from_the_teacher_is_refused(folder, result, overrides, message):
    with pytest.raises(rec.RecError, match=message):
        rec.run(student_in(folder, "refused", *overrides))


def test_a_student_does_not_resume_with_another_share(folder, result):
    rec.run(student_in(folder, "changed", "train.num_steps=1"))
    with pytest.raises(rec.RecError, match=r"distillation\.share"):
        rec.run(student_in(folder, "changed", "train.num_steps=2", "distillation.share=0.1"))
