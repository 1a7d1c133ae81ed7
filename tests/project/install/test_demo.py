import json
import runpy
from pathlib import Path

import pandas as pd

from rec.cli.main import main

DEMO = Path(__file__).resolve().parents[3] / "examples" / "demo"


def test_the_demo_finds_the_planted_interaction(tmp_path):
    runpy.run_path(DEMO / "generate.py")["main"](tmp_path / "data")
    (tmp_path / "job.yaml").write_text((DEMO / "job.yaml").read_text())
    assert main(["run", str(tmp_path / "job.yaml")]) == 0
    run = tmp_path / "runs" / "demo"
    assert json.loads((run / "metrics.json").read_text())["metrics"]["auc"] > 0.78

    files = ["--input", str(tmp_path / "data" / "new.csv"), "--output", str(tmp_path / "scores.csv")]
    assert main(["predict", str(run / "export"), *files, "--keep", "age,genre"]) == 0
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores[scores.age < 20].groupby("genre").score.mean().idxmax() == "comedy"
    assert scores[scores.age >= 60].groupby("genre").score.mean().idxmax() == "sport"
