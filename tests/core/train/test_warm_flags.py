"""A warm start in which a dense feature gains the flag of a missing number."""

import numpy as np
import pytest
from toy import JOB, rows

import rec

STILL = ("train.sparse_optimizer.lr=1e-12", "train.dense_optimizer.lr=1e-12", "train.num_steps=1")
USER, ITEM, _, PRICE = JOB["features"]


def scores(result, table):
    return rec.load_model(result.export_dir).predict(table)["score"].to_numpy()


@pytest.mark.parametrize(
    "model",
    [
        {"type": "dcn"},
        {"type": "dcn_v2"},
        {"type": "dcn_v2", "structure": "stacked", "low_rank": 2},
        {"type": "final_mlp", "second": {"hidden_units": [4]}},
    ],
    ids=str,
)
def test_cross_layers_and_gates_score_as_they_did(project, model):
    project.define(features=[USER, PRICE, ITEM], model=model | {"hidden_units": [8]})
    source = project.run_in("source", "data.conventions=pyfg", "train.num_steps=3")
    warm = project.run(f"train.warm_start={source.export_dir}", *STILL)
    new = rows(50, seed=2)
    np.testing.assert_allclose(scores(warm, new), scores(source, new), atol=1e-6)
    assert "Fresh" not in (project.model_dir / "warm_start.txt").read_text()
