"""What a loss declares, and the scale of a regression's labels."""

import numpy as np
import pytest
import torch
from cluster import run_on_ranks
from toy import JOB, exported_weights

import rec

LOSSES = """
import rec, torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

class Plain(rec.BaseLoss):
    kind = "probability"
    default_metrics = ("log_loss",)
    def predictions(self, outputs):
        return outputs[:, 0].sigmoid()
    def per_row(self, outputs, labels):
        return cross_entropy(outputs[:, 0], labels.float(), reduction="none")

class KeyOnly(Plain):
    class Config(rec.BaseLoss.Config):
        grouping_key: str = "user"

class GroupsOnly(Plain):
    def per_row_in_groups(self, outputs, labels, groups):
        return outputs[:, 0] * 0 + groups

class Grouped(KeyOnly, GroupsOnly):
    pass

class Loose(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.layers = [torch.nn.Linear(1, 1)]

class Shifted(Plain, torch.nn.Module):
    def __init__(self, config):
        super().__init__(config)
        self.shift = torch.nn.Parameter(torch.zeros(()))
    def predictions(self, outputs):
        return super().predictions(outputs + self.shift)
    def per_row(self, outputs, labels):
        return super().per_row(outputs + self.shift, labels)

class Absolute(rec.BaseLoss):
    default_metrics = ("mse",)
    def predictions(self, outputs):
        return outputs[:, 0]
    def per_row(self, outputs, labels):
        return (outputs[:, 0] - labels).abs()

class Poisson(Absolute):
    def predictions(self, outputs):
        return outputs[:, 0].exp()
    def per_row(self, outputs, labels):
        return outputs[:, 0].exp() - labels * outputs[:, 0]

@rec.hookimpl
def rec_components():
    losses = KeyOnly, GroupsOnly, Grouped, Loose, Shifted, Absolute, Poisson
    return {"rec.losses": {loss.__name__.lower(): loss for loss in losses}}
"""
TASKS = [{"name": "label", "loss": "shifted"}, {"name": "worth", "loss": "l2", "sample_weight": "weight"}]
STILL = ["train.num_steps=1", "train.dense_optimizer.lr=1e-12", "train.sparse_optimizer.lr=1e-12"]


@pytest.fixture
def project(project):
    (project.folder / "losses.py").write_text(LOSSES)
    for name in ("train", "eval"):
        rows = getattr(project, f"{name}_rows").to_pandas()
        project.replace(name, "worth", 250_000 + 100_000 * (rows.user % 2) + 20_000 * rows.price)
    project.define(plugins=["losses.py"])
    return project


def with_both_tasks(project):
    data = JOB["data"] | {"label_fields": ["label", "worth"], "sample_weight_fields": ["weight"]}
    model = {"type": "shared_bottom", "hidden_units": [8], "tasks": TASKS}
    project.define(plugins=["losses.py"], data=data, model=model)


def scores(project, export):
    return rec.load_model(export, trust_plugins=True).predict(project.eval_rows).to_pydict()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("keyonly", "no per_row_in_groups to use it"),
        ("groupsonly", "no grouping_key to form groups"),
        ("loose", "parameters in 'layers' would be neither trained nor saved"),
    ],
)
def test_what_training_would_ignore_is_refused(project, loss, message):
    for override in (f"loss={loss}", f"model={{type: mmoe, tasks: [{{name: label, loss: {loss}}}]}}"):
        with pytest.raises(rec.RecError, match=message):
            project.job(override)


def network_of(job):
    return rec.create_task(job).create_network(torch.nn.Identity(), torch.device("cpu"))


def test_a_grouping_key_among_the_options_forms_the_groups(project):
    job = project.job("loss={type: grouped, grouping_key: row}")
    (task,), batch = network_of(job).targets, next(iter(rec.create_dataloader(job)))
    assert task.total_loss(torch.zeros(64, 1), batch) == sum(range(64))


def test_two_losses_on_one_label_both_check_its_range(project):
    tasks = "[{name: a, label: worth}, {name: b, label: worth, loss: l2}]"
    job = project.job("data.label_fields=[worth]", f"model={{type: mmoe, tasks: {tasks}}}")
    with pytest.raises(rec.RecError, match="out of range"):
        next(iter(rec.create_dataloader(job)))


@pytest.mark.parametrize(("loss", "optimizer"), [("l2", "{type: sgd, lr: 0.05}"), ("absolute", "adam")])
def test_house_prices_are_learned_in_their_own_unit_at_ordinary_rates(project, loss, optimizer):
    result = project.run(
        f"loss={loss}",
        "data.label_fields=[worth]",
        "train.num_epochs=3",
        f"train.dense_optimizer={optimizer}",
    )
    worth = project.eval_rows["worth"].to_numpy()
    error = np.mean((scores(project, result.export_dir)["score"] - worth) ** 2)
    assert result.metrics["mse"] == pytest.approx(error, rel=1e-3)
    assert error < worth.var() / 5


@pytest.mark.parametrize(
    "overrides",
    [["loss=l2", "data.conventions=pyfg"], ["loss={type: l2, scale_labels: false}"], ["loss=poisson"]],
    ids=["pyfg", "switched_off", "log_link"],
)
def test_other_regressions_start_from_their_layers_alone(project, overrides):
    export = project.run("data.label_fields=[worth]", *overrides, *STILL).export_dir
    assert np.abs(scores(project, export)["score"]).max() < 10


def test_a_loss_s_parameters_and_a_label_s_scale_survive_a_resume_and_a_warm_start(project):
    with_both_tasks(project)
    whole = project.run_in("whole", "train.num_steps=6")
    weights, rows = exported_weights(whole.export_dir), project.train_rows.to_pandas()
    assert abs(weights["losses.0.shift"]) > 1e-3
    assert weights["label_scales.1.mean"] == pytest.approx(np.average(rows.worth, weights=rows.weight))
    assert weights["label_scales.1.loss_unit"] == pytest.approx(
        np.cov(rows.worth, aweights=rows.weight, ddof=0), rel=1e-4
    )

    project.run("train.num_steps=3")
    torch.testing.assert_close(exported_weights(project.run("train.num_steps=6").export_dir), weights)

    project.replace("train", "worth", rows.worth * 2)
    warm = project.run_in("warm", f"train.warm_start={whole.export_dir}", *STILL)
    torch.testing.assert_close(
        scores(project, warm.export_dir), scores(project, whole.export_dir), rtol=1e-5, atol=0
    )


def run_each(project, runs):
    return [project.run_in(name, *overrides) for name, overrides in runs.items()]


def test_two_ranks_learn_what_one_does_even_if_one_has_no_rows(project):
    with_both_tasks(project)
    rows, usual = (
        project.train_rows[:64],
        [
            "train.num_epochs=3",
            "train.dense_optimizer={type: sgd, lr: 0.1}",
            "train.sparse_optimizer={type: sgd, lr: 0.1}",
        ],
    )
    for name, part in {"train": rows, "part_0": rows[:40], "part_1": rows[40:]}.items():
        project.write(name, part)
    alone = project.run(*usual)
    runs = {"shared": [*usual, f"data.train={project.folder}/part_*.parquet"], "blank": usual}
    for result in run_on_ranks(2, run_each, project, runs)[0]:
        assert result.metrics == pytest.approx(alone.metrics, rel=1e-4)
        torch.testing.assert_close(
            exported_weights(result.export_dir), exported_weights(alone.export_dir), rtol=1e-4, atol=1e-5
        )


def test_a_warm_start_from_unscaled_layers_gives_their_scores(project):
    regression = ["loss=l2", "data.label_fields=[worth]"]
    source = project.run_in("source", *regression, "loss.scale_labels=false").export_dir
    warm = project.run(*regression, f"train.warm_start={source}", *STILL).export_dir
    torch.testing.assert_close(scores(project, warm), scores(project, source), rtol=1e-5, atol=0)


def test_layers_that_were_saved_without_a_loss_s_state_load_with_it_as_built(project):
    with_both_tasks(project)
    network = network_of(project.job())
    network.load_layer_state(
        {name: value for name, value in network.layer_state().items() if name.startswith("model.")}, "export"
    )
    assert [task.predictions(torch.zeros(1, 1)).item() for task in network.targets] == [0.5, 0]


def test_a_portable_network_holds_the_loss_s_parameters_and_the_scale(project):
    with_both_tasks(project)
    export = project.run("export.network=pt2").export_dir
    model = rec.load_model(export, trust_plugins=True)
    program = torch.export.load(export / "network.pt2")
    names = program.example_inputs[0][0]
    tensors = model.parser.parse(project.eval_rows)
    found = program.module()({name: tensors[name] for name in names})
    torch.testing.assert_close(
        {name: each.tolist() for name, each in found.items()}, scores(project, export), rtol=1e-4, atol=0
    )
