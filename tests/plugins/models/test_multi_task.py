"""Each multi-task model against its paper's equations, one row at a time."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from toy import JOB, Project

import rec
from rec_models.multi_task.esmm import logit_of_product

ROWS = 5


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("tasks"))
    for part in ("train", "eval"):
        table = getattr(project, f"{part}_rows")
        project.replace(part, "bought", table["label"].to_numpy() * (table["user"].to_numpy() < 10))
        project.replace(part, "liked", table["user"].to_numpy() % 3)
        project.replace(part, "scene", table["row"].to_numpy() % 2)
    return project


def define(project, name, labels=("label", "bought"), groups=None, **options):
    project.define(
        data=JOB["data"] | {"label_fields": list(labels)},
        features=[*JOB["features"], {"name": "scene", "type": "raw"}],
        feature_groups=groups or {},
        model={"type": name, **options},
    )


@pytest.fixture
def build(project):
    """A model, and random values for its groups. All features together are 14 wide."""

    def build(name, **options):
        define(project, name, **options)
        job = project.job("data.conventions=pyfg")  # A number then has no flag, and is one wide.
        layout = rec.create_task(job).layout
        torch.manual_seed(0)
        model = job.model.component(
            job.model, layout, {t.name: t.loss.outputs for t in rec.create_task(job).create_targets()}
        )
        return model, {group: torch.randn(ROWS, layout.width(group)) for group in layout.groups}

    return build


def assert_follows(model, features, one_row):
    rows = [one_row(**{group: values[row] for group, values in features.items()}) for row in range(ROWS)]
    torch.testing.assert_close(
        model.predict(features), [torch.stack(task) for task in zip(*rows, strict=True)]
    )
    sum(output.sum() for output in model.predict(features)).backward()
    assert [name for name, each in model.named_parameters() if each.grad is None or not each.grad.any()] == []


def shapes(module):
    return [(each.in_features, each.out_features) for each in module.modules() if isinstance(each, nn.Linear)]


def mix(gate, selector, experts):
    return sum(
        weight * expert for weight, expert in zip(gate.scores(selector).softmax(0), experts, strict=True)
    )


@pytest.mark.parametrize(("units", "width"), [([9], 9), ([], 14)])
def test_shared_bottom_gives_each_task_its_tower(build, units, width):
    tasks = [
        {"name": "label", "tower": {"hidden_units": [7, 5]}},
        {"name": "bought", "tower": {"bias": False}},
    ]
    model, features = build("shared_bottom", hidden_units=units, tasks=tasks)
    assert shapes(model.towers) == [(width, 7), (7, 5), (5, 1), (width, 64), (64, 1)]
    assert_follows(model, features, lambda deep: [tower(model.bottom(deep)) for tower in model.towers])


def test_mmoe_mixes_the_experts_for_each_task(build):
    model, features = build("mmoe", hidden_units=[9], num_experts=4, gate={"hidden_units": [6]})
    assert shapes(model.mixture) == [(14, 9)] * 4 + [(14, 6), (6, 4)] * 2

    def one_row(deep):
        experts = [expert(deep) for expert in model.mixture.experts]
        return [model.towers[task](mix(model.mixture.gates[task], deep, experts)) for task in range(2)]

    assert_follows(model, features, one_row)


def test_ple_routes_through_own_and_shared_experts(build):
    lower = {"hidden_units": [9], "experts_per_task": 2, "shared_experts": 1}
    model, features = build(
        "ple", levels=[lower | {"shared": {"hidden_units": [8, 9]}}, {"hidden_units": [7]}]
    )
    first, second = model.levels
    assert shapes(first) == [(14, 9)] * 4 + [(14, 8), (8, 9), (14, 3), (14, 3), (14, 5)]

    def one_row(deep):
        own = [[expert(deep) for expert in experts] for experts in first.task_experts]
        common = [first.shared_experts[0](deep)]
        shared = mix(first.shared_gate, deep, own[0] + own[1] + common)
        outputs = []
        for task in range(2):
            middle = mix(first.task_gates[task], deep, own[task] + common)
            experts = [
                second.task_experts[task][0](middle),
                *(each(shared) for each in second.shared_experts),
            ]
            outputs.append(model.towers[task](mix(second.task_gates[task], middle, experts)))
        return outputs

    assert_follows(model, features, one_row)


def test_dbmtl_feeds_each_task_its_causes(build):
    liked = {"name": "liked", "depends_on": ["bought", "label"], "relation": {"hidden_units": [6]}}
    model, features = build(
        "dbmtl",
        labels=["label", "bought", "liked"],
        mask={"hidden_units": [11]},
        hidden_units=[10],
        experts={"hidden_units": [9], "num_experts": 2},
        tasks=["label", "bought", liked],
    )
    assert shapes(model.bottom) + shapes(model.mixture.experts) == [(11, 10), (10, 9), (10, 9)]
    assert [shapes(branch.relation) for branch in model.branches] == [[], [(128, 64)], [(192, 6)]]

    def one_row(deep):
        bottom = model.bottom(model.mask(deep[None])[0])
        experts = [expert(bottom) for expert in model.mixture.experts]
        a, b, c = (model.branches[n].tower(mix(model.mixture.gates[n], bottom, experts)) for n in range(3))
        b = model.branches[1].relation(torch.cat([b, a]))
        c = model.branches[2].relation(torch.cat([c, b, a]))
        return [output(hidden) for output, hidden in zip(model.outputs, (a, b, c), strict=True)]

    assert_follows(model, features, one_row)


def test_dbmtl_leaves_a_task_with_no_causes_apart(build):
    model, features = build("dbmtl", tasks=["label", {"name": "bought", "depends_on": []}])
    model.predict(features)[1].sum().backward()
    assert [branch.tower[0][0].weight.grad is None for branch in model.branches] == [True, False]


def test_esmm_multiplies_the_two_probabilities(build):
    model, features = build("esmm", tasks=["label", {"name": "bought", "tower": {"hidden_units": [6]}}])
    assert shapes(model.conversion) == [(14, 6), (6, 1)]

    def one_row(deep):
        return [model.click(deep), (model.click(deep).sigmoid() * model.conversion(deep).sigmoid()).logit()]

    assert_follows(model, features, one_row)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_product_keeps_its_logit_where_probabilities_would_round(dtype):
    a = torch.tensor([0, 200, -200, 200], dtype=dtype, requires_grad=True)
    logits = logit_of_product(a, torch.tensor([0, 200, -200, -200], dtype=dtype))
    assert logits.tolist() == pytest.approx([-math.log(3), 200 - math.log(2), -400, -200])
    assert torch.autograd.grad(logits.sum(), a)[0].tolist() == pytest.approx([2 / 3, 0.5, 1, 0], abs=0.01)


PEPNET_GROUPS = {"domain": ["scene"], "prior": ["user", "item"], "domain_index": ["scene"]}


def test_pepnet_gates_features_and_layers_and_picks_the_domains_tower(build):
    gates = {"epnet": {"hidden_dim": 6, "gamma": 3}, "ppnet": {"hidden_dim": 7}}
    model, features = build("pepnet", groups=PEPNET_GROUPS, hidden_units=[9, 8], num_domains=3, **gates)
    features["domain_index"] = torch.tensor([[2.0], [0], [1], [1], [2]])
    assert shapes(model.epnet) == [(15, 6), (6, 14)]
    assert shapes(model.branches[1].gates) == [(22, 7), (7, 9), (22, 7), (7, 8)]

    def one_row(deep, domain, prior, domain_index):
        scaled = deep * 3 * model.epnet.layers(torch.cat([domain, deep])).sigmoid()
        outputs = []
        for branch in model.branches:
            hidden = scaled
            for layer, gate in zip(branch.layers, branch.gates, strict=True):
                hidden = layer(hidden) * 2 * gate.layers(torch.cat([prior, scaled])).sigmoid()
            outputs.append(branch.towers[int(domain_index)](hidden))
        return outputs

    assert_follows(model, features, one_row)
    for stray in (3, -1, 0.5):
        features["domain_index"][0] = stray
        with pytest.raises(rec.RecError, match=f"a row's domain is {stray},"):
            model.predict(features)


@pytest.mark.parametrize("listed", [{}, {"domain": ["scene"], "prior": ["user", "item"]}])
def test_pepnets_gates_do_not_train_the_shared_features(build, listed):
    model, features = build("pepnet", groups=listed)
    gates = []
    for gate in (model.epnet, *model.branches[0].gates):
        gate.register_forward_hook(lambda module, inputs, output: gates.append(output.sum()))
    model.predict({group: values.requires_grad_() for group, values in features.items()})
    sum(gates).backward()
    assert [group for group, values in features.items() if values.grad is not None] == list(listed)


def test_pepnet_without_gates_is_an_mlp_for_each_task(build):
    model, features = build("pepnet", epnet=None, ppnet=None)
    assert_follows(
        model, features, lambda deep: [each.towers[0](each.layers(deep)) for each in model.branches]
    )


def test_pepnet_learns_opposite_labels_in_two_domains_and_exports_them(tmp_path):
    project = Project(tmp_path)
    for part in ("train", "eval"):
        table = getattr(project, f"{part}_rows")
        scene = table["row"].to_numpy() % 2
        project.replace(part, "scene", scene)
        project.replace(part, "label", scene ^ (table["user"].to_numpy() % 2))
    groups = {"deep": ["user"], "domain_index": ["scene"]}
    define(project, "pepnet", ["label"], groups, num_domains=2, epnet=None, ppnet=None)
    project.run("train.num_epochs=3")
    scores = rec.load_model(project.export).predict(project.eval_rows)["score_label"].to_numpy()
    np.testing.assert_array_equal(scores > 0.5, project.eval_rows["label"])


@pytest.mark.parametrize("name", ["shared_bottom", "mmoe", "ple", "dbmtl", "pepnet"])
def test_tasks_may_need_different_numbers_of_outputs(build, name):
    tasks = [{"name": "liked", "loss": {"type": "softmax_cross_entropy", "num_classes": 3}}, "label"]
    model, features = build(name, labels=["label", "liked"], tasks=tasks)
    assert [output.shape for output in model.predict(features)] == [(ROWS, 3), (ROWS, 1)]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mmoe", {"num_experts": 0}, "num_experts"),
        ("ple", {"levels": [{"shared": {"hidden_units": [3]}}]}, "a task's has 128 and a shared 3"),
        ("dbmtl", {"tasks": [{"name": "label", "depends_on": ["bought"]}, "bought"]}, "not an earlier task"),
        ("esmm", {"tasks": ["label"]}, "two tasks, not 1"),
        (
            "esmm",
            {"tasks": ["label", {"name": "bought", "loss": {"type": "jrc", "grouping_key": "user"}}]},
            "multiplies probabilities",
        ),
        ("esmm", {"tasks": ["label", {"name": "bought", "space": "label"}]}, "from all rows"),
        ("pepnet", {"hidden_units": []}, "no layer to gate"),
        ("pepnet", {"num_domains": 2}, "one number, not 2"),
    ],
)
def test_options_that_cannot_work_are_refused(build, name, options, message):
    with pytest.raises(rec.RecError, match=message):
        build(name, **options)
