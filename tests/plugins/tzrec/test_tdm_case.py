"""TorchEasyRec's TDM, with its tree and its weights."""

import pyarrow.parquet as pq
import pytest
from converting import LOSS, Converted, config, group

import rec
from rec_tzrec.convert.notes import Kind

ITEMS = 14


@pytest.fixture
def tdm(case):
    return case("tdm")


def test_given_pairs_have_the_recorded_scores_losses_and_gradients(tdm):
    parser = tdm.task.parser("train")
    pairs = parser.to_batch(parser.parse(tdm.rows))
    tdm.check_outputs()
    tdm.check_losses(batch=pairs)
    tdm.check_gradients(batch=pairs)


def test_the_search_ranks_the_leaves_of_their_tree_by_the_scores_of_pairs(tdm):
    user, items = tdm.rows.slice(0, 1), pq.read_table(tdm.folder / "items.parquet")
    pairs = user.take([0] * ITEMS).drop_columns(["item_id", "category", "price"])
    for name in ("item_id", "category", "price"):
        pairs = pairs.append_column(name, items[name])
    scores = [each[1] for each in tdm.model.predict(pairs)["score"].to_pylist()]
    found = tdm.model.recommend(user, k=100)
    assert len(found) == ITEMS
    expected = dict(zip(items["item_id"].to_pylist(), scores, strict=True))
    assert dict(zip(found["item_id"].to_pylist(), found["score"].to_pylist(), strict=True)) == pytest.approx(
        expected, abs=1e-5
    )


def test_the_job_goes_on_training_in_their_tree(tdm):
    overrides = ["data.num_workers=0", "train.report=false", "train.tensorboard=false"]
    result = rec.run(rec.load_job(tdm.folder / "job.yaml", [*overrides, f"train.warm_start={tdm.export}"]))
    assert result.step == 1
    assert (result.export_dir / "tree.arrow").read_bytes() == (tdm.export / "tree.arrow").read_bytes()


def test_weights_need_no_training_rows_and_without_their_tree_only_score_pairs(tdm):
    arguments = ["convert", "pipeline.config", "--checkpoint", "model.ckpt-1"]
    (tdm.folder / "rows.parquet").unlink()
    tdm.run(*arguments, "--export", "second", "--output", "second.yaml")
    (tdm.folder / "node_table.txt").unlink()
    tdm.run(*arguments, "--export", "third", "--output", "third.yaml")
    model = rec.load_model(tdm.folder / "third")
    tdm.close(model.predict(tdm.rows)["score"].to_pylist(), tdm.expected["outputs"]["probs"])
    with pytest.raises(rec.RecError, match="without their tree"):
        model.recommend(tdm.rows, k=1)
    pq.write_table(tdm.rows, tdm.folder / "rows.parquet")
    tdm.run("run", "third.yaml", "train.warm_start=third", "data.num_workers=0", "train.report=false")


def test_the_samplers_keys_become_the_tree_block(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("nodes.txt", "edges.txt"):
        (tmp_path / name).touch()
    sampler = """tdm_sampler { item_input_path: "nodes.txt" predict_edge_input_path: "edges.txt"
        item_id_field: "iid" attr_fields: "x" layer_num_sample: [0, 1, 3]
        remain_ratio: 0.5 probability_type: "RECIPROCAL" }"""
    model = group("seq", "i s__i", "group_type: SEQUENCE") + group("a", "u x") + group("b", "u") + LOSS
    model += "tdm { multiwindow_din { windows_len: [2, 3] attn_mlp { hidden_units: 4 } } final {} }"
    converted = Converted(config(model, data=sampler), tmp_path)
    assert converted.keys(Kind.MODEL) == set()
    assert converted.job["feature_groups"] == {"deep": ["u", "x", "u_copy"]}
    assert converted.job["tree"] == {
        "edges": {"uri": "edges.txt", "type": "tsv"},
        "negatives": [1, 3],
        "level_share": 0.5,
        "level_chances": "reciprocal",
        "beam": 400,
    }
