"""An export is measured as its job is, and as scikit-learn measures the scores that it serves."""

import json

import pytest
from sklearn.metrics import log_loss

import rec
from rec.cli.main import main


def test_an_export_prints_what_its_job_does(finished, capsys):
    def printed(*arguments):
        assert main(["eval", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    of_export = printed(finished.export, "--input", finished.folder / "eval.parquet")
    assert of_export["metrics"] == pytest.approx(printed(finished.job_file)["metrics"])
    model = rec.load_model(finished.export)
    scores = model.predict(finished.eval_rows)["score"]
    assert of_export["metrics"]["log_loss"] == pytest.approx(log_loss(finished.eval_rows["label"], scores))
    assert model.measuring().user_id_field == "user"
