"""Job files as editors, word processors and web pages leave them."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import rec
from rec.job.dump import dump_job
from rec.job.load import load_as
from rec.job.schema import Job

OPTIONS = 'note: "café ’n’ bar"\nwords:\n  - New York\n  - Levi’s\n  - 1–2\nrate: 0.25'


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_every_unicode_form_is_the_same_job(write_job, encoding, line_end):
    path = Path(write_job(model=OPTIONS))
    path.write_bytes(path.read_text().replace("\n", line_end).encode(encoding))
    model = rec.load_job(path).model
    assert (model.note, model.words, model.rate) == ("café ’n’ bar", ["New York", "Levi’s", "1–2"], 0.25)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("runs/a", "“runs/a”", ":1: this line has the left double quotation mark"),
        ("[label]", "[‘label’]", ":5: this line has the left single quotation mark"),
        (
            "[label]",
            '["label”]',
            ":10: not valid YAML: found unexpected end of stream while scanning a quoted scalar on line 5",
        ),
        ("name: age", "name: age, separator: „,“", ":8: this line has the double low-9"),
        ("runs/a", "runs/a\u00a0", ":1: this line has the no-break space"),
        ("runs/a", "runs/a\u00a0# mine", ":1: this line has the no-break space"),
        ("model_dir: ", "model_dir:\u00a0", ":1: this line has the no-break space"),
        ("  train:", "\u00a0\u00a0train:", ":4: this line has the no-break space"),
        ("[label]", "[label\u200b]", ":5: this line has the zero width space"),
        ("model:", "\ufeffmodel:", ":9: not valid YAML"),
        ("[18]", "[–18]", ":8: this line has the en dash"),
        ("  - {name: age", "  – {name: age", ":8: not valid YAML"),
        ("  train:", "\ttrain:", ":4: not valid YAML"),
        ("  label_fields:", "\tlabel_fields:", ":5: not valid YAML: found a tab"),
        ("model_dir", "```yaml\nmodel_dir", ":1: not valid YAML"),
        ("model_dir", "{\\rtf1 model_dir", ":2: not valid YAML"),
    ],
)
def test_a_stray_character_is_refused_with_its_line(write_job, refusal, old, new, message):
    assert f"job.yaml{message}" in refusal(write_job({old: new}))


def test_utf_16_without_its_mark_is_refused(write_job, refusal):
    path = Path(write_job())
    path.write_bytes(path.read_text().encode("utf-16-le"))
    assert "job.yaml: not valid YAML: unacceptable character #x0000" in refusal(path)


def test_windows_1252_is_refused_at_its_first_accent(write_job, refusal):
    path = Path(write_job(model=OPTIONS))
    path.write_bytes(path.read_text().encode("cp1252"))
    assert "job.yaml:11: this is not UTF-8 text" in refusal(path)


def test_quoted_text_and_comments_may_hold_anything(write_job, tmp_path):
    job = rec.load_job(write_job(model='words:\t["“a”", "b\u00a0c"]\t# “so”\u00a0– it is'))
    assert job.model.words == ["“a”", "b\u00a0c"]
    (tmp_path / "saved.yaml").write_text(dump_job(job))
    assert load_as(Job, tmp_path / "saved.yaml") == job


def test_paths_may_have_spaces_brackets_and_accents(project, cli, tmp_path_factory):
    folder = shutil.copytree(project.folder, tmp_path_factory.mktemp("odd") / "Données [2] (copie) 数据")
    (folder / "train.parquet").rename(folder / "été 1.parquet")
    job = folder / "mon job.YAML"
    job.write_text(project.job_file.read_text().replace("train.parquet", "été 1.parquet"), "utf-8")
    status, printed = cli("check", job)
    assert (status, "all 640 rows of data.train" in printed) == (0, True), printed


@pytest.mark.parametrize("option", ["separator", "sequence_delim"])
def test_a_cell_may_hold_a_million_values_and_no_more(option):
    parser = rec.DataParser.from_config([{"name": "a", "type": "id", "num_buckets": 2, option: "|"}])
    full = "|".join("1" * 1_000_000)
    assert parser.parse({"a": pa.array([full, "1|0"])})["a.lengths"].tolist() == [1_000_000, 2]
    with pytest.raises(rec.RecError, match=r"feature 'a'.*1,000,001 values, and the limit is 1,000,000"):
        parser.parse({"a": pa.array(["1", full + "|1"])})
