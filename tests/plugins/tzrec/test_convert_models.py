"""Each model's keys reach rec's options."""

import pytest
from converting import LOSS, Converted, config, group

import rec
from rec_tzrec.convert.notes import Kind


def units(*widths, **options):
    return {"hidden_units": list(widths), **options}


ALL = group("all", "u i x")
WIDE = group("wide", "u", "group_type: WIDE") + group("deep", "u i")
FIELDS = group("dense", "x") + group("sparse", "u i")
DEEP_AND_FINAL = "deep { hidden_units: [8, 6] } final { hidden_units: 5 }"
MASK = (
    "n_mask_blocks: 2 use_parallel: false mask_block { reduction_ratio: 0 aggregation_dim: 7 hidden_dim: 6 }"
)
MASKED = {
    "structure": "serial",
    "blocks": 2,
    "block_units": 6,
    "block_bias": True,
    "mask_units": 7,
    **units(),
}
DIN = "din_towers { input: 'seq' attn_mlp { hidden_units: 3 } } final { hidden_units: 5 }"
ATTENDED = [{"history": ["s__i"], "query": ["i"], "encoder": units(3, type="din")}]
ONLY_DEEP = {"deep": ["u", "i", "x"]}

RANKING = {
    "tzrec_wide_and_deep": (
        WIDE + "wide_and_deep { deep { hidden_units: 8 } }",
        units(8),
        {"wide": ["u_wide"]},
    ),
    "tzrec_deepfm": (
        WIDE + f"deepfm {{ {DEEP_AND_FINAL} }}",
        units(8, 6, final=units(5), fields="deep"),
        {"deep": ["u", "i"]},
    ),
    "tzrec_xdeepfm": (
        WIDE + f"xdeepfm {{ cin {{ cin_layer_size: [3, 2] }} {DEEP_AND_FINAL} }}",
        units(8, 6, final=units(5), cin_layers=[3, 2]),
        {"cin": ["u_wide"], "deep": ["u", "i"]},
    ),
    "dcn": (
        ALL + f"dcn_v1 {{ cross {{ cross_num: 2 }} {DEEP_AND_FINAL} }}",
        units(8, 6, final=units(5), cross_layers=2, output_bias=False),
        ONLY_DEEP,
    ),
    "dcn_v2": (
        ALL + f"dcn_v2 {{ backbone {{ hidden_units: 7 }} cross {{ low_rank: 2 }} {DEEP_AND_FINAL} }}",
        units(
            8,
            6,
            final=units(5),
            structure="parallel",
            backbone=units(7),
            cross_layers=3,
            low_rank=2,
            output_bias=False,
        ),
        ONLY_DEEP,
    ),
    "dcn_v2 without deep": (
        ALL + "dcn_v2 { cross {} final { hidden_units: 5 } }",
        units(5, structure="stacked", cross_layers=3, low_rank=32, output_bias=False),
        ONLY_DEEP,
    ),
    "dlrm": (
        FIELDS + "dlrm { dense_mlp { hidden_units: 4 } arch_with_sparse: false final { hidden_units: 5 } }",
        units(5, dense_mlp=units(4), keep_fields=False),
        {"dense": ["x"], "sparse": ["u", "i"]},
    ),
    "dlrm of one group": (
        group("ids", "u i") + "dlrm { final { hidden_units: 5 } }",
        units(5, keep_fields=True),
        {"dense": [], "sparse": ["u", "i"]},
    ),
    "wukong": (
        FIELDS + "wukong { wukong_layers { lcb_feature_num: 2 fmb_feature_num: 3 feature_num_mlp {} } }",
        units(dense_mlp=units(), dense_first=True, layers=[units(fm_fields=3, linear_fields=2, rank=16)]),
        {"dense": ["x"]},
    ),
    "masknet": (
        ALL + f"mask_net {{ mask_net_module {{ {MASK} }} }}",
        MASKED | {"output_bias": False},
        ONLY_DEEP,
    ),
    "multi_tower": (
        ALL + group("seq", "i s__i") + f"multi_tower_din {{ towers {{ input: 'all' mlp {{}} }} {DIN} }}",
        units(5, towers={"all": units()}, sequences=ATTENDED),
        {"all": ["u", "i", "x"]},
    ),
    "din": (
        group("seq", "i s__i") + f"multi_tower_din {{ {DIN} }}",
        units(5, sequences=ATTENDED),
        {"deep": []},
    ),
}


@pytest.mark.parametrize("case", RANKING)
def test_a_ranking_model(case, tmp_path):
    model, options, groups = RANKING[case]
    converted = Converted(config(model + LOSS), tmp_path)
    assert converted.job["model"] == {"type": case.split()[0], **options}
    assert groups.items() <= converted.job["feature_groups"].items()
    assert converted.notes == []


@pytest.mark.parametrize(
    ("keys", "options", "left"),
    [
        (
            "dropout_ratio: 0.1 use_bn: true activation: 'Dice'",
            {"dropout": 0.1, "norm": "batch", "activation": "dice", "activation_options": {"eps": 1e-5}},
            [],
        ),
        (
            "dropout_ratio: [0.1, 0] use_ln: true bias: false",
            {"dropout": [0.1, 0], "norm": "layer", "bias": False},
            [],
        ),
        ("activation: ''", {"activation": "none"}, []),
        ("activation: 'torch.nn.ReLU(inplace=True)'", {}, []),
        ("activation: 'nn.PReLU'", {"activation": "prelu", "activation_options": {"num_parameters": 1}}, []),
        (
            "activation: 'nn.LeakyReLU(negative_slope=0.2)'",
            {"activation": "leaky_relu", "activation_options": {"negative_slope": 0.2}},
            [],
        ),
        ("activation: 'nn.ELU(alpha=1/2)'", {"activation": "elu"}, ["activation"]),
        ("activation: 'mine.ReLU' use_bn: true use_ln: true", {"norm": "batch"}, ["activation", "use_ln"]),
    ],
)
def test_an_mlp(keys, options, left, tmp_path):
    converted = Converted(config(ALL + f"dcn_v1 {{ deep {{ hidden_units: [8, 6] {keys} }} }}"), tmp_path)
    assert converted.job["model"] == units(8, 6, type="dcn", cross_layers=3, output_bias=False, **options)
    assert converted.keys(Kind.MODEL) == {f"model_config.dcn_v1.deep.{key}" for key in left}


BIGGER = "feature_configs { id_feature { feature_name: 'f' hash_bucket_size: 20 embedding_dim: 8 } }"


def test_xdeepfm_crosses_wide_tables_of_one_width(tmp_path):
    model = (
        group("wide", "f u", "group_type: WIDE")
        + group("deep", "f u")
        + "xdeepfm { cin { cin_layer_size: 2 } }"
    )
    converted = Converted(config(model + LOSS, extra=BIGGER), tmp_path)
    widths = {feature.name: getattr(feature, "embedding_dim", None) for feature in converted.loaded.features}
    assert [[widths[name] for name in names] for names in converted.job["feature_groups"].values()] == [
        [8, 4],
        [16, 16],
    ]
    assert converted.notes == []


@pytest.mark.parametrize(("keys", "ratio"), [("reduction_ratio: 2", 2), ("", 1)])
def test_a_masks_ratio_overrules_its_aggregation_dim(keys, ratio, tmp_path):
    module = f"n_mask_blocks: 1 mask_block {{ {keys} aggregation_dim: 3 hidden_dim: 4 }}"
    model = Converted(
        config(ALL + f"mask_net {{ mask_net_module {{ {module} }} }}" + LOSS), tmp_path
    ).loaded.model
    assert (model.mask_ratio, model.mask_units) == (ratio, None)


def test_two_towers_may_have_the_same_features(tmp_path):
    both = "multi_tower { towers { input: 'a' mlp {} } towers { input: 'b' mlp {} } }"
    task = rec.create_task(
        Converted(config(group("a", "u") + group("b", "u") + both + LOSS), tmp_path).loaded
    )
    assert task.create_model(task.layout).output.in_features == 2 * 4


def test_encoders_join_their_group(tmp_path):
    encoders = [
        "multi_window_din_encoder { attn_mlp { hidden_units: 3 } windows_len: [1, 4] }",
        "simple_attention { max_seq_length: 2 }",
        "pooling_encoder { input: 'h' pooling_type: 'sum' }",
        "self_attention_encoder {}",
    ]
    more = "sequence_groups { group_name: 'h' feature_names: ['i', 's__i'] }"
    more += "".join(f"sequence_encoders {{ {encoder} }}" for encoder in encoders)
    converted = Converted(config(group("all", "u", more) + "dcn_v1 {}" + LOSS), tmp_path)
    plain, queried = (
        {"history": ["s__i"], "group": "deep"},
        {"history": ["s__i"], "group": "deep", "query": ["i"]},
    )
    assert converted.job["model"]["sequences"] == [
        queried | {"encoder": units(3, type="window_attention", windows=[1, 4])},
        queried | {"encoder": {"type": "simple_attention"}, "max_length": 2},
        plain | {"encoder": {"type": "pooling", "method": "sum"}},
        plain | {"encoder": {"type": "tzrec_self_attention", "attention_dim": 512, "num_heads": 8}},
    ]


@pytest.mark.parametrize(
    ("keys", "loss", "metrics"),
    [
        (
            "losses { binary_focal_loss { gamma: 3 } } metrics { accuracy { threshold: 0.3 top_k: 1 } }",
            {"type": "tzrec_focal", "gamma": 3},
            [{"type": "accuracy", "threshold": 0.3}],
        ),
        (
            "num_class: 3 losses { softmax_cross_entropy { label_smoothing: 0.1 } } metrics { auc {} }"
            "metrics { accuracy { threshold: 0.5 top_k: 2 } }"
            "metrics { multiclass_auc { average: 'weighted' } }",
            {"type": "softmax_cross_entropy", "num_classes": 3, "label_smoothing": 0.1},
            [{"type": "accuracy", "top_k": 2}, {"type": "multiclass_auc", "average": "weighted"}],
        ),
        (
            "num_class: 2 losses { softmax_cross_entropy {} } metrics { auc {} }",
            {"type": "softmax_cross_entropy", "num_classes": 2},
            [{"type": "multiclass_auc", "name": "auc"}],
        ),
        (
            "num_class: 2 losses { jrc_loss { session_name: 'u' } }"
            "metrics { grouped_auc { grouping_key: 'u' } } metrics { grouped_auc { grouping_key: 'i' } }",
            {"type": "jrc", "grouping_key": "uid"},
            [{"type": "grouped_auc", "grouping_key": x, "name": f"grouped_auc_{x}"} for x in ("uid", "iid")],
        ),
        (LOSS + "metrics { auc {} } metrics { auc { thresholds: 9 } }", "binary_cross_entropy", ["auc"]),
        (
            "losses { l2_loss {} } metrics { mean_absolute_error {} } metrics { mean_squared_error {} }",
            "l2",
            ["mae", "mse"],
        ),
    ],
)
def test_losses_and_metrics(keys, loss, metrics, tmp_path):
    converted = Converted(config(ALL + "dcn_v1 {}" + keys), tmp_path)
    assert (converted.job["loss"], converted.job["metrics"]) == (loss, metrics)
    assert converted.keys(Kind.MODEL) == set()


def towers(second=""):
    return f"""
        task_towers {{ tower_name: "a" label_name: "y" mlp {{ hidden_units: 3 }} {LOSS} }}
        task_towers {{ tower_name: "z" label_name: "z" {LOSS} {second} }}
    """


EXPERTS = "expert_mlp { hidden_units: 6 } gate_mlp { hidden_units: 2 } num_expert: 4"
MIXTURE = units(6, num_experts=4, gate=units(2))
LEVEL = """extraction_networks { expert_num_per_task: 2 share_num: 3
    task_expert_net { hidden_units: 6 } share_expert_net { hidden_units: [7, 6] } }"""


@pytest.mark.parametrize(
    ("key", "keys", "model"),
    [
        ("simple_multi_task", "", units(type="shared_bottom")),
        ("mmoe", EXPERTS, MIXTURE | {"type": "mmoe"}),
        ("dbmtl", f"{EXPERTS} mask_net {{ {MASK} }}", units(type="dbmtl", experts=MIXTURE, mask=MASKED)),
        (
            "ple",
            LEVEL,
            {"type": "ple", "levels": [units(6, experts_per_task=2, shared_experts=3, shared=units(7, 6))]},
        ),
        ("pepnet", "epnet_gamma: 3", units(type="pepnet", epnet=None, ppnet=None)),
    ],
)
def test_a_multi_task_model(key, keys, model, tmp_path):
    converted = Converted(config(ALL + f"{key} {{ {keys} {towers()} }}", data="label_fields: 'z'"), tmp_path)
    unrelated = {"loss": "binary_cross_entropy"} | ({"depends_on": []} if key == "dbmtl" else {})
    tasks = [{"name": "a", "label": "y", "tower": units(3)}, {"name": "z", "tower": units()}]
    assert converted.job["model"] == model | {"tasks": [task | unrelated for task in tasks]}
    assert converted.keys(Kind.MODEL) == set()
    assert converted.train().step == 3


@pytest.mark.parametrize(
    ("weights", "ratio"), [("", 1), ("in_task_space_weight: 4 out_task_space_weight: 1", 0.25)]
)
def test_a_task_keeps_its_weights_and_relations(weights, ratio, tmp_path):
    second = f"""weight: 2 sample_weight_name: "w" task_space_indicator_label: "y" {weights}
        relation_tower_names: "a" relation_mlp {{ hidden_units: 2 }} losses {{ l2_loss {{}} }}"""
    converted = Converted(
        config(ALL + f"dbmtl {{ {towers(second)} }}", data="sample_weight_fields: 'w'"), tmp_path
    )
    task = converted.loaded.model.tasks[1]
    assert (task.weight, task.sample_weight, task.space, task.out_of_space_weight) == (2, "w", "y", ratio)
    assert (task.depends_on, task.relation.hidden_units) == (["a"], [2])
    assert [each.type for each in task.loss.losses] == ["binary_cross_entropy", "l2"]
    assert converted.keys(Kind.MODEL) == set()


def test_pepnet_takes_its_domain_as_a_feature(tmp_path):
    keys = """domain_input_name: "uid" task_domain_num: 3 epnet_hidden_unit: 5
        ppnet_hidden_units: [6, 4] ppnet_activation: "nn.GELU" ppnet_gamma: 3"""
    model = group("domain", "u") + group("uia", "u i") + ALL + f"pepnet {{ {keys} {towers()} }}"
    job = Converted(config(model, data="label_fields: ['z', 'uid']"), tmp_path).job
    gates = {"epnet": {"hidden_dim": 5, "gamma": 2}, "ppnet": {"hidden_dim": None, "gamma": 3}}
    assert units(6, 4, activation="gelu", num_domains=3, **gates).items() <= job["model"].items()
    assert job["feature_groups"] == ONLY_DEEP | {
        "domain": ["u"],
        "prior": ["u", "i"],
        "domain_index": ["uid"],
    }
    assert job["features"][-1] == {"name": "uid", "type": "raw", "expression": "user:uid"}
    assert job["data"]["label_fields"] == ["y", "z"]


SIDES = group("a", "u") + group("b", "i x") + "metrics { recall_at_k {} } losses { softmax_cross_entropy {} }"
ITEM = "item_tower { input: 'b' mlp { hidden_units: 6 } } output_dim: 3"


def test_dssm_with_hard_negatives(tmp_path):
    sampler = """hard_negative_sampler_v2 { user_input_path: "/u" item_input_path: "/i" num_sample: 7
        pos_edge_input_path: "/p" hard_neg_edge_input_path: "/h" num_hard_sample: 2 num_eval_sample: 5
        attr_fields: ["iid", "x"] item_id_field: "iid" user_id_field: "uid" }"""
    model = SIDES + f"dssm_v2 {{ user_tower {{ input: 'a' mlp {{ hidden_units: 5 }} }} {ITEM} }}"
    converted = Converted(config(model, data=sampler), tmp_path)
    options = {"user_tower": units(5), "item_tower": units(6), "output_dim": 3, "similarity": "dot"}
    assert converted.job["model"] == {"type": "dssm", "temperature": 1, "output_bias": True, **options}
    assert converted.job["retrieval"] == {
        "item_id_field": "iid",
        "user_id_field": "uid",
        "items": {"uri": "/i", "type": "tsv"},
        "attr_fields": ["iid", "x"],
        "sampler": {
            "type": "hard_unseen_negative",
            "num_sample": 7,
            "power": 0,
            "positive_edges": {"uri": "/p", "type": "tsv"},
            "num_hard_sample": 2,
            "hard_edges": {"uri": "/h", "type": "tsv"},
        },
        "eval_negatives": 5,
        "softmax": "sampled",
        "mask_own_item": False,
        "own_item_features": "row",
        "log_q": False,
    }
    assert converted.keys(Kind.RUNTIME) == {
        "data_config.hard_negative_sampler_v2.user_input_path",
        "data_config.label_fields",
        "model_config.feature_groups",
    }
    assert "sampled_recall@5" in converted.train().metrics


def test_without_a_sampler_the_largest_id_names_the_item(tmp_path):
    model = group("a", "u") + group("b", "x i f") + f"dssm {{ user_tower {{ input: 'a' }} {ITEM} }}"
    converted = Converted(config(model, extra=BIGGER, data="negative_sample_mask_prob: 0.1"), tmp_path)
    assert converted.job["retrieval"]["item_id_field"] == "f"
    assert converted.keys(Kind.RUNTIME) == {
        "data_config.negative_sample_mask_prob",
        "data_config.label_fields",
        "model_config.feature_groups",
    }


def test_mind_with_in_batch_negatives_on_encoded_rows(tmp_path):
    user = "user_tower { input: 'a' history_input: 'h' capsule_config { max_k: 2 high_dim: 4 max_seq_len: 3 }"
    user += """user_mlp { hidden_units: [7, 6, 5] dropout_ratio: [0.1, 0.2, 0.3] use_bn: true use_ln: true }
        hist_seq_mlp { hidden_units: 6 activation: "nn.Tanh" } }"""
    model = SIDES + group("h", "s__i") + f"mind {{ {user} {ITEM} in_batch_negative: true }}"
    converted = Converted(config(model, mode="FG_NONE"), tmp_path)
    mind = converted.loaded.model
    assert (mind.type, mind.history, mind.capsules.max_k) == ("tzrec_mind", ["s__i"], 2)
    assert converted.job["model"]["user_mlp"] == units(7, 6) | {
        "dropout": 0.1,
        "norm": "batch",
        "output_dim": 5,
    }
    assert converted.job["model"]["hist_seq_mlp"] == {"hidden_units": [], "output_dim": 6}
    assert (mind.similarity, mind.temperature) == ("cosine", 1)
    assert converted.job["retrieval"].items() >= {"item_id_field": "i", "softmax": "in_batch"}.items()
    assert "recall@5" in converted.train().metrics


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            ALL + "dc2vr {}",
            r"\d, model_config.dc2vr: rec has no equivalent of the model",
        ),
        (ALL, "names no model"),
        (ALL + "dlrm {} deepfm {}", "dlrm is set too"),
        (ALL + "deepfm {}", "needs the group 'deep'"),
        (ALL + "mask_net { mask_net_module {} }", "mask_net_module.n_mask_blocks: this key is missing"),
    ],
)
def test_a_model_that_cannot_be_converted(model, message, tmp_path):
    with pytest.raises(rec.RecError, match=message):
        Converted(config(model), tmp_path)


def test_a_retrieval_job_leaves_out_the_features_that_no_tower_reads(tmp_path):
    extra = """
        feature_configs { expr_feature { feature_name: "twice" expression: "2*x" variables: "feature:x" } }
        feature_configs { raw_feature { feature_name: "spare" expression: "item:spare" } }"""
    towers = "dssm { user_tower { input: 'user' } item_tower { input: 'item' } output_dim: 4 }"
    converted = Converted(
        config(group("user", "u") + group("item", "i twice") + towers, extra=extra), tmp_path
    )
    assert [feature["name"] for feature in converted.job["features"]] == ["u", "i", "x", "twice"]
    assert any(note.reason.endswith("left out: s__i, spare") for note in converted.notes)
