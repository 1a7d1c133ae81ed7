"""Accumulation, clipping and mixed precision, with tables that learn inside backward."""

import numpy as np
import pytest
import torch
from plain_model import initial_weights, plain_deepfm
from torch.nn import functional
from toy import HISTORY, JOB, exported_weights, rows

import rec

SGD = ["train.dense_optimizer={type: sgd, lr: 0.5}", "train.sparse_optimizer={type: sgd, lr: 0.5}"]
SHARDINGS = ["train.sharding={'*': table_wise}", "train.sharding={'*': data_parallel}"]
UNSHARDED = "train.sharding={}"


def summed_loss(weights, batch):
    labels = batch.labels["label"].float()
    return functional.binary_cross_entropy_with_logits(plain_deepfm(weights, batch), labels, reduction="sum")


def descend(weights, prefix):
    with torch.no_grad():
        for name, weight in weights.items():
            if name.startswith(prefix):
                weight -= 0.5 * weight.grad
                weight.grad = None


def changes(project, name, *overrides):
    """What one step adds to the layers, and to the tables."""
    job = project.job(f"model_dir={project.folder / name}", "train.num_steps=1", *SGD, *overrides)
    before, after = initial_weights(job), exported_weights(rec.run(job).export_dir)
    return [
        torch.cat([(after[key] - before[key]).flatten() for key in sorted(before) if key.startswith(prefix)])
        for prefix in ("model.", "tables.")
    ]


@pytest.mark.parametrize("pipeline", ["false", "true"])
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_layers_accumulate_while_tables_learn_from_each_batch(project, sharding, pipeline):
    project.write("train", rows(36))
    project.define(features=[*JOB["features"], HISTORY])
    job = project.job(
        "data.batch_size=8",
        "train.gradient_accumulation_steps=3",
        f"train.pipeline={pipeline}",
        sharding,
        *SGD,
    )
    expected = {name: value.requires_grad_() for name, value in initial_weights(job).items()}
    batches = list(rec.create_dataloader(job, "train"))
    for step in (batches[:3], batches[3:]):
        for batch in step:
            (summed_loss(expected, batch) / sum(each.size for each in step)).backward()
            descend(expected, "tables.")
        descend(expected, "model.")

    result = rec.run(job)
    assert result.step == 2
    torch.testing.assert_close(exported_weights(result.export_dir), expected, atol=1e-6, rtol=1e-4)


def test_an_optimizer_with_no_kernel_accumulates_so_l2_applies_once(project):
    same = ["train.sparse_optimizer={type: adam, lr: 0.1, weight_decay: 0.5}", "train.num_steps=3"]
    same += ["data.shuffle=false"]
    whole = project.run_in("whole", *same)
    parts = project.run("data.batch_size=16", "train.gradient_accumulation_steps=4", *same)
    torch.testing.assert_close(
        exported_weights(parts.export_dir), exported_weights(whole.export_dir), atol=1e-5, rtol=0
    )


def test_the_pipeline_changes_nothing_across_evaluations_epochs_and_resumes(project):
    project.define(features=[*JOB["features"], HISTORY])
    same = ["model.dropout=0.2", "data.shuffle=true", "train.eval_every_steps=3", SHARDINGS[0]]
    plain = project.run_in("plain", "train.num_steps=25", *same)
    for steps in (7, 25):
        piped = project.run(f"train.num_steps={steps}", "train.pipeline=true", *same)
    torch.testing.assert_close(
        exported_weights(piped.export_dir), exported_weights(plain.export_dir), atol=0, rtol=0
    )


def test_the_norm_clips_layers_only(project):
    layers, tables = changes(project, "plain")
    clipped_layers, same_tables = changes(project, "clipped", "train.max_gradient_norm=0.001")
    torch.testing.assert_close(clipped_layers, layers * 0.5 * 0.001 / layers.norm(), atol=1e-7, rtol=1e-3)
    assert torch.equal(same_tables, tables)


@pytest.mark.parametrize("sharding", [UNSHARDED, *SHARDINGS])
def test_each_looked_up_vectors_gradient_is_clamped(project, sharding):
    one_row = [
        "data.batch_size=1",
        "feature_groups={wide: [user], fm: [user, item], deep: [user, item]}",
        sharding,
    ]
    layers, tables = changes(project, "plain", *one_row)
    same_layers, clamped = changes(project, "clamped", "train.max_table_gradient=0.01", *one_row)
    assert tables.abs().max() > 0.1
    torch.testing.assert_close(clamped, tables.clamp(-0.005, 0.005), atol=1e-7, rtol=0)
    assert torch.equal(same_layers, layers)


@pytest.mark.parametrize("sharding", [UNSHARDED, *SHARDINGS])
@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.05), ("fp16", 0.005)])
def test_mixed_precision_takes_nearly_the_same_step(project, precision, error, sharding):
    exact = changes(project, "exact", sharding)
    for found, expected in zip(
        changes(project, "mixed", f"train.mixed_precision={precision}", sharding), exact, strict=True
    ):
        assert 0 < (found - expected).norm() / expected.norm() < error


def test_an_overflow_in_fp16_skips_the_update_and_the_lowered_scale_is_resumed(project):
    project.replace("train", "price", np.full(640, 500.0))
    fp16 = ["train.mixed_precision=fp16", "data.batch_size=1", "data.eval=null", "data.shuffle=false"]
    layers, tables = changes(project, "first", *fp16)
    assert layers.count_nonzero() == 0
    assert tables.isfinite().all()

    unbroken = exported_weights(project.run_in("unbroken", "train.num_steps=16", *fp16).export_dir)
    assert not torch.equal(unbroken["model.output.bias"], initial_weights(project.job())["model.output.bias"])
    for steps in (4, 16):
        resumed = project.run(f"train.num_steps={steps}", *fp16)
    torch.testing.assert_close(exported_weights(resumed.export_dir), unbroken, atol=0, rtol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about CPUs")
@pytest.mark.parametrize("is_supported", [True, False])
def test_a_precision_that_the_processor_lacks_gets_a_warning(project, cli, monkeypatch, is_supported):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: is_supported)
    status, printed = cli("run", project.job_file, "train.mixed_precision=bf16", "train.num_steps=1")
    assert (status, "has no bf16 instructions" in printed) == (0, not is_supported)
