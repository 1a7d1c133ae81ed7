import json
import runpy
from pathlib import Path

import pyarrow as pa
import pytest

import rec
from rec.testing import check_feature, check_loss, check_model, check_reader, check_task

EXAMPLE = Path(__file__).parents[1]


def test_the_reader(tmp_path):
    rows = [{"n": n, "day": "2024-01-31", "note": "é\n" * 200} for n in range(1500)]
    rows[7]["note"] = None
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    check_reader(tmp_path / "rows.jsonl", pa.Table.from_pylist(rows))


def test_the_reader_names_a_bad_file(tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"n": 1}\n{"n": \n')
    with pytest.raises(rec.RecError, match=r"bad\.jsonl, after byte 0"):
        list(rec.open_reader(str(tmp_path / "bad.jsonl")).to_batches(10))


def test_the_feature():
    check_feature(
        {"name": "email", "type": "email_domain", "vocab_list": ["a.example", "b.example"]},
        columns={"email": ["ann@b.example", "Bo@A.Example", "cy@c.example", "a.example", None]},
        expected=[[3], [2], [1], [], []],
    )


def test_the_model():
    check_model({"type": "bi_interaction", "hidden_units": [16]})


def test_the_loss():
    check_loss("poisson")


def test_the_task(tmp_path):
    runpy.run_path(str(EXAMPLE / "generate.py"))["write_visits"](tmp_path / "visits.jsonl", 300, seed=0)
    small = [f"data.train={tmp_path / 'visits.jsonl'}", "data.eval=null", "train.num_steps=3"]
    teacher = rec.run(rec.load_job(EXAMPLE / "job.yaml", [*small, f"model_dir={tmp_path / 'teacher'}"]))
    check_task(EXAMPLE / "student.yaml", *small, f"distillation.teacher={teacher.export_dir}")
