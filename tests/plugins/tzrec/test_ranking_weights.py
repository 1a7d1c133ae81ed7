"""Imported rankers score as in TorchEasyRec: on its checkpoints, and by its formulas for other options."""

import pyarrow as pa
import pytest
import torch
import torch.distributed.checkpoint as dcp
from converting import group
from torch.nn import functional

import rec
from rec.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CASES = ["multi_tower_din", "multi_tower_encoders", "dcn_v2", "dlrm", "mask_net", "wukong", "xdeepfm"]


@pytest.mark.parametrize("name", CASES)
def test_a_reference_case(name, case):
    case(name).check()


FEATURES = "".join(
    f"feature_configs {{ {kind} {{ feature_name: {name!r} num_buckets: 5 embedding_dim: 4 }} }}"
    for kind, name in [("id_feature", "u"), ("id_feature", "i"), *(("sequence_id_feature", x) for x in "gh")]
) + (
    "feature_configs { id_feature { feature_name: 'w' num_buckets: 5 embedding_dim: 4"
    " weighted: true pooling: 'mean' } }"
)
ROWS = {
    "u": [0, 1, 2, 3],
    "i": [4, 2, 2, 0],
    "x": [0.5, -1.0, 2.0, 0.1],
    "w": [["1:0.5", "2:3"], ["4:0.2"], [], ["0:2", "0:1"]],
    "g": [[1, 2, 3], [4], [0, 0], []],
    "h": [[2, 0, 1], [1], [3, 4], []],
}


class Theirs:
    """TorchEasyRec's layers, one formula each. A weight is drawn when it is first used."""

    def __init__(self):
        self.weights, self.random = {}, torch.Generator().manual_seed(0)

    def weight(self, key, *shape):
        return self.weights.setdefault(f"model.{key}", torch.randn(shape, generator=self.random) / 2)

    def flat(self, names):
        tables = "embedding_group.emb_impls.__BASE__.ebc.embedding_bags"
        vectors = [
            torch.tensor(ROWS[x])[:, None]
            if x == "x"
            else self.weight(f"{tables}.{x}_emb.weight", 5, 4)[ROWS[x]]
            for x in names
        ]
        return torch.cat(vectors, 1)

    def in_sequence(self, name, row):
        tables = "embedding_group.seq_emb_impls.__BASE__.ec_dict.4.embeddings"
        return self.weight(f"{tables}.{name}_emb.weight", 5, 4)[ROWS[name][row]]

    def linear(self, key, x, units, bias=True):
        y = x @ self.weight(f"{key}.weight", units, x.shape[-1]).T
        return y + self.weight(f"{key}.bias", units) if bias else y

    def scaled(self, key, x):
        return x * self.weight(f"{key}.weight", x.shape[-1]) + self.weight(f"{key}.bias", x.shape[-1])

    def layer_norm(self, key, x):
        return self.scaled(key, functional.layer_norm(x, x.shape[-1:]))

    def standardized(self, key, x):
        """Variances are small, so that the epsilon counts."""
        self.weights[f"model.{key}.num_batches_tracked"] = torch.tensor(1)
        variance = self.weights[f"model.{key}.running_var"] = torch.linspace(1e-4, 1, x.shape[-1])
        return (x - self.weight(f"{key}.running_mean", x.shape[-1])) / (variance + 1e-5).sqrt()

    def dice(self, key, x):
        gate = self.standardized(f"{key}.bn", x).sigmoid()
        return x * gate + x * (1 - gate) * self.weight(f"{key}.alpha", x.shape[-1])

    def mlp(self, key, x, units, bias=True, then=lambda key, x: x.relu()):
        for index, width in enumerate(units):
            layer = f"{key}.mlp.{index}.perceptron"
            x = then(layer, self.linear(f"{layer}.0", x, width, bias))
        return x


def dcn(t):
    x = first = t.flat("uix")
    for index in range(2):
        x = first * t.linear(f"cross.w.{index}", x, 1, bias=False) + t.weight(f"cross.b.{index}", 9) + x

    def prelu(key, x):
        return functional.prelu(t.layer_norm(f"{key}.1", x), t.weight(f"{key}.2.weight", 1))

    deep = t.mlp("deep", first, [5, 3], bias=False, then=prelu)
    final = t.mlp("final_dnn", torch.cat([x, deep], 1), [4], then=lambda key, x: t.dice(f"{key}.1", x))
    return t.linear("output_linear", final, 3, bias=False)


def stacked_dcn_v2(t):
    x = t.flat("uix")
    x = x + x * t.linear("cross.v_kernels.0", t.linear("cross.u_kernels.0", x, 2, bias=False), 9)
    final = t.mlp("final", x, [4], then=lambda key, x: functional.leaky_relu(x, 0.2))
    return t.linear("output_mlp", final, 3, bias=False)


def masked(t, name):
    features = t.flat("uix")
    x = t.layer_norm(f"{name}.ln_emb", features)
    for key in (f"{name}.mask_blocks.0", f"{name}.mask_blocks.1"):
        hidden = t.linear(f"{key}.mask_generator.0", features, x.shape[1]).relu()
        mask = t.linear(f"{key}.mask_generator.2", hidden, x.shape[1])
        x = t.layer_norm(f"{key}.ffn.1", t.linear(f"{key}.ffn.0", x * mask, 6)).relu()
    return x


def serial_mask_net(t):
    return t.linear("output_linear", masked(t, "mask_net_layer"), 3, bias=False)


def fields_of(t):
    return torch.cat([t.mlp("dense_mlp", t.flat("xu"), [4]), t.flat("ui")], 1).view(-1, 3, 4)


def dlrm_without_sparse(t):
    dense, user, item = fields_of(t).unbind(1)
    dots = torch.stack([dense * user, dense * item, user * item], 1).sum(2)
    return t.linear("output_mlp", t.mlp("final_mlp", torch.cat([dots, dense], 1), [5]), 3)


def wukong_of_constant_fields(t):
    x, key = fields_of(t), "_wukong_layers.0"
    dots = t.layer_norm(f"{key}.fmb.norm", (x @ x.mT @ t.weight(f"{key}.fmb.weight", 3, 2)).flatten(1))
    crossed = t.linear(f"{key}.fmb.feature_out_liner", t.mlp(f"{key}.fmb.mlp", dots, [5]), 8).view(-1, 2, 4)
    x = t.layer_norm(f"{key}.norm", x + torch.cat([crossed, t.weight(f"{key}.lcb.weight", 3, 1).T @ x], 1))
    return t.linear("output_mlp", t.mlp("final_mlp", x.flatten(1), [5]), 3)


def din_with_a_narrow_query(t):
    def normed_dice(key, x):
        return t.dice(f"{key}.4", t.scaled(f"{key}.2", t.standardized(f"{key}.2", x)))

    def attended(row):
        items = torch.cat([t.in_sequence("g", row), t.in_sequence("h", row)], 1)
        query = torch.cat([t.in_sequence("i", row), torch.zeros(4)]).expand_as(items)
        joined = torch.cat([query, items, query - items, query * items], 1)
        hidden = t.mlp("din_towers.0.mlp", joined, [3, 2], bias=False, then=normed_dice)
        return t.linear("din_towers.0.linear", hidden, 1)[:, 0].softmax(0) @ items

    towers = [t.mlp("towers.z", t.flat("ux"), [3]), t.mlp("towers.a", t.flat("i"), [2])]
    return t.linear(
        "output_mlp", torch.cat([*towers, torch.stack([attended(row) for row in range(4)])], 1), 3
    )


def encoders_without_weights(t):
    def encoded(row):
        items, query = t.in_sequence("g", row), t.in_sequence("i", row)
        return torch.cat([(items @ query).softmax(0) @ items, items[:2].sum(0) / max(1, len(items[:2]))])

    t.in_sequence("u", 0)  # Pooling has a table for its query, and never reads it.
    joined = torch.cat([t.flat("u"), torch.stack([encoded(row) for row in range(4)])], 1)
    return t.linear("output_mlp", t.mlp("towers.all", joined, [5]), 3)


def deepfm_of_bags(t):
    def table(name, width=4, suffix=""):
        return t.weight(
            f"embedding_group.emb_impls.__BASE__.ebc.embedding_bags.{name}_emb{suffix}.weight", 5, width
        )

    def summed(vectors):
        return torch.stack([vectors[ids].sum(0) for ids in ROWS["g"]])

    w = table("w")
    weighted = torch.stack([(0.5 * w[1] + 3 * w[2]) / 3.5, w[4], torch.zeros(4), w[0]])
    a, b, c = summed(table("g")), weighted, t.flat("u")
    shallow = summed(table("g", 2, "_wide")).sum(1) + (a * b + a * c + b * c).sum(1)
    return shallow[:, None] + t.linear("output_mlp", t.mlp("deep_mlp", torch.cat([a, b, c], 1), [5]), 3)


ALL, FIELDS = group("all", "u i x"), group("dense", "x u") + group("sparse", "u i")
FINAL = "final { hidden_units: 5 }"
ENCODED = """sequence_groups { group_name: 's' feature_names: ['i', 'g'] }
    sequence_groups { group_name: 'p' feature_names: ['u', 'g'] }
    sequence_encoders { simple_attention { input: 's' } }
    sequence_encoders { pooling_encoder { input: 'p' max_seq_length: 2 } }"""
MODELS = {
    dcn: f"""{ALL} dcn_v1 {{ cross {{ cross_num: 2 }} final {{ hidden_units: 4 activation: 'Dice' }}
        deep {{ hidden_units: [5, 3] bias: false use_ln: true activation: 'nn.PReLU'
        dropout_ratio: 0.5 }} }}""",
    stacked_dcn_v2: f"""{ALL} dcn_v2 {{ cross {{ cross_num: 1 low_rank: 2 }}
        final {{ hidden_units: 4 activation: 'nn.LeakyReLU(negative_slope=0.2)' }} }}""",
    serial_mask_net: f"""{ALL} mask_net {{ mask_net_module {{ n_mask_blocks: 2 use_parallel: false
        mask_block {{ aggregation_dim: 3 hidden_dim: 6 }} }} }}""",
    dlrm_without_sparse: f"""{FIELDS} dlrm {{ dense_mlp {{ hidden_units: 4 }} {FINAL}
        arch_with_sparse: false }}""",
    wukong_of_constant_fields: f"""{FIELDS} wukong {{ dense_mlp {{ hidden_units: 4 }} {FINAL} wukong_layers {{
        lcb_feature_num: 1 fmb_feature_num: 2 compressed_feature_num: 2
        feature_num_mlp {{ hidden_units: 5 }} }} }}""",
    din_with_a_narrow_query: f"""{group("z", "u x")} {group("a", "i")}
        {group("s", "i g h", "group_type: SEQUENCE")}
        multi_tower_din {{ towers {{ input: 'z' mlp {{ hidden_units: 3 }} }}
        towers {{ input: 'a' mlp {{ hidden_units: 2 }} }}
        din_towers {{ input: 's' attn_mlp {{ hidden_units: [3, 2] use_bn: true activation: 'Dice' }} }} }}""",
    deepfm_of_bags: f"""{group("wide", "g", "group_type: WIDE")} {group("deep", "g w u")}
        {group("fm", "u g w")}
        deepfm {{ wide_embedding_dim: 2 deep {{ hidden_units: 5 }} }}""",
    encoders_without_weights: f"""{group("all", "u", ENCODED)}
        multi_tower {{ towers {{ input: 'all' mlp {{ hidden_units: 5 }} }} }}""",
}


SOFTMAX = "num_class: 3 losses { softmax_cross_entropy {} }"


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Gives the exit status of importing these weights for this model."""
    monkeypatch.chdir(tmp_path)

    def run(theirs, model):
        dcp.save(theirs.weights, checkpoint_id="model.ckpt-1/model", no_dist=True)
        (tmp_path / "pipeline.config").write_text(f"""
            data_config {{ label_fields: 'y' }} {FEATURES}
            feature_configs {{ raw_feature {{ feature_name: 'x' }} }} model_config {{ {model} }}""")
        return main(["convert", "pipeline.config", "--checkpoint", "model.ckpt-1", "--export", "export"])

    return run


def assert_scores(column, logits):
    scores = rec.load_model("export").predict(pa.table(ROWS))[column]
    torch.testing.assert_close(torch.tensor(scores.to_pylist()), logits.softmax(1), rtol=0, atol=1e-5)


@pytest.mark.parametrize("formula", MODELS, ids=lambda formula: formula.__name__)
def test_other_options_under_a_softmax(formula, convert):
    logits = formula(theirs := Theirs())
    assert convert(theirs, f"{MODELS[formula]} {SOFTMAX}") == 0
    assert_scores("score", logits)


def test_dbmtl_with_masks_deep_gates_and_a_task_without_a_tower(convert):
    t = Theirs()
    x = masked(t, "mask_net")
    experts = torch.stack([t.mlp(f"mmoe.expert_mlps.{index}", x, [4]) for index in range(3)], 1)
    gates = [t.linear(f"mmoe.gate_finals.{n}", t.mlp(f"mmoe.gate_mlps.{n}", x, [2]), 3) for n in range(2)]
    first, second = ((gate.softmax(1)[:, :, None] * experts).sum(1) for gate in gates)
    related = t.mlp("relation_mlps.a", torch.cat([t.mlp("task_mlps.a", second, [5]), first], 1), [3])
    logits = {"z": t.linear("task_outputs.0", first, 3), "a": t.linear("task_outputs.1", related, 3)}
    model = f"""{ALL} dbmtl {{ expert_mlp {{ hidden_units: 4 }} gate_mlp {{ hidden_units: 2 }}
        mask_net {{ n_mask_blocks: 2 use_parallel: false mask_block {{ hidden_dim: 6 }} }}
        task_towers {{ tower_name: 'z' label_name: 'y' {SOFTMAX} }}
        task_towers {{ tower_name: 'a' label_name: 'y' {SOFTMAX} mlp {{ hidden_units: 5 }}
        relation_tower_names: 'z' relation_mlp {{ hidden_units: 3 }} }} }}"""
    assert convert(t, model) == 0
    for task, expected in logits.items():
        assert_scores(f"score_{task}", expected)


def test_a_weighted_query_is_refused(convert, capsys):
    encoders_without_weights(theirs := Theirs())
    assert convert(theirs, MODELS[encoders_without_weights].replace("'i'", "'w'") + SOFTMAX) == 2
    assert "ignores the weights of 'w'" in " ".join(capsys.readouterr().err.split())
