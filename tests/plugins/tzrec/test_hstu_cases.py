"""TorchEasyRec's HSTU checkpoints give its scores, losses and gradients, and their jobs train on."""

import re

import numpy as np
import pyarrow as pa
import pytest
import torch
from plugins.serve.served import serving
from torch.distributed import checkpoint

import rec
from rec_models.retrieval.samplers.negative import NegativeSampler
from rec_tzrec.convert.job import convert_config
from rec_tzrec.weights.saved import SavedWeights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
TOKENS = "_hstu_transducer._input_preprocessor."


@pytest.mark.parametrize("name", ["dlrm_hstu", "ultra_hstu"])
def test_rankers(case, name):
    case = case(name)
    case.check()
    assert "hanges the model" not in (case.folder / "job.yaml").read_text()
    case.run("run", "job.yaml", "data.num_workers=0", "train.report=false")


def test_the_server_gives_lists(case):
    case = case("dlrm_hstu")
    with serving(case.export) as server:
        answer = server.scores({"rows": case.rows.drop_columns("offer_action").to_pylist()})
    case.close(answer["score_like"], case.expected["outputs"]["probs_like"])


def test_hstu_match(case, monkeypatch):
    case = case("hstu_match")
    recorded = pa.array(case.expected["negative_items"])
    with monkeypatch.context() as patch:
        patch.setattr(
            NegativeSampler, "sample", lambda self, *_: rec.Negatives(self.catalogue.index.find(recorded))
        )
        case.check()
    scores = np.array(case.expected["outputs"]["user_vector"]) @ case.model.item_vectors().T
    case.close(case.model.recommend(case.rows, k=1)["score"], scores.max(1))
    case.run("run", "job.yaml", "data.num_workers=0", "train.report=false")


def converted(case, replacements, *, dropped="^$", added=None):
    """The export of an edited config, and of a checkpoint with these keys dropped and these shapes added."""
    config, saved = case.folder / "pipeline.config", SavedWeights(case.folder / "model.ckpt-1")
    text = " ".join(config.read_text().split())
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    config.write_text(text)
    tensors = {key: saved.read(key) for key in saved.keys if not re.search(dropped, key)}
    tensors |= {key: torch.rand(shape) for key, shape in (added or {}).items()}
    tensors = {f"model.{key}": tensor for key, tensor in tensors.items()}
    checkpoint.save(tensors, checkpoint_id=case.folder / "model.ckpt-2/model", no_dist=True)
    case.run("convert", config, "--output", "other.yaml", "--checkpoint", "model.ckpt-2", "--export", "other")
    return rec.load_model(case.folder / "other")


@pytest.mark.parametrize("name", ["dlrm_hstu", "hstu_match"])
def test_raw_rows_with_the_newest_item_first(case, name):
    case = case(name)
    key = f"{name} {{"
    model = converted(case, {key: f"{key} sequence_timestamp_is_ascending: false", "FG_NONE": "FG_DAG"})
    rows = {
        name: [";".join(cell.split(";")[::-1]) for cell in cells] if "__" in name else cells
        for name, cells in case.rows.to_pydict().items()
    }
    outputs = case.expected["outputs"]
    expected = outputs.get("probs_click") or outputs["score"]
    for history, scores, wanted in zip(
        rows["past__item_id"], model.predict(rows).column(0), expected, strict=True
    ):
        if history:  # From raw rows, pyfg makes an empty history one of a default item.
            case.close(scores.as_py()[::-1], wanted)


def layer(name, *shape):
    return {f"{TOKENS}{name}.weight": shape, f"{TOKENS}{name}.bias": shape[:1]}


@pytest.mark.parametrize(
    ("encoder", "shapes"),
    [
        ("pad_content_encoder { }", {f"{TOKENS}_content_encoder._target_enrich_dummy_embeddings": (1, 4)}),
        (
            "mlp_content_encoder { uih_mlp { hidden_units: 12 } target_mlp { hidden_units: 12 } }",
            layer("_content_encoder.uih_mlp.mlp.0.perceptron.0", 12, 8)
            | layer("_content_encoder.target_mlp.mlp.0.perceptron.0", 12, 12),
        ),
    ],
)
def test_the_weights_of_the_other_options_find_their_places(case, encoder, shapes):
    case, by_row = case("dlrm_hstu"), "_content_embedding_mlp."
    replacements = {
        "contextual_preprocessor": "contextual_interleave_preprocessor",
        "slice_content_encoder { }": encoder,
        "simple_mlp { hidden_dim: 10 }": "parameterized_mlp { hidden_dim: 5 }",
        "max_seq_len: 12": "max_seq_len: 12 concat_contextual_features: true",
        " stu {": " stu { max_attn_len: 3 attn_alpha: 0.25 scaling_seqlen: 7 contextual_seq_len: 0",
    }
    added = {
        **shapes,
        f"{TOKENS}_batched_contextual_linear_weights": (1, 16, 12),
        f"{TOKENS}_batched_contextual_linear_bias": (1, 1, 12),
        **layer(f"{by_row}_dense_features_compress", 5, 16),
        **layer(f"{by_row}_attn_raw_weights.0", 144, 5),
        **{f"{TOKENS}{by_row}_attn_weights_norm.{name}": (12, 12) for name in ("weight", "bias")},
        **layer(f"{by_row}_res_weights.0", 5, 5),
        **layer(f"{by_row}_res_weights.1", 5),
        **layer(f"{by_row}_res_weights.2", 12, 5),
    }
    model = converted(case, replacements, dropped=by_row, added=added)
    config = model.job.model
    assert (config.window, config.attention_scale, config.attention_divisor) == (3, 0.25, 7)
    assert (config.interleave, config.context_as_history, config.projection.context_dropout) == (
        True,
        True,
        0.3,
    )
    assert np.isfinite(model.predict(case.rows)["score_like"].combine_chunks().flatten()).all()


CONFIG = """
train_input_path: "rows.parquet" model_dir: "run"
data_config {
  dataset_type: ParquetDataset fg_mode: FG_DAG label_fields: "did" force_base_data_group: true
  negative_sampler { input_path: "items.tsv" num_sample: 4 attr_fields: "id" item_id_field: "offer__id" }
}
feature_configs { sequence_id_feature {
  feature_name: "past" expression: "user:past" sequence_length: 5 num_buckets: 9 embedding_dim: 4 } }
feature_configs { sequence_feature { sequence_name: "offer" sequence_length: 2 sequence_delim: "|"
  features { id_feature { feature_name: "id" expression: "item:id" num_buckets: 9 embedding_dim: 4 } } } }
model_config {
  feature_groups { group_name: "uih" feature_names: "past" group_type: JAGGED_SEQUENCE }
  feature_groups { group_name: "candidate" feature_names: "offer__id" group_type: JAGGED_SEQUENCE }
  MODEL
}
"""
LAYERS = """max_seq_len: 7 hstu {
  stu { embedding_dim: 4 num_heads: 1 hidden_dim: 2 attention_dim: 3 }
  positional_encoder { num_position_buckets: 6 } output_postprocessor { l2norm_postprocessor {} }
  input_preprocessor { TOKENS }
}"""


def job_of(folder, model):
    (folder / "pipeline.config").write_text(CONFIG.replace("MODEL", model))
    job = convert_config(folder / "pipeline.config", folder).job
    assert {"order": "oldest_first", "attention_divisor": 7, "dropout": 0.3}.items() <= job["model"].items()
    return rec.create_task(rec.load_job(job))


def test_a_ranker_keeps_every_candidate(tmp_path):
    tokens = "content_encoder { slice_content_encoder {} } content_mlp { simple_mlp { hidden_dim: 2 } }"
    layers = LAYERS.replace("TOKENS", f"contextual_preprocessor {{ {tokens} }}")
    tower = 'fusion_mtl_tower { task_configs { task_name: "a" label_name: "did" task_bitmask: 2 } }'
    task = job_of(tmp_path, f"dlrm_hstu {{ {layers} {tower} }}")
    parser = task.parser("train")
    batch = parser.to_batch(
        parser.parse(pa.table({"past": ["1"], "offer__id": ["1|2|3"], "did": [[3, 1, 6]]}))
    )
    assert task.create_targets()[0].labels(batch).tolist() == [1, 0, 1]


def test_the_candidates_of_hstu_match_become_single_items(tmp_path):
    layers = LAYERS.replace("TOKENS", "uih_preprocessor {}")
    task = job_of(tmp_path, f'hstu_match {{ user_tower {{ {layers} }} item_tower {{ input: "candidate" }} }}')
    assert task.towers.items.columns == task.config.attr_fields == ["offer__id"]
    assert (task.config.several_items, task.config.item_id_delim) == (True, "|")
    assert not task.layout.specs["offer__id"].is_sequence
