"""Multi-task models, Rocket Launching and losses, against TorchEasyRec's results and against plain torch."""

from functools import partial

import pyarrow as pa
import pytest
import torch
import torch.distributed.checkpoint as dcp
from converting import LOSS, Converted, config, group
from torch.nn import functional

import rec
from rec_tzrec.convert.notes import Kind

ALL = group("all", "u i x")
JRC = "losses { jrc_loss { session_name: 'u' } }"


@pytest.mark.parametrize("name", ["mmoe", "ple", "dbmtl", "pepnet"])
def test_a_multi_task_case(case, name):
    opened = case(name)
    opened.check_outputs({"probs1_ctr": "score_ctr", "probs_cvr": "score_cvr"} if name == "dbmtl" else None)
    opened.check_losses()
    opened.check_gradients()


def test_the_case_of_rocket_launching(case):
    opened = case("rocket_launching")
    opened.check_outputs({"probs_light": "score"})
    opened.check_losses()
    opened.check_gradients()


def test_pepnets_default_gates_prelu_and_a_regression_score_as_plain_torch_does(cli, tmp_path, monkeypatch):
    """The domain is also a feature, and the rows are encoded."""
    towers = f"""task_towers {{ tower_name: 'a' label_name: 'y' {LOSS} }}
        task_towers {{ tower_name: 'b' label_name: 'z' losses {{ l2_loss {{}} }} }}"""
    keys = "ppnet_hidden_units: 3 ppnet_activation: 'nn.PReLU' domain_input_name: 'u' task_domain_num: 2"
    model = group("domain", "u") + group("uia", "i") + ALL + f"pepnet {{ {keys} {towers} }}"
    bags, generator = (
        "embedding_group.emb_impls.__BASE__.ebc.embedding_bags",
        torch.Generator().manual_seed(0),
    )
    weights = {}

    def drawn(key, *shape):
        return weights.setdefault(f"model.{key}", 0.5 * torch.randn(shape, generator=generator))

    def linear(key, values, units):
        return values @ drawn(f"{key}.weight", units, values.shape[1]).T + drawn(f"{key}.bias", units)

    def gate(key, values, units):
        hidden = linear(f"{key}.dense_layers.0", values, units).relu()
        return 2 * linear(f"{key}.dense_layers.2", hidden, units).sigmoid()

    rows = {"u": [0, 1, 1, 0], "i": [7, 2, 5, 0], "x": [0.5, -1.0, 2.0, 0.0], "s__i": ["1"] * 4}
    u, i = (drawn(f"{bags}.{name}_emb.weight", 9, 4)[rows[name]] for name in "ui")
    shared = torch.cat([u, i, torch.tensor(rows["x"]).unsqueeze(1)], dim=1)
    shared = shared * gate("epnet.gate_nu", torch.cat([u, shared], dim=1), 9)
    outputs = []
    for task in range(2):
        hidden = linear(f"ppnet.linears.{task}", shared, 3)
        hidden = functional.prelu(hidden, drawn(f"ppnet.activations.{task}.weight", 1))
        hidden = hidden * gate(f"ppnet.gate_nus.{task}", torch.cat([i, shared], dim=1), 3)
        by_domain = [
            linear(f"_task_tower.{2 * task + domain}.linear", hidden, 1)[:, 0] for domain in range(2)
        ]
        outputs.append(torch.stack(by_domain)[rows["u"], range(4)])

    monkeypatch.chdir(tmp_path)
    dcp.save(weights, checkpoint_id="model.ckpt-1/model", no_dist=True)
    (tmp_path / "a.config").write_text(config(model, mode="FG_NONE", data="label_fields: ['z', 'u']"))
    status, printed = cli("convert", "a.config", "--checkpoint", "model.ckpt-1", "--export", "export")
    assert status == 0, printed
    scores = rec.load_model("export").predict(pa.table(rows)).to_pydict()
    close = partial(pytest.approx, abs=1e-5)
    assert scores == {"score_a": close(outputs[0].sigmoid().tolist()), "score_b": close(outputs[1].tolist())}


def test_pareto_weights_and_several_losses_are_carried_over(tmp_path):
    towers = f"""
        task_towers {{ tower_name: 'a' label_name: 'y' pareto_min_loss_weight: 0.2
            losses {{ l2_loss {{}} }} losses {{ binary_focal_loss {{ gamma: 1 }} }} }}
        task_towers {{ tower_name: 'b' label_name: 'z' num_class: 2 {JRC}
            losses {{ softmax_cross_entropy {{}} }}
            task_space_indicator_label: 'y' out_task_space_weight: 0 }}"""
    level = "extraction_networks { expert_num_per_task: 2 task_expert_net { hidden_units: 4 } }"
    model = ALL + f"use_pareto_loss_weight: true ple {{ {level} {towers} }}"
    converted = Converted(config(model, data="label_fields: 'z' shuffle: true"), tmp_path)
    ple = converted.job["model"]
    assert (ple["pareto_weights"], ple["levels"][0]["shared_experts"]) == (True, 0)
    assert [(task.get("min_pareto_weight"), task["loss"]["losses"]) for task in ple["tasks"]] == [
        (0.2, [{"type": "tzrec_focal", "gamma": 1}, "l2"]),
        (
            None,
            [
                {"type": "tzrec_jrc", "grouping_key": "uid"},
                {"type": "softmax_cross_entropy", "num_classes": 2},
            ],
        ),
    ]
    assert converted.keys(Kind.MODEL) == {"data_config.shuffle"}
    assert converted.train().step == 3


def test_dbmtl_ignores_relations_without_their_mlp(tmp_path):
    towers = f"""task_towers {{ tower_name: 'y' {LOSS} }}
        task_towers {{ tower_name: 'z' {LOSS} relation_tower_names: 'y' }}"""
    converted = Converted(config(ALL + f"dbmtl {{ {towers} }}", data="label_fields: 'z'"), tmp_path)
    assert converted.loaded.model.tasks[1].depends_on == []


@pytest.mark.parametrize(
    ("keys", "distillation"),
    [
        ("light_mlp { hidden_units: 4 } feature_based_distillation: true", "euclidean"),
        ("light_mlp { hidden_units: 3 } feature_based_distillation: true", None),
        ("light_mlp { hidden_units: 4 }", None),
    ],
)
def test_rocket_launching_pairs_only_layers_of_one_width(keys, distillation, tmp_path):
    keys += " booster_mlp { hidden_units: [6, 4] } feature_distillation_function: EUCLID"
    converted = Converted(config(ALL + LOSS + f"rocket_launching {{ {keys} }}"), tmp_path)
    assert converted.loaded.model.layer_distillation == distillation
    assert converted.keys(Kind.MODEL) == set()


def target_of(keys, folder, **options):
    converted = Converted(config(ALL + "dcn_v1 {}" + keys, **options), folder)
    return rec.create_task(converted.loaded).create_targets()[0]


def test_the_focal_factor_has_no_gradient(tmp_path):
    focal = target_of("losses { binary_focal_loss { alpha: 0.25 } }", tmp_path).loss
    logits = torch.tensor([[4.0], [4.0]]).log().requires_grad_()  # A probability of 0.8.
    focal.per_row(logits, torch.tensor([1, 0])).sum().backward()
    assert logits.grad[:, 0].tolist() == pytest.approx([0.25 * 0.2**2 * -0.2, 0.75 * 0.8**2 * 0.8])


def test_a_row_without_weight_is_still_a_rival_in_jrc(tmp_path):
    target = target_of(f"num_class: 2 {JRC}", tmp_path, data="sample_weight_fields: 'w'")
    batch = rec.Batch(
        size=2,
        labels={"y": torch.tensor([1, 0])},
        sample_weights={"w": torch.tensor([1.0, 0.0])},
        kept_columns=pa.record_batch({"uid": [5, 5]}),
    )
    loss = target.total_loss(torch.tensor([[1.0, 3.0], [4.0, 2.0]]).log(), batch)
    assert float(loss) == pytest.approx(-0.5 * float(torch.tensor(3 / 4 * 3 / 5).log()))
