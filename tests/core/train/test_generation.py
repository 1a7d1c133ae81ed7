"""Feature generation within a job: fitting, files, masks and encoding."""

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from toy import HISTORY, JOB, exported_weights

import rec

FITTED = [
    {"name": "item", "type": "id", "vocab": {"min_count": 20}, "embedding_dim": 4},
    {
        "name": "tier",
        "type": "raw",
        "expression": "price",
        "boundaries": {"quantiles": 4},
        "embedding_dim": 4,
    },
    {"name": "price", "type": "raw", "normalizer": "method=zscore"},
]


def scores(export, rows):
    return rec.load_model(export).predict(rows)["score"].to_numpy()


def test_only_training_rows_are_fitted_on(project):
    project.define(features=FITTED)
    project.replace("eval", "item", ["only in eval"] * 200)
    project.replace("eval", "price", np.full(200, 5.0))
    parser = rec.load_model(project.run().export_dir).parser

    counts, prices = Counter(project.train_rows["item"].to_pylist()), project.train_rows["price"].to_numpy()
    assert parser.specs[0].embedding.rows == 2 + sum(count >= 20 for count in counts.values())
    seen, unseen = parser.parse(project.train_rows), parser.parse(project.eval_rows)
    assert unseen["item.values"].tolist() == [1] * 200
    assert unseen["price.values"][0].item() == pytest.approx((5 - prices.mean()) / prices.std(), rel=1e-3)
    assert np.bincount(seen["tier.values"]).tolist() == pytest.approx([160] * 4, abs=1)
    batch = next(iter(rec.create_dataloader(project.job("data.shuffle=false"), "train")))
    assert torch.equal(batch.sparse_features[rec.BASE_DATA_GROUP]["item"].values(), seen["item.values"][:64])


def test_a_resumed_run_does_not_fit_again(project, cli):
    project.define(features=FITTED)
    assert cli("check", project.job_file)[0] == 0
    rows = project.train_rows
    before = rec.load_model(project.run().export_dir).parser.parse(rows)
    project.replace("train", "item", ["other"] * 640)
    project.replace("train", "price", np.arange(640.0))
    for saved in project.model_dir.glob("fitted/*"):
        saved.unlink()
    after = rec.load_model(project.run("train.num_epochs=2").export_dir).parser.parse(rows)
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert cli("eval", project.job_file)[0] == 0


def test_an_export_carries_the_files_of_its_features(project):
    words = project.folder / "words.txt"
    words.write_text("other\ni1\ni2\n")
    feature = {"name": "item", "type": "id", "vocab_file": "words.txt", "default_bucketize_value": 0}
    project.define(features=[feature | {"embedding_dim": 4}])
    project.run()
    words.write_text("other\ni2\ni1\n")
    with pytest.raises(rec.RecError, match=r"features\.item\.vocab_file was"):
        project.run("train.num_epochs=2")

    words.unlink()
    moved = project.export.rename(project.folder / "moved")
    ids = rec.load_model(moved).parser.parse(project.eval_rows)["item.values"].tolist()
    assert ids == [{"i1": 1, "i2": 2}.get(item, 0) for item in project.eval_rows["item"].to_pylist()]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_an_id_column_that_pandas_made_floats_keeps_its_ids(project, extension):
    frame = pd.DataFrame({"user": [7, None, 12], "item": [42, None, 5], "label": [1, 0, 1]})
    path = project.folder / f"floats.{extension}"
    getattr(frame, f"to_{extension}")(path, index=False)
    project.define(features=JOB["features"][:2])
    (batch,) = rec.create_dataloader(project.job(f"data.train={path}", "data.shuffle=false"), "train")
    as_written = rec.DataParser.from_config(JOB["features"][1:2]).parse(pa.table({"item": ["42", "5"]}))
    assert batch.group().sparse.values().tolist() == [7, 12, *as_written["item.values"].tolist()]


MASKED = ["features.user.use_mask=true", "features.price.use_mask=true", "data.sample_mask_prob=0.3"]


def test_one_draw_masks_a_share_of_training_rows(project):
    def masks(mode, *overrides, epoch=0):
        batches = list(rec.create_dataloader(project.job(*MASKED, *overrides), mode).batches(epoch))
        no_user = torch.cat([batch.group().sparse["user"].lengths() == 0 for batch in batches])
        assert torch.equal(no_user, torch.cat([batch.group().dense["price"][:, 0] == 0 for batch in batches]))
        assert all(batch.group().sparse["item"].lengths().all() for batch in batches)
        return no_user

    masked = masks("train")
    assert masked.float().mean().item() == pytest.approx(0.3, abs=0.06)
    assert len(masked.view(10, 64).unique(dim=0)) == 10
    assert torch.equal(masks("train", "data.num_workers=2"), masked)
    assert not torch.equal(masks("train", epoch=1), masked)
    assert not masks("eval").any()
    with pytest.raises(rec.RecError, match="no feature is masked"):
        project.job("data.sample_mask_prob=0.3")


@pytest.mark.parametrize("shuffle", ["true", "false"])
def test_masks_are_the_same_after_a_resume(project, shuffle):
    project.write("train", project.train_rows, row_group_size=128)
    same = [*MASKED, f"data.shuffle={shuffle}", "data.shuffle_buffer_size=3"]
    unbroken = exported_weights(project.run_in("unbroken", "train.num_steps=12", *same).export_dir)
    for steps in (2, 3, 7, 12):
        result = project.run(f"train.num_steps={steps}", *same)
    torch.testing.assert_close(exported_weights(result.export_dir), unbroken, atol=0, rtol=0)


@pytest.mark.parametrize("extension", ["parquet", "csv"])
@pytest.mark.parametrize("mode", ["none", "bucketize"])
def test_training_on_encoded_rows_equals_training_on_raw_ones(project, cli, mode, extension):
    project.define(features=[*JOB["features"][:3], HISTORY, *FITTED[1:]])
    raw = project.run_in("raw")
    encoded = [f"data.fg_mode={mode}"]
    for name in ("train", "eval"):
        source, sink = project.folder / f"{name}.parquet", project.folder / f"encoded_{name}.{extension}"
        assert cli("encode", project.job_file, "--input", source, "--output", sink, "--to", mode)[0] == 0
        encoded.append(f"data.{name}={sink}")
    assert project.run(*encoded).metrics == pytest.approx(raw.metrics, rel=1e-6)

    assert cli("export", project.job_file)[0] == 0
    np.testing.assert_allclose(
        scores(project.export, project.eval_rows), scores(raw.export_dir, project.eval_rows), atol=1e-6
    )


def test_encoding_never_takes_a_fit_of_other_data(project, cli):
    project.define(features=FITTED)
    source, sink = project.folder / "eval.parquet", project.folder / "out.parquet"
    command = ["encode", project.job_file, "--input", source, "--output", sink]
    assert cli(*command)[0] == 0
    status, printed = cli(*command, f"data.train={source}")
    assert status == 2
    assert "fitted on ../train.parquet, and data.train is now ../eval.parquet" in printed


def test_encoding_needs_no_model_plugin_and_no_label(project, cli):
    project.define(model="not_installed")
    project.write("eval", project.eval_rows.drop_columns("label"))
    source, sink = project.folder / "eval.parquet", project.folder / "out.parquet"
    command = ["encode", project.job_file, "--input", source, "--output", sink]
    assert cli(*command, "--keep", "row")[0] == 0

    written = pq.read_table(sink).to_pydict()
    assert list(written) == ["row", "user", "item", "tags", "price"]
    assert written["user"] == [[user] for user in project.eval_rows["user"].to_pylist()]
    words = [tags.split("|") if tags else [] for tags in project.eval_rows["tags"].to_pylist()]
    assert written["tags"] == [["abcd".find(word) + 2 for word in row] for row in words]
    assert "has the name of a feature" in cli(*command, "--keep", "user")[1]
    assert "'none' or 'bucketize'" in cli(*command, "--to", "dag")[1]


def test_a_job_with_an_output_and_no_model_only_encodes(project, cli):
    project.job_file.write_text(
        "data: {train: train.parquet, label_fields: [label]}\n"
        "features: [{name: price, type: raw, boundaries: [0.5]}]\n"
        "encode: {keep: ALL_COLUMNS}\n"
        "output: out.parquet\n"
    )
    assert "640 rows of data.train were encoded" in cli("check", project.job_file)[1]
    assert cli("run", project.job_file)[0] == 0
    rows = project.train_rows
    expected = rows.drop_columns("price").append_column(
        "price", [(rows["price"].to_numpy() >= 0.5).astype(int)]
    )
    assert pq.read_table(project.folder / "out.parquet").to_pydict() == expected.to_pydict()
    assert "only encodes" in cli("eval", project.job_file)[1]
