"""Using an export imports none of what only training needs, which would double the time of a small job."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

PROGRAM = """
import sys
from rec.cli.main import main

for command in [
    "predict ranking/run/export --input ranking/new.parquet --output scores.parquet",
    "eval ranking/run/export --input ranking/eval.parquet",
    "recommend retrieval/run/export --input retrieval/new.parquet --output top.parquet -k 3",
]:
    assert main(command.split()) == 0, command
import pyarrow.parquet, rec, rec_serve.server

rec.load_model("ranking/run/export").predict(pyarrow.parquet.read_table("ranking/new.parquet"))
heavy = {"torchrec", "fbgemm_gpu", "torch._dynamo", "torch.distributed.checkpoint"}
print(sorted(heavy & sys.modules.keys()))
"""


def test_scoring_imports_no_torchrec_and_gives_the_recorded_answers(tmp_path):
    for name in ("ranking", "retrieval"):
        shutil.unpack_archive(Path(__file__).parent / "3ff240b" / f"{name}.tar.gz", tmp_path / name)
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "[]"
    for name, output, key in [("ranking", "scores", "score"), ("retrieval", "top", "top score")]:
        recorded = json.loads((tmp_path / name / "answers.json").read_text())["stopped"][key]
        scores = pq.read_table(tmp_path / f"{output}.parquet")["score"].to_pylist()
        assert scores == pytest.approx(recorded, abs=1e-6)
