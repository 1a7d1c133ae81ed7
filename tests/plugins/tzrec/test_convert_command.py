"""`rec convert` itself."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from converting import LOSS, config, group

import rec


@pytest.fixture
def convert(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments, name="pipeline.config"):
        Path(name).write_text(text, "utf-8")
        return cli("convert", name, *arguments)

    return run


def test_what_is_left_behind_is_listed_by_kind_on_the_terminal_and_in_the_job(convert):
    model = group("wide", "u") + group("deep", "u i") + "deepfm { oddity: 8 }" + LOSS
    text = "eval_config { num_steps: 5 }\nnovelty { a: 1 }\n" + config(model, data="pin_memory: false")
    status, printed = convert(text, "--output", "jobs/a.yaml")
    listed = [
        "Not carried over, and changes the model or what it learns:",
        "  - novelty (line 2): rec does not know this key here, nor its effect",
        "  - model_config.deepfm.oddity (line 14): rec does not know this key here, nor its effect",
        "Changes only what is measured:",
        "  - eval_config.num_steps (line 1): evaluation takes every row",
        "Not carried over, and has no effect or concerns only TorchEasyRec's runtime:",
        "  - data_config.pin_memory (line 6): rec lays out and delivers batches in its own way",
    ]
    assert (status, printed.splitlines()) == (0, [*listed, "Wrote jobs/a.yaml. Next: rec check jobs/a.yaml"])
    assert Path("jobs/a.yaml").read_text().splitlines()[2:9] == [f"# {line}" for line in listed]
    assert rec.load_job("jobs/a.yaml").model.type == "tzrec_deepfm"


def test_a_key_is_listed_wherever_it_is_unknown(convert):
    text = config(extra="feature_configs { raw_feature { feature_name: 'f' } }")
    marked = text.split("{")
    status, printed = convert(
        "".join(f"{part}{{ odd{n}: 1 " for n, part in enumerate(marked[:-1])) + marked[-1]
    )
    assert status == 0
    assert all(f".odd{n} (line" in printed for n in range(len(marked) - 1))
    assert "feature_configs.sequence_feature.features.id_feature.odd" in printed


def test_a_file_is_replaced_only_when_told_to(convert):
    Path("job.yaml").write_text("mine")
    status, printed = convert(config())
    assert (status, Path("job.yaml").read_text()) == (2, "mine")
    assert "--force" in printed
    assert convert(config(), "--output", "pipeline.config", "--force")[0] == 2
    assert Path("pipeline.config").read_text() == config()
    assert convert(config(), "--force")[0] == 0
    assert rec.load_job("job.yaml").model.type == "dcn"


@pytest.mark.parametrize(
    ("path", "kept"),
    [
        (
            "memory://me:hunter2,x@b/a.parquet,memory://me:hunter2@b/b.parquet",
            ["memory://b/a.parquet", "memory://b/b.parquet"],
        ),
        (
            "kafka://127.0.0.1:1/t?group.id=g&sasl.username=me&sasl.password=hunter2",
            "kafka://127.0.0.1:1/t?group.id=g",
        ),
    ],
)
def test_credentials_stay_behind(path, kept, convert):
    status, printed = convert(config(path=path, extra="access_key: 'hunter2'"))
    text = Path("job.yaml").read_text()
    assert (status, yaml.safe_load(text)["data"]["train"]) == (0, kept)
    assert "hunter2" not in printed + text
    assert "its credentials are left out" in printed


def test_a_name_cannot_break_out_of_a_comment(convert):
    extra = r"feature_configs { custom_feature { feature_name: 'a\nseed: 7\u2028seed: 7' } }"
    assert convert(config(extra=extra))[0] == 0
    assert rec.load_job("job.yaml").seed == 0


def test_a_job_that_does_not_validate_is_kept_and_reported(convert):
    status, printed = convert(config(group("all", "u missing") + "dcn_v1 {}"))
    assert status == 2
    assert "job.yaml is written, but does not validate yet" in printed
    assert "there is no feature 'missing'" in printed
    assert Path("job.yaml").exists()


@pytest.mark.parametrize("text", ["", "model_config {", "model_config { dc2vr {} }"])
def test_nothing_is_written_for_a_config_that_cannot_be_converted(text, convert):
    status, printed = convert(text)
    assert (status, Path("job.yaml").exists()) == (2, False)
    assert "pipeline.config" in printed


def test_an_fg_json_gives_features(convert):
    entry = {"feature_type": "id_feature", "feature_name": "a", "expression": "user:a", "num_buckets": 5}
    status, printed = convert(json.dumps({"features": [entry | {"novelty": 1}]}), name="fg.json")
    text = Path("job.yaml").read_text()
    feature = {"name": "a", "type": "id", "expression": "user:a", "num_buckets": 5}
    assert (status, yaml.safe_load(text)) == (0, {"data": {"conventions": "pyfg"}, "features": [feature]})
    assert "novelty" in printed
    assert "novelty" in text


def test_an_fg_json_leaves_its_credentials_behind(convert):
    entry = {"feature_type": "id_feature", "feature_name": "a", "vocab_file": "memory://me:hunter2@b/words"}
    group = {"sequence_name": "s", "features": [entry]}
    status, printed = convert(json.dumps({"features": [group]}), name="fg.json")
    [written] = yaml.safe_load(Path("job.yaml").read_text())["features"]
    assert (status, written["features"][0]["vocab_file"]) == (0, "memory://b/words")
    assert "credentials" in printed


def test_help_does_not_load_torch():
    code = "import sys; from rec.cli.main import main; main(['--help']); assert 'torch' not in sys.modules"
    assert (
        "convert"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )
