"""TorchEasyRec's own example configs convert and train."""

import math

import pytest
from converting import Converted

import rec
from rec_tzrec.convert.notes import Kind

# Each sample's model, its number of features, and its metrics.
SAMPLES = {
    "dbmtl_taobao_seq": ("dbmtl", 17, {"auc_ctr", "auc_cvr"}),
    "deepfm_criteo": ("tzrec_deepfm", 65, {"auc"}),
    "dlrm_criteo": ("dlrm", 39, {"auc"}),
    "dssm_taobao": ("dssm", 17, {"sampled_recall@1", "sampled_recall@5"}),
    "masknet_criteo": ("masknet", 39, {"auc"}),
    "mind_taobao": ("tzrec_mind", 19, {"sampled_recall@1", "sampled_recall@5"}),
    "mmoe_taobao": ("mmoe", 16, {"auc_ctr", "auc_cvr"}),
    "multi_tower_din_taobao": ("multi_tower", 17, {"auc"}),
    "pepnet_taobao": ("pepnet", 17, {"auc_ctr", "auc_cvr"}),
    "wukong_criteo": ("wukong", 39, {"auc"}),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_keeps_its_architecture_and_trains(name, shared, tmp_path):
    model, features, metrics = SAMPLES[name]
    converted = Converted((shared / f"data/tzrec-configs/{name}.config").read_text("utf-8"), tmp_path)
    assert converted.keys(Kind.MODEL) == set()
    assert (converted.loaded.model.type, len(converted.loaded.features)) == (model, features)

    result = converted.train()
    assert result.step == 3
    assert metrics <= result.metrics.keys()
    assert all(math.isfinite(value) for value in result.metrics.values())


def test_the_only_other_sample_has_a_model_that_rec_lacks(shared, tmp_path):
    [other] = [path for path in shared.glob("data/tzrec-configs/*.config") if path.stem not in SAMPLES]
    with pytest.raises(rec.RecError, match="no equivalent of the model tdm"):
        Converted(other.read_text("utf-8"), tmp_path)
