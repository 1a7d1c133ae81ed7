"""Vectors for numbers, variational dropout, `init_fn`, XAUC and metrics of training."""

import pyarrow as pa
import pytest
import torch
import torch.distributed.checkpoint as dcp
from converting import LOSS, PLAIN_MODEL, Converted, config, group

import rec
from rec.cli.main import main
from rec_tzrec.convert.notes import Kind


def test_the_reference_case(case):
    case("multi_tower_numbers").check()


def test_dropout_and_number_vectors_score_by_torcheasyrecs_formulas(tmp_path, monkeypatch):
    extra = "".join(
        f"feature_configs {{ raw_feature {{ feature_name: {name!r} embedding_dim: 4 {how} }} }}"
        for name, how in [("a", "autodis { num_channels: 3 }"), ("m", "mlp {}"), ("spare", "mlp {}")]
    )
    model = group("wide", "u", "group_type: WIDE") + group("deep", "u a m") + group("unused", "u spare")
    model += f"deepfm {{ deep {{}} }} variational_dropout {{ regularization_lambda: 0.5 }} {LOSS}"
    (tmp_path / "p.config").write_text(config(model, extra=extra, data="batch_size: 10", mode="FG_NONE"))
    torch.manual_seed(0)
    saved, home = {}, "embedding_group.emb_impls.__BASE__"

    def weight(key, *shape):
        return saved.setdefault(f"model.{key}", torch.randn(shape))

    def dense(name, *shape):
        return weight(f"{home}.dense_ec.dense_embs.any#4.{name}.weight", *shape)

    u, a, m = [1, 5], torch.tensor([[0.5], [-2.0]]), torch.tensor([[1.5], [-0.25]])
    hidden = torch.nn.functional.leaky_relu(a * dense("proj_w_a", 3))
    mix = ((hidden @ dense("proj_m_a", 3, 3).T + 0.8 * hidden) / 0.1).softmax(1)
    fields = [weight(f"{home}.ebc.embedding_bags.u_emb.weight", 9, 4)[u], mix @ dense("meta_emb_a", 3, 4)]
    kept = 1 - weight("group_variational_dropouts.deep.feature_p", 3).sigmoid()
    one, two, three = (x * share for x, share in zip([*fields, m * dense("proj_w_m", 4)], kept, strict=True))
    logits = weight(f"{home}.ebc.embedding_bags.u_emb_wide.weight", 9, 4)[u].sum(1)
    logits += (one * two + one * three + two * three).sum(1) + weight("output_mlp.bias", 1)
    logits += torch.cat([one, two, three], 1) @ weight("output_mlp.weight", 1, 12)[0]
    dense("proj_w_spare", 4)
    for key in ("deep.feature_dim_repeat", "unused.feature_p"):
        weight(f"group_variational_dropouts.{key}", 3)
    weight("_train_metric_modules.auc._value", 1)
    dcp.save(saved, checkpoint_id=tmp_path / "model.ckpt-1/model", no_dist=True)

    monkeypatch.chdir(tmp_path)
    assert main(["convert", "p.config", "--checkpoint", "model.ckpt-1", "--export", "export"]) == 0
    exported = rec.load_model("export")
    assert exported.job.model.variational_dropout.penalty == 0.05
    rows = {"u": u, "a": a[:, 0].tolist(), "m": m[:, 0].tolist()}
    rows |= {"i": u, "x": [0.0, 0.0], "spare": [0.0, 0.0], "s__i": [[1], [1]]}
    scores = exported.predict(pa.table(rows))["score"].to_pylist()
    assert scores == pytest.approx(logits.sigmoid().tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "nn.init.uniform_,a=-0.01,b=0.03",
        "torch.nn.init.normal_, std=1e-3",
        "nn.init.trunc_normal_,mean=1",
        "nn.init.constant_,val=0.5",
        "nn.init.ones_",
        "nn.init.xavier_uniform_,gain=2",
        "nn.init.xavier_normal_",
        "nn.init.kaiming_uniform_,a=1",
        "nn.init.kaiming_normal_,mode='fan_out',nonlinearity='tanh'",
    ],
)
def test_a_table_starts_as_torchs_function_would_start_it(text, tmp_path):
    extra = f"""feature_configs {{ id_feature {{
        feature_name: "t" expression: "item:t" num_buckets: 600 embedding_dim: 200 init_fn: "{text}" }} }}"""
    converted = Converted(config(PLAIN_MODEL.replace("'x'", "'t'"), extra=extra), tmp_path)
    table = next(each for each in rec.create_task(converted.loaded).layout.tables if each.name == "t")
    function, _, arguments = text.partition(",")
    names = {"torch": torch, "nn": torch.nn}
    torch.manual_seed(0)
    theirs, ours = eval(f"{function}(torch.empty(600, 200), {arguments})", names), table.draw(600, "")
    shares = torch.tensor([0.02, 0.25, 0.5, 0.75, 0.98])
    torch.testing.assert_close(
        ours.quantile(shares), theirs.quantile(shares), rtol=0, atol=0.05 * theirs.std()
    )


@pytest.mark.parametrize("text", ["lambda x: exit()", "nn.init.uniform_,a=exit()", "nn.init.normal_,sd=1"])
def test_other_source_is_listed_and_never_run(text, tmp_path):
    model = group("wide", "u", "group_type: WIDE") + group("deep", "u i") + LOSS
    converted = Converted(config(f"{model} deepfm {{ wide_init_fn: {text!r} }}"), tmp_path)
    assert converted.keys(Kind.LEARNING) == {"model_config.deepfm.wide_init_fn"}


def test_wide_init_fn_reaches_only_the_wide_tables(tmp_path):
    model = group("wide", "u", "group_type: WIDE") + group("deep", "u i") + LOSS
    converted = Converted(config(f"{model} deepfm {{ wide_init_fn: 'nn.init.zeros_' }}"), tmp_path)
    assert [each["name"] for each in converted.job["features"] if "init" in each] == ["u_wide"]


def test_xauc_and_the_metrics_of_training(tmp_path, capsys):
    tower = """task_towers { tower_name: "t" label_name: "y" losses { l2_loss {} }
        metrics { xauc { sample_ratio: 0.1 } } metrics { grouped_xauc { grouping_key: "u" } }
        train_metrics { mean_absolute_error {} decay_step: 2 } }"""
    text = config(f"{group('all', 'u i x')} simple_multi_task {{ {tower} }}", train="log_step_count_steps: 2")
    converted = Converted(text, tmp_path)
    assert not converted.keys(Kind.MEASURE)
    assert converted.job["train"]["metrics"] == {"names": ["mae_t"], "every_steps": 2, "decay": 0.9}
    assert converted.job["model"]["tasks"][0]["metrics"] == [
        {"type": "xauc", "ties": "wrong"},
        {"type": "grouped_xauc", "ties": "wrong", "grouping_key": "uid"},
        "mae",
    ]
    assert {"xauc_t", "grouped_xauc_t"} <= converted.train().eval.metrics.keys()


def test_towers_train_with_dropout_and_number_vectors(tmp_path):
    extra = """feature_configs { raw_feature {
        feature_name: "a" expression: "item:a" embedding_dim: 4 autodis { num_channels: 3 } } }"""
    towers = "".join(f"{x}_tower {{ input: {x!r} mlp {{ hidden_units: 4 }} }}" for x in ("user", "item"))
    model = f"{group('user', 'u')} {group('item', 'i a')} dssm {{ {towers} in_batch_negative: true }}"
    converted = Converted(config(model + "variational_dropout {}", extra=extra), tmp_path)
    assert converted.job["model"]["variational_dropout"]["groups"] == ["item"]
    converted.train()
    layers = rec.load_model(tmp_path / "run/export").network.head.model
    assert layers.group_dropouts["of_item"].features == ["i", "a"]
