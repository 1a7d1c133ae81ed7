"""What the light network learns from the booster."""

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional
from toy import JOB, exported_weights

import rec
from rec.runtime.world import World
from rec.train.lockstep import lockstep
from rec.train.training_state import TrainingState

MODEL = {"type": "rocket_launching", "hidden_units": [6], "booster": {"hidden_units": [9, 6, 6]}}


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
def test_the_loss_is_both_networks_and_the_gaps_with_row_weights(project, distance):
    model = MODEL | {"shared": {"hidden_units": [7]}, "hint_weight": 3, "layer_distillation": distance}
    project.define(data=JOB["data"] | {"sample_weight_fields": ["weight"]}, model=model)
    task = rec.create_task(project.job())
    task.prepare()
    training = TrainingState(task, World())
    training.initialize()
    batches = iter(rec.create_dataloader(project.job(), "train"))
    micro_batch = next(lockstep(batches, task.blank_batch(), World(), targets=training.network.targets))
    rocket, batch = training.network.head.model, micro_batch.batch
    loss, terms = training.objective(micro_batch)

    shared = rocket.shared(training.network(batch).features["deep"])
    light, teacher = rocket.light(shared.detach()), rocket.booster[1](rocket.booster[0](shared))
    own, boosted = rocket.light_output(light)[:, 0], rocket.booster_output(rocket.booster[2](teacher))[:, 0]
    labels, weights = batch.labels["label"].float(), batch.sample_weights["weight"]
    weights, teacher = weights / weights.mean(), teacher.detach()
    expected = {
        "booster": functional.binary_cross_entropy_with_logits(boosted, labels, weights),
        "hint": 3 * (weights * (own - boosted.detach()) ** 2).mean(),
        "layer_0": -0.1 * (weights * functional.cosine_similarity(light, teacher)).mean()
        if distance == "cosine"
        else (weights @ (light - teacher).square().sum(1)).sqrt(),
    }
    torch.testing.assert_close(terms, expected)
    total = sum(expected.values(), functional.binary_cross_entropy_with_logits(own, labels, weights))
    layers = list(rocket.parameters())
    torch.testing.assert_close(torch.autograd.grad(loss, layers), torch.autograd.grad(total, layers))


def test_a_linear_light_network_learns_what_only_the_booster_can_teach_the_shared_layer(project):
    for part in ("train", "eval"):
        rows = getattr(project, f"{part}_rows")
        project.replace(part, "item", rows["row"].to_numpy() % 4)
        project.replace(part, "label", (rows["user"].to_numpy() + rows["row"].to_numpy()) % 2)
    model = MODEL | {"hidden_units": [], "shared": {"hidden_units": [16]}, "booster": {"hidden_units": [16]}}
    project.define(features=JOB["features"][:2], model=model)
    project.run("train.num_steps=5")
    result = project.run("train.num_steps=60")
    scores = rec.load_model(result.export_dir).predict(project.eval_rows)
    assert scores.column_names == ["score"]
    assert roc_auc_score(project.eval_rows["label"], scores["score"]) > 0.99

    # The same light network on the tables alone cannot tell whether user and item agree.
    project.define(features=JOB["features"][:2], model=model | {"shared": {}, "hint_weight": 0})
    assert project.run_in("alone", "train.num_steps=60").metrics["auc"] < 0.7


def test_a_warm_start_with_a_new_feature_keeps_the_booster(project):
    project.define(model=MODEL)
    source = project.run_in("source", "train.num_steps=2").export_dir
    project.define(model=MODEL, features=[*JOB["features"], {"name": "row", "type": "raw"}])
    warm = project.run(f"train.warm_start={source}", "train.num_steps=1", "train.dense_optimizer.lr=1e-12")
    before, after = exported_weights(source), exported_weights(warm.export_dir)
    for name in ("booster.0.0", "booster.2.0", "booster_output", "light.0.0"):
        old = before[f"model.{name}.weight"]
        torch.testing.assert_close(after[f"model.{name}.weight"][:, : old.shape[1]], old)


def test_layers_of_no_common_width_cannot_be_paired(project):
    project.define(model=MODEL | {"hidden_units": [5], "layer_distillation": "cosine"})
    with pytest.raises(rec.RecError, match="as wide as one of the booster's"):
        project.job()
