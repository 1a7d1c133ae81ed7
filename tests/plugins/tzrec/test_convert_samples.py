"""TorchEasyRec's own example configs convert and train."""

import math

import pytest
from converting import Converted

from rec_tzrec.convert.notes import Kind

# Each sample's model, its number of features without their copies, and its metrics.
SAMPLES = {
    "dbmtl_taobao_seq": ("dbmtl", 17, {"auc_ctr", "auc_cvr"}),
    "deepfm_criteo": ("tzrec_deepfm", 39, {"auc"}),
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
@pytest.mark.long
def test_a_sample_keeps_its_architecture_and_trains(name, shared, tmp_path):
    model, features, metrics = SAMPLES[name]
    converted = Converted((shared / f"data/tzrec-configs/{name}.config").read_text("utf-8"), tmp_path)
    assert converted.keys(Kind.MODEL) == set()
    originals = [feature for feature in converted.job["features"] if "encoded_column" not in feature]
    assert (converted.loaded.model.type, len(originals)) == (model, features)

    result = converted.train()
    assert result.step == 3
    assert metrics <= result.metrics.keys()
    assert all(math.isfinite(value) for value in result.metrics.values())


def test_the_sample_of_tdm_builds_its_own_tree_where_the_files_of_one_are_absent(shared, tmp_path):
    converted = Converted((shared / "data/tzrec-configs/tdm_taobao.config").read_text("utf-8"), tmp_path)
    assert "model_config.tdm" in converted.keys(Kind.LEARNING)
    assert converted.job["tree"] == {"branching": 2, "negatives": 25, "beam": 400}
    assert converted.train().metrics == {"recall@200": 1}
