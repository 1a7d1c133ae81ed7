"""`rec convert --checkpoint --export`, on checkpoints that the tests make and on TorchEasyRec's own."""

import io
import json
import os
import pickle
from itertools import pairwise, product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from converting import LOSS, config, group
from plugins.serve.served import serving
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

import rec

BAGS = "model.embedding_group.emb_impls.__BASE__.ebc.embedding_bags"
HISTORY = "sequence_groups { feature_names: ['i', 's__i'] } sequence_encoders { pooling_encoder {} }"
GROUPS = group("wide", "u i", "group_type: WIDE") + group("deep", "u i", HISTORY)
MODEL = GROUPS + "deepfm { wide_embedding_dim: 6 deep { hidden_units: 5 } }" + LOSS
SEQUENCES = "model.embedding_group.seq_emb_impls.__BASE__.ec_dict.4.embeddings"
SHAPES = {
    **{f"{BAGS}.{name}_emb.weight": (9, 4) for name in "ui"},
    **{f"{BAGS}.{name}_emb_wide.weight": (9, 6) for name in "ui"},
    **{f"{SEQUENCES}.{name}_emb.weight": (9, 4) for name in ("i", "s__i")},
    "model.deep_mlp.mlp.0.perceptron.0.weight": (5, 12),
    "model.deep_mlp.mlp.0.perceptron.0.bias": (5,),
    "model.output_mlp.weight": (1, 5),
    "model.output_mlp.bias": (1,),
}
ROWS = {"u": [0, 3, 8, 5], "i": [7, 2, 2, 0], "x": [0.0] * 4, "s__i": ["1;2", "8", "0;0;4", "5;6"]}
EXPORT = ("--checkpoint", "run/model.ckpt-7", "--export", "export")


def drawn(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {key: 0.4 * torch.randn(shape, generator=generator) for key, shape in SHAPES.items()}


def scores_of(weights, users=ROWS["u"]):
    """DeepFM without an fm group, in which the pooled history is a third field."""
    scores = []
    for u, i, seen in zip(users, ROWS["i"], ROWS["s__i"], strict=True):
        history = weights[f"{SEQUENCES}.s__i_emb.weight"][[*map(int, seen.split(";"))]].mean(0)
        a, b, c = weights[f"{BAGS}.u_emb.weight"][u], weights[f"{BAGS}.i_emb.weight"][i], history
        wide = weights[f"{BAGS}.u_emb_wide.weight"][u].sum() + weights[f"{BAGS}.i_emb_wide.weight"][i].sum()
        layer = "model.deep_mlp.mlp.0.perceptron.0"
        hidden = (weights[f"{layer}.weight"] @ torch.cat([a, b, c]) + weights[f"{layer}.bias"]).relu()
        deep = weights["model.output_mlp.weight"] @ hidden + weights["model.output_mlp.bias"]
        scores.append(float((wide + a @ b + a @ c + b @ c + deep).sigmoid()))
    return pytest.approx(scores, abs=1e-6)


def save(weights, folder="run/model.ckpt-7/model"):
    dcp.save(weights, checkpoint_id=folder, no_dist=True)


def save_sharded(weights, row_cuts, column_cuts, folder=Path("run/model.ckpt-7/model")):
    """As several ranks save it: each table in a grid of shards, with a file for each rank."""
    folder.mkdir(parents=True)
    entries, places = {}, {}
    for key, whole in weights.items():
        cuts = (row_cuts, column_cuts) if "_emb" in key else ((), ())
        spans = [pairwise([0, *inner, size]) for inner, size in zip(cuts, whole.shape, strict=False)]
        chunks = []
        for rank, box in enumerate(product(*spans)):
            shard, offsets = whole[tuple(slice(*span) for span in box)].clone(), torch.Size(x for x, _ in box)
            torch.save(shard, content := io.BytesIO())
            with (folder / f"__{rank}_0.distcp").open("ab") as file:
                place = _StorageInfo(f"__{rank}_0.distcp", file.tell(), file.write(content.getvalue()))
            places[metadata.MetadataIndex(key, offsets, rank)] = place
            chunks.append(metadata.ChunkStorageMetadata(offsets, shard.shape))
        properties = metadata.TensorProperties(whole.dtype)
        entries[key] = metadata.TensorStorageMetadata(properties, whole.shape, chunks[::-1])
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(entries, storage_data=places)))


def exported(**columns):
    return rec.load_model("export").predict(pa.table(ROWS | columns))["score"].to_pylist()


@pytest.fixture
def convert(cli, tmp_path, monkeypatch):
    """The config's training rows do not exist."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, model=MODEL, edit=("", ""), **options):
        text = config(model, **{"mode": "FG_NONE"} | options).replace("/runs/a", "new")
        Path("pipeline.config").write_text(text.replace(*edit, 1))
        return cli("convert", "pipeline.config", *arguments)

    return run


@pytest.fixture
def refused(convert):
    """The message of a conversion that must fail, and leave nothing behind."""

    def run(*arguments, **options):
        before = {*Path().rglob("*"), Path("pipeline.config")}
        status, printed = convert(*(arguments or EXPORT), **options)
        assert (status, {*Path().rglob("*")}) == (2, before), printed
        return " ".join(printed.split())

    return run


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")


@pytest.mark.parametrize("name", ["deepfm", "deepfm_two_ranks"])
def test_a_reference_checkpoint_scores_and_learns_as_it_did(name, case):
    case(name).check()


@pytest.mark.parametrize("cuts", [((), ()), ((4, 9), ()), ((), (2,)), ((1, 5), (3,))])
def test_tables_are_put_together_from_any_sharding(cuts, convert):
    save_sharded(weights := drawn(), *cuts)
    status, printed = convert(*EXPORT)
    assert status == 0, printed
    assert exported() == scores_of(weights)


def test_raw_rows_reach_a_feature_and_its_copy(convert):
    save(weights := drawn())
    assert convert(*EXPORT, mode="FG_DAG")[0] == 0
    rows = pa.table({"uid": ROWS["u"], "iid": ROWS["i"], "x": ROWS["x"], "s__iid": ROWS["s__i"]})
    assert rec.load_model("export").predict(rows)["score"].to_pylist() == scores_of(weights)


def test_the_hash_is_the_one_that_the_environment_chose_in_training(convert, monkeypatch):
    save(drawn())
    options = {"mode": "FG_DAG", "edit": ("num_buckets", "hash_bucket_size")}
    monkeypatch.delenv("USE_FARM_HASH_TO_BUCKETIZE", raising=False)
    assert "USE_FARM_HASH_TO_BUCKETIZE=true" in convert(*EXPORT, **options)[1]
    monkeypatch.setenv("USE_FARM_HASH_TO_BUCKETIZE", "true")
    assert "USE_FARM_HASH" not in convert(*EXPORT, "--force", **options)[1]
    features = yaml.safe_load(Path("export/job.yaml").read_text())["features"]
    assert [each["name"] for each in features if each.get("hash") == "farm"] == ["u", "u_wide"]


def test_the_export_is_served(convert):
    save(weights := drawn())
    convert(*EXPORT)
    with serving(Path("export")) as client:
        assert client.scores({"rows": pa.table(ROWS).to_pylist()})["score"] == scores_of(weights)


def test_a_model_dir_stands_for_its_newest_checkpoint(convert):
    save(drawn(1), "run/model.ckpt-9/model")
    save(weights := drawn(), "run/model.ckpt-10/model")
    assert "model.ckpt-10" in convert("--checkpoint", "run", "--export", "export")[1]
    assert exported() == scores_of(weights)
    assert json.loads(Path("export/export.json").read_text())["step"] == 10


@pytest.mark.parametrize("is_used", [True, False])
def test_the_averaged_layers_are_taken_where_the_config_exports_them(is_used, convert):
    save(weights := drawn())
    averaged = {key: each for key, each in drawn(1).items() if "_emb" not in key}
    save(averaged | {"__n_averaged__": torch.tensor(3)}, "run/model.ckpt-7/dense_ema")
    extra = "" if is_used else "export_config { use_dense_ema: false }"
    assert convert(*EXPORT, dense="adam_optimizer {} ema {}", extra=extra)[0] == 0
    assert exported() == scores_of(weights | averaged if is_used else weights)


def test_zero_collision_tables_keep_the_ids_of_all_ranks(convert):
    weights, empty, saved = drawn(), 2**63 - 1, {}
    owner = "model.embedding_group.emb_impls.__BASE__.mc_ebc"
    for table in ("u_emb", "u_emb_wide"):
        maps = f"{owner}._managed_collision_collection._managed_collision_modules.{table}"
        saved[f"{owner}._embedding_module.embedding_bags.{table}.weight"] = weights[f"{BAGS}.{table}.weight"]
        # Two ranks, of which each has sorted only its own ids.
        saved[f"{maps}._mch_sorted_raw_ids"] = torch.tensor([50, 700, *[empty] * 3, 6, 60, empty, empty])
        saved[f"{maps}._mch_remapped_ids_mapping"] = torch.tensor([3, 0, 1, 2, 4, 7, 5, 6, 8])
        saved[f"{maps}._mch_counts"] = torch.tensor([2, 1, 0, 0, 0, 4, 1, 0, 0])
        saved[f"{maps}._output_segments_tensor"] = torch.tensor([0, 5, 9, *[-1] * 1022])
        saved[f"{maps}._current_iter_tensor"] = torch.tensor([7])
    save(saved | {key: each for key, each in weights.items() if ".u_emb" not in key})
    status, printed = convert(*EXPORT, edit=("num_buckets: 9", "zch { zch_size: 9 lfu {} }"))
    assert status == 0, printed
    assert exported(u=[700, 6, 61, 50]) == scores_of(weights, users=[0, 7, 8, 3])


def test_fine_tuning_starts_from_the_export_of_its_checkpoint(convert):
    weights = drawn()
    save({key.replace("output_mlp.bias", "old.bias"): each for key, each in weights.items()})
    Path("keys.txt").write_text("model.output_mlp.bias\tmodel.old.bias\n")
    pq.write_table(pa.table(ROWS | {"y": [0, 1, 0, 1]}), "rows.parquet")
    options = {
        "train": "fine_tune_checkpoint: 'run' fine_tune_ckpt_param_map: 'keys.txt' num_steps: 1",
        "dense": "sgd_optimizer { lr: 1e-9 }",
        "sparse": "sgd_optimizer { lr: 1e-9 }",
        "path": "rows.parquet",
    }
    assert "--export" in convert(**options)[1]
    assert convert("--export", "start", "--output", "jobs/job.yaml", **options)[0] == 0
    assert yaml.safe_load(Path("jobs/job.yaml").read_text())["train"]["warm_start"] == "../start"
    rec.run(rec.load_job("jobs/job.yaml", ["train.report=false", "train.tensorboard=false"]))
    assert rec.load_model("new/export").predict(pa.table(ROWS))["score"].to_pylist() == scores_of(weights)


def test_two_towers_score_pairs_without_the_samplers_table(convert):
    bags = "embedding_group.emb_impls.{}.ebc.embedding_bags"
    users, items = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    weights = {f"model.{bags.format('__BASE__')}.u_emb.weight": users.clone()}
    save(weights | {f"model.{bags.format('__NEG__')}.i_emb.weight": items.clone()})
    model = (
        group("a", "u") + group("b", "i") + "dssm_v2 { user_tower { input: 'a' } item_tower { input: 'b' } }"
    )
    data = "negative_sampler { input_path: 'gone.txt' num_sample: 2 attr_fields: 'i' item_id_field: 'i' }"
    status, printed = convert(*EXPORT, model=model, data=data)
    assert (status, "The export has no items" in printed) == (0, True), printed
    assert exported() == pytest.approx((users[ROWS["u"]] * items[ROWS["i"]]).sum(1).tolist(), abs=1e-5)


def test_each_weight_that_does_not_fit_is_named(refused):
    weights = drawn() | {"model.extra.weight": torch.ones(2), "model.output_mlp.weight": torch.ones(1, 6)}
    weights[f"{BAGS}.u_emb.weight"] = torch.ones(8, 4)
    del weights["model.deep_mlp.mlp.0.perceptron.0.bias"], weights[f"{BAGS}.i_emb_wide.weight"]
    save(weights)
    message = refused()
    assert "it lacks model.deep_mlp.mlp.0.perceptron.0.bias" in message
    assert f"it lacks {BAGS}.i_emb_wide.weight" in message
    assert "model.extra.weight is left over" in message
    assert "model.output_mlp.weight has shape [1, 6], but the config gives [1, 5]" in message
    assert "u_emb.weight has shape [8, 4], but the config gives [9, 4]" in message


class Command:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_nothing_that_a_checkpoint_names_is_run(refused):
    save_sharded(drawn(), (), (), folder := Path("run/model.ckpt-7/model"))
    index = pickle.loads((folder / ".metadata").read_bytes())
    torch.save(Command(), folder / "other")
    place = _StorageInfo("other", 0, (folder / "other").stat().st_size)
    index.storage_data = dict.fromkeys(index.storage_data, place)
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert "something else than tensors" in refused()
    (folder / ".metadata").write_bytes(pickle.dumps(Command()))
    assert "mkdir, which is no part of torch's metadata" in refused()


def test_a_checkpoint_that_is_not_whole_is_refused(refused):
    save_sharded(drawn(), (4,), (), folder := Path("run/model.ckpt-7/model"))
    content, index = (folder / "__1_0.distcp").read_bytes(), pickle.loads((folder / ".metadata").read_bytes())
    (folder / "__1_0.distcp").write_bytes(content[:-10])
    assert "__1_0.distcp: this file of the checkpoint cannot be read" in refused()
    (folder / "__1_0.distcp").write_bytes(content)
    index.state_dict_metadata[f"{BAGS}.u_emb.weight"].chunks.pop()
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert "u_emb.weight do not make up the whole tensor" in refused()
    (folder / ".metadata").unlink()
    assert ".metadata: this file of the checkpoint cannot be read" in refused()


def test_only_an_export_is_replaced(convert, refused):
    save(drawn(1))
    assert "is not an export" in refused("--checkpoint", "run", "--export", "run")
    assert "is not an export" in refused("--checkpoint", "run", "--export", "pipeline.config")
    assert convert(*EXPORT)[0] == 0
    save(weights := drawn())
    assert convert(*EXPORT, "--force")[0] == 0
    assert exported() == scores_of(weights)


def test_what_cannot_be_exported_is_refused_before_anything_is_written(refused):
    assert "there is no such folder" in refused()
    assert "Add --export" in refused("--checkpoint", "run")
    assert "Add --checkpoint" in refused("--export", "export")
    assert "cannot be a URI" in refused("--checkpoint", "run", "--export", "memory://bucket/export")
    save(drawn())
    assert "deepfm.novelty" in refused(edit=("wide_embedding_dim", "novelty: 1 wide_embedding_dim"))
    assert "there is no feature 'lost'" in refused(edit=("['u', 'i']", "['u', 'lost']"))
