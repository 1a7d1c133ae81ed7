import copy
import pickle
import shutil
import zlib

import fsspec
import numpy as np
import pytest
import torch
from cluster import run_on_ranks
from toy import JOB, Project, exported_weights, rows

import rec
from rec.checkpoint.checkpoint import Checkpoint
from rec.runtime.world import World

STILL = ("train.sparse_optimizer.lr=1e-12", "train.dense_optimizer.lr=1e-12", "train.num_steps=1")
USER, ITEM, TAGS, PRICE = JOB["features"]
BAND = {"name": "band", "type": "raw", "expression": "price", "boundaries": [0.3, 0.6], "embedding_dim": 4}
FITTED = {"name": "fitted", "type": "id", "expression": "item", "vocab": {}, "embedding_dim": 4}
OWN_ROWS = {"name": "own", "type": "id", "expression": "item", "zch": {"zch_size": 64}, "embedding_dim": 4}
FEATURES = [USER, ITEM, TAGS, PRICE, BAND, FITTED, OWN_ROWS]
WEIGHT = {"name": "weight", "type": "raw"}
FIRST_LAYER = "model.deep.0.0.weight"


def changed(name, **options):
    return [copy.deepcopy(each) | options if each["name"] == name else each for each in FEATURES]


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("yesterday"))
    project.define(features=FEATURES)
    project.run()
    return project


@pytest.fixture(params=["checkpoints/step-000000010", "export"])
def source(request, yesterday):
    return yesterday.model_dir / request.param


def warm(project, source, features=FEATURES, *overrides, **keys):
    project.define(features=features, **keys)
    project.run(f"train.warm_start={source}", *STILL, *overrides)
    return exported_weights(project.export), (project.model_dir / "warm_start.txt").read_text()


def scores(project, **options):
    return rec.load_model(project.export, **options).predict(rows(200, seed=1))["score"].to_numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_old_ids_keep_their_vectors_in_tables_that_grew(project, yesterday, source):
    project.replace("train", "item", [f"new{row % 5}" if row % 2 else f"i{row % 7}" for row in range(640)])
    grown = [USER | {"num_buckets": 50}, ITEM, TAGS | {"vocab_list": list("abcdxy")}, *FEATURES[3:]]
    weights, summary = warm(project, source, grown)
    old = exported_weights(yesterday.export)
    for name, added in {"user": 30, "tags": 2, "fitted": 5, "item": 0}.items():
        then, now = old[f"tables.{name}"], weights[f"tables.{name}"]
        assert len(now) == len(then) + added
        if name == "user":  # The row for ids outside the table stays the last.
            assert_close(now[-1], then[-1])
            then = then[:-1]
        assert_close(now[: len(then)], then)
        assert now[len(then) :, :4].all()
    assert_close(scores(project), scores(yesterday))
    assert "Grown:\n  table user: 21 to 51 rows" in summary
    assert project.checkpoint_steps() == [1]


def test_reordered_and_added_features_leave_the_scores_as_they_were(project, yesterday, source):
    _, summary = warm(project, source, [WEIGHT, *reversed(FEATURES)])
    assert_close(scores(project), scores(yesterday))
    assert "layer deep.0.0: 26 inputs kept, 2 new" in summary


def test_a_group_reordered_in_place_has_its_columns_moved(project, yesterday):
    order = [each["name"] for each in reversed(FEATURES)]
    warm(project, yesterday.model_dir, feature_groups={"deep": order})
    assert_close(scores(project), scores(yesterday))


def test_a_replaced_table_starts_afresh_and_a_removed_one_is_listed(project, yesterday, source):
    features = changed("item", hash_bucket_size=300, embedding_name="item2")[1:]
    weights, summary = warm(project, source, features)
    assert_close(weights[FIRST_LAYER][:, :4], 0)
    assert_close(weights[FIRST_LAYER][:, 4:], exported_weights(yesterday.export)[FIRST_LAYER][:, 8:])
    assert "Fresh:\n  table item2: 300 rows\nLeft behind:\n  table item\n  table user\n" in summary


def test_a_wider_layer_starts_afresh(project, yesterday):
    _, summary = warm(project, yesterday.export, FEATURES, "model.hidden_units=[16]")
    assert "Fresh:\n  layer deep.0.0: its shape changed\n  layer output: its shape changed\n" in summary


@pytest.mark.parametrize(
    ("name", "options", "sizes", "reason"),
    [
        ("item", {"hash_bucket_size": 400}, "200 rows of 4 .* 400 rows of 4", "hash_bucket_size was 200"),
        ("item", {"hash": "farm"}, "200 rows of 4 .* 200 rows of 4", 'hash was "std"'),
        ("user", {"num_buckets": 10}, "21 rows of 4 .* 11 rows of 4", "num_buckets was 20"),
        ("user", {"embedding_dim": 8}, "21 rows of 4 .* 21 rows of 8", "embedding_dim"),
        ("tags", {"vocab_list": list("bacde")}, "6 rows of 4 .* 7 rows of 4", "vocab_list"),
        ("tags", {"default_bucketize_value": 0, "vocab_list": list("abcdefg")}, "6 rows .* 7", "default_b"),
        ("band", {"boundaries": [0.3, 0.7]}, "4 rows of 4 .* 4 rows of 4", "boundaries"),
        ("band", {"expression": "weight", "normalizer": "method=zscore"}, "4 rows .* 4 rows", "normalizer"),
        ("own", {"zch": {"zch_size": 128}}, "64 rows of 4 .* 128 rows of 4", "zch"),
    ],
)
def test_ids_that_changed_their_meaning_are_refused(project, source, name, options, sizes, reason):
    with pytest.raises(rec.RecError, match=f"table '{name}' has {sizes}.*{reason}") as refusal:
        warm(project, source, changed(name, **options), feature_groups={"fm": ["item", "tags"]})
    assert "new embedding_name" in refusal.value.remedy


@pytest.mark.parametrize("inner", ["", "export"])
def test_a_vocabulary_file_may_grow_only_at_its_end(project, inner):
    words = project.folder / "words.txt"
    words.write_text("other\na\nb")
    features = [USER, TAGS | {"vocab_list": None, "vocab_file": str(words), "default_bucketize_value": 0}]
    project.define(features=features)
    project.run_in("first")
    first = project.folder / "first/export"
    words.write_text("other\na\nbc\nb\n")
    with pytest.raises(rec.RecError, match=r"tags\.vocab_file"):
        warm(project, first.parent / inner, features)
    words.write_text("other\na\nb\nc\n")
    weights, _ = warm(project, first.parent / inner, features)
    assert_close(weights["tables.tags"][:3], exported_weights(first)["tables.tags"])


def test_accumulators_come_from_a_checkpoint_on_any_file_system(project, yesterday):
    saved = yesterday.model_dir / "checkpoints"
    remote = f"memory://{project.folder.name}"
    fsspec.filesystem("memory").put(str(saved), remote, recursive=True)
    project.replace("train", "user", [0] * 640)
    _, summary = warm(project, remote, changed("user", num_buckets=30))
    name = "optimizer.sum.tables.user"
    then = Checkpoint.open(str(saved / "step-000000010")).read(name.__eq__)[name]
    now = Checkpoint.open(str(project.model_dir / "checkpoints/step-000000001")).read(name.__eq__)[name]
    assert then[1:20, :5].all()
    assert torch.equal(now[1:20], then[1:20])
    assert not now[20:].any()
    assert "adagrad's accumulators are kept" in summary


def test_a_resumed_run_does_not_need_its_source(project, yesterday):
    source = shutil.copytree(yesterday.export, project.folder / "source")
    warm(project, source)
    shutil.rmtree(source)
    assert project.run(f"train.warm_start={source}", *STILL, "train.num_steps=3").step == 3
    assert_close(scores(project), scores(yesterday))


def test_unusable_sources_are_refused(project, yesterday, source):
    with pytest.raises(rec.RecError, match="no such folder"):
        warm(project, project.folder / "absent")
    with pytest.raises(rec.RecError, match="shares no table and no feature"):
        warm(project, source, [USER | {"name": "visitor"}])
    inside = shutil.copytree(source, project.model_dir / "old")
    with pytest.raises(rec.RecError, match="own model_dir"):
        warm(project, inside)
    damaged = shutil.move(inside, project.folder / "damaged")
    next(path for path in damaged.rglob("*") if path.suffix in (".distcp", ".safetensors")).write_text("?")
    with pytest.raises(rec.RecError, match=r"train.warm_start.*(damaged|differs from what was saved)"):
        warm(project, damaged)


def test_a_checkpoint_cannot_call_functions(project, yesterday):
    source = shutil.copytree(yesterday.model_dir / "checkpoints/step-000000010", project.folder / "source")
    index = pickle.dumps(print)
    (source / ".metadata").write_bytes(index)
    checkpoint = Checkpoint.open(str(source))
    checkpoint.checksums[".metadata"] = f"{len(index)}:{zlib.crc32(index):08x}"
    checkpoint.with_state(checkpoint.state, checkpoint.job, World())
    with pytest.raises(rec.RecError, match=r"names builtins\.print"):
        warm(project, source)


NORMED = """
import torch
from torch import nn
import rec

class Normed(rec.RankModel):
    def __init__(self, config, inputs, outputs):
        super().__init__(config, inputs, outputs)
        width = inputs.width("deep")
        self.norm, self.linear = nn.BatchNorm1d(width, momentum=config.momentum), nn.Linear(width, outputs)
        self.by_place = nn.Parameter(torch.zeros(width))
        self.gate = nn.Linear(width, width)

    class Config(rec.RankModel.Config):
        momentum: float = 0.5

    def predict(self, features):
        flat = features["deep"]
        return self.linear(self.norm(flat)) + (flat * self.gate(flat)) @ self.by_place[:, None]

@rec.hookimpl
def rec_components():
    return {"rec.models": {"normed": Normed}}
"""


def test_statistics_follow_their_columns_and_weights_that_cannot_be_followed_start_afresh(project):
    (project.folder / "normed.py").write_text(NORMED)
    keys = {"plugins": ["normed.py"], "model": {"type": "normed"}}
    project.define(features=[USER, PRICE], **keys)
    project.run_in("first")
    first = project.folder / "first/export"
    weights, summary = warm(project, first, [PRICE, USER], "model.momentum=0", **keys)
    old = exported_weights(first)
    for name in ("norm.running_mean", "norm.running_var", "norm.weight", "linear.weight"):
        assert_close(weights[f"model.{name}"], old[f"model.{name}"].roll(2, -1))
    assert old["model.by_place"][:5].all()
    assert_close(weights["model.by_place"], 0)
    assert "layer gate" in summary.partition("Fresh:\n  layer Normed")[2]


def run_from_each(job_file, sources):
    for index, source in enumerate(sources):
        overrides = [f"model_dir={job_file.parent}/run{index}", f"train.warm_start={source}", *STILL]
        rec.run(rec.load_job(job_file, overrides))


def test_column_wise_shards_on_two_ranks_get_their_parts(project, yesterday):
    train = JOB["train"] | {"sharding": {"user": "column_wise", "item": "data_parallel"}}
    project.define(features=changed("user", num_buckets=50), train=train)
    sources = [yesterday.model_dir, yesterday.export, project.folder / "run0"]
    run_on_ranks(2, run_from_each, project.job_file, sources)
    for index in range(3):
        project.export = project.folder / f"run{index}/export"
        assert "column_wise" in (project.export.parent / "sharding.txt").read_text()
        user = exported_weights(project.export)["tables.user"]
        assert_close(user[[*range(20), 50]], exported_weights(yesterday.export)["tables.user"])
        assert_close(scores(project), scores(yesterday))
