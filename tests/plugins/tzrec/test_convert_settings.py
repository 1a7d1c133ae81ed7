"""Data, features and training."""

from types import SimpleNamespace

import pytest
from converting import LOSS, Converted, config, group

from rec.train.optimizers import learning_rate
from rec_tzrec.convert.notes import Kind

TYPED = [{"name": "y", "type": "int64"}, "uid"]


@pytest.mark.parametrize(
    ("path", "keys", "source"),
    [
        ("/a/*.parquet,/b/*.parquet", "dataset_type: ParquetDataset", ["/a/*.parquet", "/b/*.parquet"]),
        ("/a", "dataset_type: ParquetDataset", {"uri": "/a", "type": "parquet"}),
        (
            "/a",
            "dataset_type: CsvDataset input_fields { input_name: 'y' input_type: INT64 }"
            "input_fields { input_name: 'uid' }",
            {"uri": "/a", "type": "csv", "delimiter": ",", "with_header": False, "input_fields": TYPED},
        ),
        (
            "/a",
            "dataset_type: 'CsvDataset' input_fields { field_name: 'y' field_type: INT64 }"
            "input_fields { field_name: 'uid' }",
            {"uri": "/a", "type": "csv", "delimiter": ",", "with_header": False, "input_fields": TYPED},
        ),
        ("/a", 'dataset_type: "ParquetDataset"', {"uri": "/a", "type": "parquet"}),
        (
            "odps://p/tables/t/ds=1&ds=2",
            "odps_data_quota_name: 'q' odps_data_compression: 'ZSTD' is_orderby_partition: true",
            {"uri": "odps://p/tables/t/ds=1&ds=2", "quota_name": "q", "compression": "zstd", "ordered": True},
        ),
        (
            "odps://p/tables/t",
            "dataset_type: OdpsDatasetV1",
            {"uri": "odps://p/tables/t", "type": "odps_tunnel"},
        ),
        (
            "kafka://127.0.0.1:1,127.0.0.1:2/t",
            "dataset_type: KafkaDataset input_fields_str: 'y:INT64;uid;'",
            {"uri": "kafka://127.0.0.1:1,127.0.0.1:2/t", "input_fields": TYPED},
        ),
    ],
)
def test_a_source(path, keys, source, tmp_path):
    converted = Converted(config(path=path, data=keys), tmp_path)
    assert converted.job["data"]["train"] == source
    assert converted.notes == []


@pytest.mark.parametrize(
    ("keys", "source"),
    [
        ("", "train.parquet"),
        (
            "dataset_type: CsvDataset delimiter: '|' with_header: true",
            {"uri": "train.csv", "type": "csv", "delimiter": "|", "with_header": True},
        ),
        (
            "dataset_type: OdpsDataset odps_data_quota_name: 'q'",
            {"uri": "odps://PROJECT/tables/TABLE", "quota_name": "q"},
        ),
        (
            "dataset_type: KafkaDataset input_fields_str: 'y:INT64;uid'",
            {"uri": "kafka://BROKER/TOPIC", "input_fields": TYPED},
        ),
    ],
)
def test_a_source_without_a_path_keeps_its_options(keys, source, tmp_path):
    converted = Converted(config(path="", data=keys), tmp_path)
    assert converted.job["data"]["train"] == source
    assert [note.key for note in converted.notes] == ["train_input_path"]


@pytest.mark.parametrize(
    ("keys", "mode"),
    [
        ("", "none"),
        ("fg_encoded: false", "dag"),
        ("fg_encoded: false fg_mode: FG_NONE", "dag"),
        ("fg_encoded: false fg_threads: 0", "normal"),
        ("fg_encoded: true fg_mode: FG_DAG", "none"),
    ],
)
def test_the_mode_is_written_out(keys, mode, tmp_path):
    assert Converted(config().replace("fg_mode: FG_DAG", keys), tmp_path).loaded.data.fg_mode == mode


def test_what_rec_would_refuse_as_idle_is_listed(tmp_path):
    data = "sample_mask_prob: 0.1 label_fields: 'uid' shuffle: true"
    converted = Converted(config(path="kafka://127.0.0.1:1/t", data=data, train="num_epochs: 2"), tmp_path)
    idle = {"data_config.sample_mask_prob", "data_config.label_fields", "train_config.num_epochs"}
    assert (converted.keys(Kind.RUNTIME), converted.keys(Kind.MODEL)) == (idle, {"data_config.shuffle"})


ZCH = """zch { zch_size: 9 lru { decay_exponent: 2 }
    threshold_filtering_func: "lambda x: dynamic_threshold_filter(x, 5.0)" }"""
ADMITTING = {
    "zch_size": 9,
    "policy": "lru",
    "decay_exponent": 2,
    "admission": "dynamic",
    "admission_parameter": 5,
}


@pytest.mark.parametrize(
    ("key", "keys", "options", "left"),
    [
        ("id_feature", f"{ZCH} pooling: 'MEAN'", {"type": "id", "zch": ADMITTING, "pooling": "mean"}, []),
        (
            "id_feature",
            "zch { zch_size: 9 threshold_filtering_func: 'lambda x: exit()' }",
            {"type": "id", "zch": {"zch_size": 9}},
            ["zch.threshold_filtering_func"],
        ),
        (
            "id_feature",
            "dynamicemb { max_capacity: 9 score_strategy: 'LFU' } init_fn: 'nn.init.zeros_'",
            {"type": "id", "zch": {"zch_size": 9}, "init": {"type": "constant", "value": 0}},
            ["dynamicemb"],
        ),
        (
            "id_feature",
            "vocab_list: 'a' default_bucketize_value: 0 trainable: false hash_bucket_size: 0",
            {"type": "id", "vocab_list": ["a"], "default_bucketize_value": 0, "trainable": False},
            [],
        ),
        ("id_feature", "num_buckets: 5 hash_bucket_size: 7", {"type": "id", "hash_bucket_size": 7}, []),
        (
            "id_feature",
            "num_buckets: 5 vocab_list: 'a'",
            {"type": "id", "vocab_list": ["a"]},
            ["num_buckets"],
        ),
        ("id_feature", "vocab_list: ['a', 'b', 'a']", {"type": "id", "vocab_dict": {"a": 4, "b": 3}}, []),
        (
            "id_feature",
            "vocab_list: ['a', 'b', 'b'] default_bucketize_value: 0",
            {"type": "id", "vocab_dict": {"a": 0, "b": 2}, "default_bucketize_value": 0},
            [],
        ),
        (
            "lookup_feature",
            "combiner: 'MEAN' need_key: true",
            {"type": "lookup", "combiner": "mean"},
            ["need_key"],
        ),
        ("match_feature", "show_pkey: true", {"type": "match"}, ["show_pkey"]),
        ("sequence_raw_feature", "value_dim: 2", {"type": "raw", "value_dim": 2, "sequence_delim": ";"}, []),
        (
            "sequence_combo_feature",
            "expression: ['a', 'b'] hash_bucket_size: 5 sequence_length: 3",
            {
                "type": "combo",
                "expression": ["a", "b"],
                "hash_bucket_size": 5,
                "sequence_length": 3,
                "value_dim": 0,
            },
            [],
        ),
        (
            "lookup_feature",
            "map: 'user:m' key: 'item:k' combiner: '' boundaries: [1, 2.5]",
            {"type": "lookup", "map": "user:m", "key": "item:k", "combiner": "", "boundaries": [1, 2.5]},
            [],
        ),
        (
            "match_feature",
            "nested_map: 'm' pkey: 'p' skey: 'ALL' show_skey: true hash_bucket_size: 5",
            {
                "type": "match",
                "nested_map": "m",
                "pkey": "p",
                "skey": "ALL",
                "show_skey": True,
                "hash_bucket_size": 5,
            },
            [],
        ),
        (
            "expr_feature",
            "expression: 'a+1' variables: 'user:a' fill_missing: 0",
            {"type": "expr", "expression": "a+1", "variables": ["user:a"], "fill_missing": 0},
            [],
        ),
        (
            "overlap_feature",
            "query: 'q' title: 't' method: 'is_equal'",
            {"type": "overlap", "query": "q", "title": "t", "method": "is_equal"},
            [],
        ),
        (
            "kv_dot_product",
            "query: 'q' document: 'd'",
            {"type": "kv_dot_product", "query": "q", "document": "d"},
            [],
        ),
        (
            "bool_mask_feature",
            "expression: ['a', 'b'] num_buckets: 5",
            {"type": "bool_mask", "expression": ["a", "b"], "num_buckets": 5},
            [],
        ),
        (
            "sequence_bool_mask_feature",
            "expression: ['a', 'b'] num_buckets: 5 sequence_length: 3",
            {
                "type": "bool_mask",
                "expression": ["a", "b"],
                "num_buckets": 5,
                "sequence_length": 3,
                "value_dim": 0,
            },
            [],
        ),
        (
            "id_feature",
            "num_buckets: 5 sequence_length: 3 sequence_delim: '|'",
            {"type": "id", "num_buckets": 5},
            [],
        ),
        (
            "combine_feature",
            "value_map { key: 'a' value: 0.5 }",
            {"type": "combine", "value_map": {"a": 0.5}},
            [],
        ),
    ],
)
def test_a_feature(key, keys, options, left, tmp_path):
    converted = Converted(
        config(extra=f"feature_configs {{ {key} {{ feature_name: 'f' {keys} }} }}"), tmp_path
    )
    assert converted.job["features"][-1] == {"name": "f", **options}
    listed = converted.keys(Kind.MODEL) | converted.keys(Kind.LEARNING)
    assert listed == {f"feature_configs.{key}.{each}" for each in left}


def test_a_lookups_mlp_is_a_known_key(tmp_path):
    keys = "feature_name: 'f' map: 'user:m' key: 'item:k' embedding_dim: 4 mlp {}"
    converted = Converted(config(extra=f"feature_configs {{ lookup_feature {{ {keys} }} }}"), tmp_path)
    assert converted.loaded.features[-1].number_vector.type == "linear"
    assert converted.notes == []


def test_files_are_found_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("assets", "jobs"):
        (tmp_path / folder).mkdir()
    (tmp_path / "assets/words").write_text("a\nb\n")
    keys = "feature_name: 'f' asset_dir: 'assets' vocab_file: 'words' default_bucketize_value: 1"
    text = config(path="rows/*.parquet", extra=f"feature_configs {{ id_feature {{ {keys} }} }}")
    converted = Converted(text, tmp_path / "jobs")
    assert converted.job["data"]["train"] == "../rows/*.parquet"
    assert converted.loaded.features[-1].vocab_file == str(tmp_path / "assets/words")


@pytest.mark.parametrize(("mode", "group_has"), [("FG_DAG", ["u"]), ("FG_NONE", ["u", "f"])])
def test_a_native_operator_is_needed_only_for_raw_rows(mode, group_has, tmp_path):
    keys = "operator_name: 'EditDistance' normalizer: 'method=minmax,min=0,max=2' num_buckets: 3"
    extra = f"feature_configs {{ custom_feature {{ feature_name: 'f' embedding_dim: 4 {keys} }} }}"
    converted = Converted(config(group("all", "u f") + "dcn_v1 {}" + LOSS, extra=extra, mode=mode), tmp_path)
    assert converted.job["feature_groups"] == {"deep": group_has}
    assert converted.keys(Kind.MODEL) == (set() if "f" in group_has else {"feature_configs.custom_feature"})


@pytest.mark.parametrize(("table", "is_shared"), [("i_emb", True), ("i", False)])
def test_tables_are_shared_as_in_the_config(table, is_shared, tmp_path):
    keys = f"feature_name: 'f' num_buckets: 9 embedding_dim: 4 embedding_name: '{table}'"
    features = Converted(
        config(extra=f"feature_configs {{ id_feature {{ {keys} }} }}"), tmp_path
    ).loaded.features
    assert ((features[1].embedding_name or "i") == features[-1].embedding_name) is is_shared


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("sgd_optimizer { nesterov: true }", {"type": "sgd", "lr": 0.002, "momentum": 0.9, "nesterov": True}),
        ("adagrad_optimizer { lr: 0.1 }", {"type": "adagrad", "lr": 0.1, "eps": 1e-10}),
        ("adamw_optimizer { beta1: 0.8 }", {"type": "adamw", "lr": 0.002, "weight_decay": 0, "beta1": 0.8}),
        ("adadelta_optimizer { rho: 0.5 }", {"type": "adadelta", "lr": 0.002, "rho": 0.5}),
        ("rmsprop_optimizer { weight_decay: 0.1 }", {"type": "rmsprop", "lr": 0.002, "weight_decay": 0.1}),
    ],
)
def test_a_dense_optimizer(keys, options, tmp_path):
    assert Converted(config(dense=keys), tmp_path).job["train"]["dense_optimizer"] == options


@pytest.mark.parametrize(
    ("name", "keys", "options", "kinds"),
    [
        ("sgd", "", {"type": "sgd"}, []),
        ("lamb", "weight_decay: 0.1", {"type": "lamb", "lookup_decay": 0.1}, [Kind.CHECK]),
        ("lars_sgd", "momentum: 0.5", {"type": "lars", "momentum": 0.5}, [Kind.CHECK]),
        ("partial_rowwise_adam", "", {"type": "partial_rowwise_adam"}, [Kind.CHECK]),
        ("adam", "beta1: 0.8", {"type": "lazy_adam", "beta1": 0.8}, []),
        ("adam", "weight_decay: 0.1", {"type": "lazy_adam", "lookup_decay": 0.1}, []),
        ("rmsprop", "weight_decay: 0.1", {"type": "rmsprop", "weight_decay": 0.1}, [Kind.MODEL]),
        (
            "rowwise_adagrad",
            "weight_decay: 0.1 weight_decay_mode: L2",
            {"type": "rowwise_adagrad", "lookup_decay": 0.1},
            [],
        ),
        ("rowwise_adagrad", "weight_decay: 0.1", {"type": "rowwise_adagrad"}, [Kind.RUNTIME]),
        (
            "rowwise_adagrad",
            "weight_decay: 1 weight_decay_mode: DECOUPLE",
            {"type": "rowwise_adagrad"},
            [Kind.MODEL],
        ),
    ],
)
def test_a_sparse_optimizer(name, keys, options, kinds, tmp_path):
    converted = Converted(config(sparse=f"{name}_optimizer {{ {keys} }}"), tmp_path)
    assert converted.job["train"]["sparse_optimizer"] == {"lr": 0.002, **options}
    assert [note.kind for note in converted.notes] == kinds


def test_a_replicated_table_keeps_an_adam_that_can_train_it(tmp_path):
    train = 'global_embedding_constraints { sharding_types: ["data_parallel"] }'
    converted = Converted(config(sparse="adam_optimizer { weight_decay: 0.1 }", train=train), tmp_path)
    assert converted.job["train"]["sparse_optimizer"] == {"type": "adamw", "lr": 0.002, "weight_decay": 0.1}
    assert "train_config.sparse_optimizer.adam_optimizer" in converted.keys(Kind.MODEL)


STEPS = "manual_step_learning_rate { schedule_sizes: [2, 5] learning_rates: [0.5, 0.1]"


@pytest.mark.parametrize(
    ("keys", "lr", "schedule"),
    [
        (
            "exponential_decay_learning_rate { decay_size:9 decay_factor:0.5 warmup_size:2 by_epoch:true }",
            1,
            {
                "type": "exponential",
                "period": 9,
                "factor": 0.5,
                "warmup": 2,
                "warmup_lr": 0,
                "by_epoch": True,
            },
        ),
        (
            "cosine_annealing_learning_rate { T_max: 9 min_learning_rate: 0.1 }",
            1,
            {"type": "cosine", "period": 9, "min_lr": 0.1},
        ),
        (
            "cosine_annealing_warm_restarts_learning_rate { T_0: 9 T_mult: 2 }",
            1,
            {"type": "cosine_restarts", "period": 9, "period_factor": 2},
        ),
        (STEPS + "}", 1, {"type": "manual", "milestones": [3, 6], "rates": [0.5, 0.1]}),
        (
            STEPS + " warmup: true }",
            0.5,
            {"type": "manual", "milestones": [4], "rates": [0.1], "warmup": 2, "warmup_lr": 1},
        ),
    ],
)
def test_a_schedule(keys, lr, schedule, tmp_path):
    train = Converted(config(dense=f"adam_optimizer {{ lr: 1 }} {keys}"), tmp_path).job["train"]
    assert train["dense_optimizer"] == {"type": "adam", "lr": lr, "schedule": schedule}


@pytest.mark.parametrize("by_epoch", [False, True])
@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ("schedule_sizes: [1, 3]", [1, 1, 0.5, 0.5, 0.1, 0.1]),
        ("schedule_sizes: [0, 1]", [1, 0.5, 0.1, 0.1, 0.1, 0.1]),
        ("schedule_sizes: [2, 2]", [1, 1, 1, 0.1, 0.1, 0.1]),
        ("schedule_sizes: [2, 3] warmup: true", [1, 0.75, 0.5, 0.5, 0.1, 0.1]),
    ],
)
def test_a_manual_rate_changes_once_its_size_is_exceeded(keys, rates, by_epoch, tmp_path):
    schedule = f"manual_step_learning_rate {{ {keys} learning_rates: [0.5, 0.1] by_epoch: {by_epoch} }}"
    optimizer = Converted(
        config(dense=f"adam_optimizer {{ lr: 1 }} {schedule}"), tmp_path
    ).loaded.train.dense_optimizer
    states = [SimpleNamespace(epochs_done=time * by_epoch, step=time * (not by_epoch)) for time in range(6)]
    assert [learning_rate(optimizer, state, {}) for state in states] == rates


def test_steps_count_updates_when_gradients_accumulate(tmp_path):
    dense = "adam_optimizer {} cosine_annealing_learning_rate { T_max: 80 warmup_size: 18 }"
    sparse = "sgd_optimizer {} cosine_annealing_learning_rate { T_max: 8 by_epoch: true }"
    keys = "gradient_accumulation_steps: 4 num_steps: 100"
    converted = Converted(config(dense=dense, sparse=sparse, train=keys), tmp_path)
    train = converted.loaded.train
    assert (train.num_steps, train.checkpoint.every_steps) == (25, 250)
    assert (train.dense_optimizer.schedule.period, train.dense_optimizer.schedule.warmup) == (20, 5)
    assert train.sparse_optimizer.schedule.period == 8
    assert converted.keys(Kind.LEARNING) == {"train_config.dense_optimizer.cosine_annealing_learning_rate"}


def test_saving_by_epochs_replaces_saving_by_steps(tmp_path):
    converted = Converted(config(train="save_checkpoints_steps: 50 save_checkpoints_epochs: 2"), tmp_path)
    assert converted.job["train"]["checkpoint"] == {"every_epochs": 2}
    assert converted.keys(Kind.RUNTIME) == {"train_config.save_checkpoints_steps"}


def test_a_users_own_code_is_pointed_to_plugins(tmp_path):
    (note,) = Converted(config(extra="user_define_path: 'mine'"), tmp_path).notes
    assert (note.kind, note.key, "plugins" in note.reason) == (Kind.CHECK, "user_define_path", True)


def test_the_rest_of_training(tmp_path):
    converted = Converted(
        config(
            dense="""adam_optimizer {} ema {}
                part_optimizers { adam_optimizer { lr: 1 } regex_pattern: '.*bias' }""",
            sparse="sgd_optimizer { gradient_clipping: true }",
            train="""num_steps: 4 save_checkpoints_epochs: 3 keep_checkpoint_max: 4 log_step_count_steps: 10
                use_tensorboard: false mixed_precision: "BF16" gradient_accumulation_steps: 2
                grad_clipping { clipping_type: "norm" max_gradient: 7 } cuda_matmul_allow_tf32: true
                global_embedding_constraints { sharding_types: ["table_wise", "row_wise"] }""",
        ),
        tmp_path,
    )
    assert converted.job["train"] == {
        "num_steps": 2,
        "dense_optimizer": {"type": "adam", "lr": 0.002},
        "parameter_groups": [{"pattern": ".*bias", "optimizer": {"type": "adam", "lr": 1}}],
        "ema_decay": 0.999,
        "sparse_optimizer": {"type": "sgd", "lr": 0.002},
        "max_table_gradient": 1,
        "max_gradient_norm": 7,
        "gradient_accumulation_steps": 2,
        "mixed_precision": "bf16",
        "tf32": True,
        "sharding": {"*": ["table_wise", "row_wise"]},
        "checkpoint": {"every_epochs": 3, "keep": 4},
        "log_every_steps": 5,
        "tensorboard": False,
    }
    checks = {"train_config.dense_optimizer.part_optimizers.regex_pattern"}
    assert converted.keys(Kind.CHECK) == checks | {"train_config.global_embedding_constraints.sharding_types"}


@pytest.mark.parametrize(
    ("keys", "interval"),
    [
        ("", {"export_every_steps": 1000}),
        ("dump_interval_steps: 50", {"export_every_steps": 50}),
        ("dump_interval_minutes: 5 output_dir: 'dump'", {"export_every_minutes": 5}),
    ],
)
def test_a_delta_dump_becomes_incremental_exports(keys, interval, tmp_path):
    converted = Converted(config(train=f"delta_embedding_dump_config {{ {keys} }}"), tmp_path)
    assert {key: x for key, x in converted.job["train"].items() if key.startswith("export")} == interval
    assert converted.job["export"] == {"increments": 20}
    assert [note.kind for note in converted.notes] == [Kind.RUNTIME] * ("output_dir" in keys)
