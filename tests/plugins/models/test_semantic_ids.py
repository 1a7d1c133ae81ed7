"""RQ-KMeans, RQ-VAE, and what is done with their codes."""

import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from torch.nn.functional import cross_entropy, normalize

import rec
from rec.cli.main import main
from rec.testing import check_task
from rec_models.semantic.codebooks import CodebookConfig
from rec_models.semantic.collisions import CodedItems, resolve
from rec_models.semantic.kmeans import KMeansConfig, fit_codebooks
from rec_models.semantic.quality import errors_of, spread_of
from rec_models.semantic.vae import SinkhornConfig, _balanced, _rotated

CONTENT = {"name": "content", "type": "raw", "value_dim": 6}
PAIRED = [CONTENT, CONTENT | {"name": "other"}, {"name": "is_pair", "type": "raw"}]
KMEANS = {"type": "rq_kmeans", "codebook": [4, 3]}
VAE = {"type": "rq_vae", "codebook": [4, 3], "hidden_units": [16], "embedding_dim": 4}
CONTRASTIVE = {"partner": ["other"], "flag": "is_pair"}


def items(count, first=0):
    """Each vector is one of four far centres, plus one of three nearer ones, plus a little noise."""
    numbers = np.arange(first, first + count)
    genres, styles = numbers % 4, numbers % 3
    vectors = np.hstack([3 * np.eye(4)[genres], np.array([[0, 0.6], [0.5, -0.3], [-0.5, -0.3]])[styles]])
    vectors += np.random.default_rng(first).normal(0, 0.01, vectors.shape)
    columns = {
        "item": [f"i{x}" for x in numbers],
        "genre": genres,
        "style": styles,
        "is_pair": numbers % 5 // 3,
    }
    return pa.table(columns | {"content": vectors.tolist(), "other": np.roll(vectors, 4, 0).tolist()})


def define(folder, model, **keys):
    pq.write_table(items(120), folder / "items.parquet")
    pq.write_table(items(48, 120), folder / "new.parquet")
    job = {
        "model_dir": "run",
        "data": {"train": "items.parquet", "eval": "new.parquet", "batch_size": 40, "num_workers": 0},
        "features": PAIRED if "contrastive" in model else [CONTENT],
        "model": model,
        "train": {"report": False},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job | keys))
    return folder / "job.yaml"


def agree(first, second):
    """Whether two labellings divide the items alike."""
    return len({*zip(first, second, strict=True)}) == len({*first}) == len({*second})


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codes")
    return folder, rec.run(rec.load_job(define(folder, KMEANS | {"candidates": 2}, train={})))


def test_kmeans_finds_the_planted_levels(fitted):
    rows, model = items(48, 120), rec.load_model(fitted[1].export_dir)
    found = model.predict(rows).to_pydict()
    codes = np.array(found["codes"])
    assert agree(codes[:, 0], rows["genre"].to_pylist())
    assert agree(codes[:, 1], rows["style"].to_pylist())
    assert found["offset_codes"] == (codes + np.array([0, 4])).tolist()
    assert [each[:3] for each in found["candidate_codes"]] == codes[:, [0, 1, 0]].tolist()
    errors = (model.decode(codes) - np.array(rows["content"].to_pylist())) ** 2
    np.testing.assert_allclose(np.array(found["candidate_scores"])[:, 0], errors.sum(1), atol=1e-5)
    assert fitted[1].metrics["mse"] == pytest.approx(errors.mean(), rel=1e-3)
    assert errors.mean() < 2e-4
    assert fitted[1].metrics["entropy"] == pytest.approx(math.log2(12))


def test_a_small_sample_is_drawn_from_all_the_rows(tmp_path):
    job = define(tmp_path, KMEANS | {"codebook": [4], "sample_size": 30})
    pq.write_table(items(120).sort_by("genre"), tmp_path / "items.parquet")
    assert rec.run(rec.load_job(job)).metrics["mse"] < 0.1


def test_the_options_of_kmeans():
    points = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))

    def fit(**options):
        generator = torch.Generator().manual_seed(1)
        return fit_codebooks(points, CodebookConfig(codebook=[8]), KMeansConfig(**options), generator)[0]

    def error(**options):
        return torch.cdist(points, fit(**options)).amin(1).square().sum()

    assert error(restarts=6) < error() < error(iterations=1) < error(rows_per_entry=1)
    torch.testing.assert_close(fit(spherical=True).norm(dim=1), torch.ones(8))


@pytest.mark.parametrize(
    "options", [{}, {"gradient": "rotation", "kmeans_init": True}, {"gradient": "gumbel"}], ids=str
)
def test_the_autoencoder_learns_more_than_the_mean(tmp_path, options):
    train = {"dense_optimizer": {"type": "adam", "lr": 0.02}}
    train |= {"report": False, "early_stopping": {"metric": "relative_error"}}
    job = define(tmp_path, VAE | options, train=train)
    pq.write_table(items(6000, 200), tmp_path / "items.parquet")
    result = rec.run(rec.load_job(job))
    share = 0.5 if options.get("gradient") == "gumbel" else 0.2  # Its draws are noisy, so it learns slowly.
    assert result.metrics["mse"] < share * np.var(items(120)["content"].to_pylist(), axis=0).mean()


@pytest.mark.parametrize("model", [KMEANS, VAE | {"contrastive": CONTRASTIVE, "kmeans_init": True}], ids=str)
def test_the_tasks_keep_the_contract(tmp_path, model):
    check_task(define(tmp_path, model))


NUMBER = {"name": "genre", "type": "raw", "number_vector": "linear", "embedding_dim": 4}
HISTORY = {"name": "style", "type": "id", "num_buckets": 3, "embedding_dim": 2, "sequence_length": 2}


def test_the_autoencoder_codes_number_vectors_and_encoded_histories(tmp_path):
    model = VAE | {"sequences": [{"history": ["style"], "encoder": "pooling", "group": "item"}]}
    job = define(tmp_path, model, features=[CONTENT, NUMBER, HISTORY])
    exported = rec.load_model(rec.run(rec.load_job(job)).export_dir)
    codes = exported.predict(items(3))["codes"].to_pylist()
    assert exported.decode(codes).shape == (3, 6 + 4 + 2)


@pytest.mark.parametrize(
    ("model", "cause"), [(KMEANS, "no vectors for numbers"), (VAE | {"variational_dropout": {}}, "to drop")]
)
def test_layers_that_would_not_be_learned_are_refused(tmp_path, model, cause):
    with pytest.raises(rec.RecError, match=cause):
        rec.run(rec.load_job(define(tmp_path, model, features=[CONTENT, NUMBER], train={})))


def test_the_autoencoder_codes_an_item_without_its_partner(tmp_path):
    history = {"name": "item", "type": "id", "hash_bucket_size": 9, "embedding_dim": 2, "sequence_length": 2}
    features = [*PAIRED, history]
    contrastive = CONTRASTIVE | {"partner": ["other", "genre"]}
    features.append({"name": "genre", "type": "id", "num_buckets": 4, "embedding_dim": 2})
    model = VAE | {"contrastive": contrastive, "sequences": [{"history": ["item"], "encoder": "pooling"}]}
    export = rec.load_model(rec.run(rec.load_job(define(tmp_path, model, features=features))).export_dir)
    codes = export.predict(items(5).drop_columns(["other", "is_pair"]))["codes"].to_pylist()
    assert export.decode(codes).shape == (5, 6 + 2)


def network_and_batch(folder, **options):
    task = rec.create_task(rec.load_job(define(folder, VAE | options)))
    torch.manual_seed(0)
    network = task.create_network(torch.nn.Identity(), torch.device("cpu"))
    batch, *_ = task.loader("train", shuffle=False)
    return network.head, batch


def test_kmeans_init_happens_once(tmp_path):
    head, batch = network_and_batch(tmp_path, kmeans_init=True, sinkhorn=None)
    (item,) = head(batch, []).predicted
    assert (item.sums[:, -1] - item.encodings).square().mean() < 0.05 * item.encodings.var(0).mean()
    resumed, _ = network_and_batch(tmp_path, kmeans_init=True)
    head.model.codebooks[0].data.fill_(7)
    resumed.load_state_dict(head.state_dict())
    resumed(batch, [])
    assert (resumed.model.codebooks[0] == 7).all()


def test_pairs_are_contrasted_and_the_other_rows_reconstructed(tmp_path):
    commitment = {"error": "cosine", "encoder_weight": 2, "codebook_weight": 1}
    head, batch = network_and_batch(
        tmp_path, contrastive=CONTRASTIVE, reconstruction="l1", commitment=commitment, distance="cosine"
    )
    outputs, is_pair = head.eval()(batch, []), torch.arange(40) % 5 >= 3
    terms, passes = head.model.loss_terms(outputs.features, outputs.predicted), outputs.predicted
    errors = (passes[0].reconstructions - passes[0].vectors).abs()
    torch.testing.assert_close(outputs.per_target[0].mean(), errors[~is_pair].mean())
    (a, b), (x, y) = zip(*((normalize(p.reconstructions[is_pair]), p.vectors[is_pair]) for p in passes))  # noqa: B905
    rivals = [(a, b), (b, a), (a, y), (b, x), (a, x), (b, y)]
    losses = [cross_entropy(query @ keys.T / 0.07, torch.arange(16)) for query, keys in rivals]
    torch.testing.assert_close(terms["contrastive"], sum(losses) / 6)
    cosines = [(normalize(p.sums, dim=2) * normalize(p.encodings)[:, None]).sum(2) for p in passes]
    torch.testing.assert_close(terms["commitment"], 3 * (1 - torch.cat(cosines).mean()))
    nearest = (passes[0].encodings @ normalize(head.model.codebooks[0]).T).argmax(1)
    assert torch.equal(head.model.encode(passes[0].vectors).codes[:, 0], nearest)


def test_sinkhorn_uses_an_entry_that_is_nearest_to_no_row():
    distances = torch.tensor([[0.0, 1.0], [0.0, 0.9], [0.0, 0.2], [0.0, 0.1]])
    assert _balanced(distances, SinkhornConfig(iterations=50, sharpness=2)).tolist() == [0, 0, 1, 1]


def test_the_rotation_gives_the_target_and_turns_the_gradient_back():
    encoding = torch.tensor([[1.0, 0.0]], requires_grad=True)
    rotated = _rotated(encoding, torch.tensor([[0.0, 2.0]]))
    rotated.backward(torch.tensor([[3.0, 1.0]]))
    torch.testing.assert_close(rotated, torch.tensor([[0.0, 2.0]]))
    torch.testing.assert_close(encoding.grad, torch.tensor([[2.0, -6.0]]))


def test_the_metrics_by_hand():
    assert spread_of(np.array([[0, 1], [0, 1], [2, 0], [0, 0]]), [4, 2]) == pytest.approx(
        {"unique_ratio": 0.75, "collision_rate": 0.5, "max_collision": 2, "gini": 1 / 6, "entropy": 1.5}
        | {"usage_1": 0.5, "usage_2": 1}
    )
    assert errors_of(torch.tensor([[1.0, 0.0]]), torch.tensor([[4.0, 0.0]])).tolist() == [4.5, 0.375]


def test_the_nearest_item_stays_and_the_others_take_their_best_free_code():
    choices = np.array([[0, 1], [0, 1], [1, 0], [0, 3], [0, 1], [0, 1]], np.int32)
    codes = np.stack([[0, 0, 0, 0, 0, 1], choices[:, 0]], axis=1)
    coded = CodedItems(None, codes, choices, np.array([2, 1, 9, 3, 4, 5], np.float32), 0)
    # The first has no choice left and takes the free 2, and the fifth finds no room.
    assert resolve(coded, 4, 1).tolist() == [[0, 2], [0, 0], [0, 1], [0, 3], [0, 0], [1, 0]]
    drawn = [resolve(coded, 50, 1, seed)[:, 1].tolist() for seed in (1, 2)]
    assert drawn[0] != drawn[1]
    assert all(len({*each[:5]}) == 5 and each[1:3] == [0, 1] for each in drawn)


def resolve_codes(folder, source, *options):
    arguments = ["resolve-codes", folder / "run/export", "--input", source, "--item-id", "item", *options]
    return main(list(map(str, arguments)))


def test_the_command_caps_the_items_of_a_code_and_writes_both_maps(fitted, tmp_path, capsys):
    rows = items(36).filter(np.arange(36) % 3 == 0)  # Four genres of one style, each thrice.
    pq.write_table(rows, source := tmp_path / "rows.parquet")
    outputs = ["--output", tmp_path / "codes.parquet", "--groups", tmp_path / "groups.parquet"]
    assert resolve_codes(fitted[0], source, "--max-items", 2, *outputs) == 0
    assert "Moved 4 of 12 items" in capsys.readouterr().out
    by_item, groups = (pq.read_table(file).to_pylist() for file in outputs[1::2])
    assert sorted(Counter(tuple(row["codes"]) for row in by_item).values()) == [1] * 4 + [2] * 4
    assert agree([row["codes"][0] for row in by_item], rows["genre"].to_pylist())
    members = {tuple(group["codes"]): group["items"] for group in groups}
    assert [members[tuple(row["codes"])][row["position"]] for row in by_item] == rows["item"].to_pylist()


def test_the_command_says_what_it_cannot_do(fitted, tmp_path, capsys):
    folder = fitted[0]
    assert resolve_codes(folder, folder / "new.parquet") == 0
    assert "36 item(s) found no room" in capsys.readouterr().err
    assert resolve_codes(folder, folder / "new.parquet", "--output", folder / "new.parquet") == 2
    pq.write_table(items(3).take([0, 1, 1]), tmp_path / "twice.parquet")
    assert resolve_codes(folder, tmp_path / "twice.parquet") == 2
    assert "the item 'i1' has 2 rows" in capsys.readouterr().err


def test_a_missing_vector_gets_no_codes(fitted):
    with pytest.raises(rec.RecError, match="vector is missing"):
        rec.load_model(fitted[1].export_dir).predict({"content": [[0.0] * 6, None]})


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (KMEANS | {"codebook": [200]}, {}, "120 rows are too few"),
        (KMEANS, {"train": {"num_epochs": 3}}, "no effect"),
        (VAE, {"metrics": ["mse"]}, "no effect"),
        (VAE, {"loss": "l2"}, "no effect"),
        (VAE | {"candidates": 4}, {}, "only 3 entries"),
        (VAE | {"codebook": [50], "kmeans_init": True}, {}, "the first batch has 40 rows"),
        (VAE | {"contrastive": {"partner": ["is_pair"], "flag": "other"}}, {}, "must be 6"),
    ],
)
def test_a_job_that_cannot_work_is_refused(tmp_path, model, keys, message):
    with pytest.raises(rec.RecError, match=message):
        rec.run(rec.load_job(define(tmp_path, model, **keys)))


def test_as_a_feature_the_codes_rank_items_that_training_never_saw(fitted, tmp_path):
    model, scores = rec.load_model(fitted[1].export_dir), {}
    for name, rows in {"seen": items(120), "unseen": items(48, 120)}.items():
        clicks = {"item": rows["item"], "clicked": rows["genre"].to_numpy() // 2}
        pq.write_table(pa.table(clicks | model.predict(rows).to_pydict()), tmp_path / f"{name}.parquet")
    for feature in ({"name": "offset_codes", "num_buckets": 7}, {"name": "item", "vocab": {}}):
        job = define(
            tmp_path,
            {"type": "wide_and_deep", "hidden_units": [4]},
            model_dir=feature["name"],
            data={
                "train": "seen.parquet",
                "eval": "unseen.parquet",
                "label_fields": ["clicked"],
                "batch_size": 12,
            },
            features=[feature | {"type": "id", "embedding_dim": 4}],
        )
        scores[feature["name"]] = rec.run(rec.load_job(job)).metrics["auc"]
    assert scores == {"offset_codes": 1, "item": 0.5}
