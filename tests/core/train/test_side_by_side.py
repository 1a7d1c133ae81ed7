"""`rec predict` scores two batches at once when torch has threads for that."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import rec

# Two threads in one copy of it would take each other's rows.
FORGETFUL = """
import time, torch, rec

class Forgetful(rec.RankModel):
    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        self.layer = torch.nn.Linear(inputs.width("deep"), outputs)

    def predict(self, features):
        self.rows = features["deep"]
        time.sleep(0.005)
        if len(self.rows) == 13:
            raise rec.RecError("thirteen rows")
        return self.layer(self.rows)

@rec.hookimpl
def rec_components():
    return {"rec.models": {"forgetful": Forgetful}}
"""


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_scores_keep_their_rows_and_a_failure_leaves_no_output(project, cli, three_threads):
    (project.folder / "forgetful.py").write_text(FORGETFUL)
    project.define(plugins=["forgetful.py"], model="forgetful")
    project.run(
        "features.item.hash_bucket_size=null", "features.item.zch={zch_size: 12, eviction_interval: 2}"
    )
    source, output = project.folder / "eval.parquet", project.folder / "scores.parquet"
    command = ["predict", project.export, "--input", source, "--output", output, "--trust-plugins"]

    status, printed = cli(*command, "--batch-size", 17)  # The last batch has 13 rows.
    assert (status, "thirteen rows" in printed, output.exists()) == (2, True, False)

    assert cli(*command, "--batch-size", 7, "--keep", "row")[0] == 0
    scored = pq.read_table(output)
    expected = rec.load_model(project.export, trust_plugins=True).predict(project.eval_rows)
    assert scored["row"] == project.eval_rows["row"]
    np.testing.assert_allclose(scored["score"], expected["score"], atol=1e-6)
    assert torch.get_num_threads() == 3
