"""TorchEasyRec's models of semantic ids."""

import pytest

import rec
from rec_tzrec.convert.job import convert_config
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.spelling import job_text

OUTPUTS = {name: name for name in ("codes", "candidate_codes", "candidate_scores")}
CONFIG = """
train_input_path: "rows.parquet"
data_config { dataset_type: ParquetDataset label_fields: "unused" shuffle: true }
train_config { num_epochs: 2 }
feature_configs { raw_feature { feature_name: "a" expression: "item:a" value_dim: 4 } }
feature_configs { raw_feature { feature_name: "b" expression: "item:b" value_dim: 4 } }
feature_configs { raw_feature { feature_name: "f" expression: "item:f" } }
model_config {
  feature_groups { group_name: "one" feature_names: "a" group_type: DEEP }
  MODEL
}
"""


@pytest.mark.parametrize("name", ["sid_rqkmeans", "sid_rqvae"])
def test_the_codes_and_their_reconstructions_are_the_same(case, name):
    case = case(name)
    case.check_outputs(OUTPUTS)
    outputs = case.expected["outputs"]
    case.close(case.model.decode(outputs["codes"]).tolist(), outputs["reconstruction"])
    if name == "sid_rqvae":
        case.check_losses()
        case.check_gradients()


def converted(model, folder, *changes):
    (folder / "a.config").write_text(CONFIG.replace("MODEL", model))
    conversion = convert_config(folder / "a.config", folder)
    listed = [note.key for note in conversion.notes if note.kind in (Kind.MODEL, Kind.LEARNING)]
    assert listed == list(changes)
    (folder / "job.yaml").write_text(job_text(conversion.job, []))
    return rec.load_job(folder / "job.yaml")


def test_the_options_of_kmeans_are_carried_over(tmp_path):
    faiss = "niter: 3 nredo: 2 seed: 5 spherical: true verbose: true max_points_per_centroid: 9"
    model = f"sid_rqkmeans {{ codebook: [4, 2] train_sample_size: 50 faiss_kmeans_kwargs {{ {faiss} }} }}"
    job = converted(model, tmp_path)
    expected = {"iterations": 3, "restarts": 2, "spherical": True, "rows_per_entry": 9, "sample_size": 50}
    assert (job.seed, job.model.model_dump(include={*expected})) == (5, expected)


def test_the_options_of_the_autoencoder_are_carried_over(tmp_path):
    model = """
      feature_groups { group_name: "two" feature_names: "b" group_type: DEEP }
      feature_groups { group_name: "flag" feature_names: "f" group_type: DEEP }
      losses { recon_loss { recon_type: "cos" } }
      losses { commitment_loss { commitment_type: "l1" } }
      losses { contrastive_loss {} }
      sid_rqvae {
        codebook: 4 distance_type: "cosine" rotation_trick: true kmeans_init: true normalize_residuals: true
        sinkhorn_config { iters: 2 epsilon: 3 }
        contrastive_config { pair_feature_group: "two" pair_flag_feature_group: "flag" }
      }"""
    expected = {
        "distance": "cosine",
        "gradient": "rotation",
        "kmeans_init": True,
        "normalize_residuals": True,
        "sinkhorn": {"iterations": 2, "sharpness": 3},
        "reconstruction": "cosine",
        "commitment": {"error": "l1", "encoder_weight": 1, "codebook_weight": 0.5},
        "contrastive": {"partner": ["b"], "flag": "f"},
    }
    job = converted(model, tmp_path, "model_config.sid_rqvae.contrastive_config")
    assert job.model.model_dump(include={*expected}) == expected


def test_what_a_config_switches_off_stays_off(tmp_path):
    model = "losses { recon_loss {} } sid_rqvae { codebook: 4 sinkhorn_config { enabled: false } }"
    options = converted(model, tmp_path).model
    assert (options.sinkhorn, options.commitment.encoder_weight) == (None, 0)
    model = 'losses { commitment_loss {} } sid_rqvae { codebook: 4 forward_mode: "gumbel_softmax" }'
    options = converted(model, tmp_path).model
    assert (options.gradient, options.reconstruction) == ("gumbel", None)


@pytest.mark.parametrize("name", ["sid_rqkmeans", "sid_rqvae", "tdm"])
def test_variational_dropout_changes_nothing_where_torcheasyrec_ignores_it(shared, tmp_path, name):
    text = (shared / "data/tzrec-models" / name / "pipeline.config").read_text()
    text = text.replace('feature_names: "content"', 'feature_names: ["content", "price"]')
    if name != "tdm":
        text += 'feature_configs { raw_feature { feature_name: "price" } }'
    results = []
    for extra in ("", "model_config { variational_dropout {} }"):
        (tmp_path / "a.config").write_text(text + extra)
        conversion = convert_config(tmp_path / "a.config", tmp_path)
        results.append((conversion.job, [note for note in conversion.notes if note.kind is not Kind.RUNTIME]))
    assert results[0] == results[1]
