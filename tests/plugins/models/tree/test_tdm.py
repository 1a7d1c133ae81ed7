"""TDM's jobs, in a shop where each user keeps to one shelf."""

import numpy as np
import pyarrow as pa
import pytest
import yaml
from interruptions import assert_same_export, on_call
from plugins.serve.served import serving
from toy import Project, exported_weights

import rec
import rec.testing
from rec.train.trainer import Trainer
from rec_models.tree.task import TreeTask
from rec_models.tree.tree import TREE, Tree

SHELVES, ON_A_SHELF = 16, 4
ITEMS = np.arange(SHELVES * ON_A_SHELF)
ID = {"type": "id", "vocab": {"min_count": 1}, "embedding_name": "item", "embedding_dim": 16}


def visits(count, seed):
    """A user has had three items of a shelf, and takes the fourth."""
    random = np.random.default_rng(seed)
    orders = random.permuted(np.tile(np.arange(ON_A_SHELF), (count, 1)), axis=1)
    items = orders + ON_A_SHELF * random.integers(SHELVES, size=(count, 1))
    histories = [";".join(f"i{item}" for item in row[1:]) for row in items]
    return pa.table({"item": [f"i{item}" for item in items[:, 0]], "history": histories})


def shop_in(folder, rows=1280):
    project = Project(folder)
    project.write("train", visits(rows, 0))
    project.write("eval", visits(100, 1))
    project.write("items", pa.table({"item": [f"i{item}" for item in ITEMS], "shelf": ITEMS // ON_A_SHELF}))
    encoder = {"type": "window_attention", "windows": [3], "hidden_units": [8]}
    project.define(
        data={"train": "train.parquet", "eval": "eval.parquet", "batch_size": 32},
        retrieval={
            "item_id_field": "item",
            "seen_field": "history",
            "exclude_seen": True,
            "items": "items.parquet",
        },
        tree={"branching": 4, "negatives": 3, "beam": 2, "cluster_after": [1, 2]},
        features=[
            {"name": "item", "expression": "item:item", **ID},
            {"name": "history", "expression": "user:history", "sequence_length": 3, **ID},
        ],
        model={
            "type": "tdm",
            "sequences": [{"history": ["history"], "query": ["item"], "encoder": encoder}],
            "hidden_units": [48],
            "norm": "batch",
        },
        metrics=["hit_rate@1"],
        train={
            "num_epochs": 4,
            "report": False,
            "dense_optimizer": {"type": "adam", "lr": 0.01},
            "sparse_optimizer": {"type": "adagrad", "lr": 0.1},
        },
    )
    return project


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    project = shop_in(tmp_path_factory.mktemp("tdm"))
    project.result = project.run()
    project.model = rec.load_model(project.export)
    return project


@pytest.fixture
def small(tmp_path):
    return shop_in(tmp_path, rows=96)


def tree_in(export):
    return Tree.load((export / TREE).read_bytes())


def share_on_their_shelf(tree):
    """The share of the pairs of sibling items that are of one shelf."""
    parents, shelves = tree.parents[: len(ITEMS)], ITEMS // ON_A_SHELF
    are_siblings = (parents[:, None] == parents) & (ITEMS[:, None] != ITEMS)
    return (shelves[:, None] == shelves)[are_siblings].mean()


def test_a_beam_over_a_quarter_of_the_items_finds_the_one_that_the_history_points_to(shop):
    assert shop.result.metrics["hit_rate@1"] > 0.9
    assert shop.result.eval.baselines["popular"]["hit_rate@1"] < 0.1


def test_that_beam_misses_it_if_the_inner_levels_are_not_learned(tmp_path, monkeypatch):
    monkeypatch.setattr("rec_models.tree.sampling._draw_levels", lambda count, *_: [count - 1])
    result = shop_in(tmp_path).run("tree.cluster_after=[]", "data.num_workers=0")
    assert result.metrics["hit_rate@1"] < 0.5


def test_the_first_tree_is_shuffled_or_sorted(small):
    assert share_on_their_shelf(rec.create_task(small.job()).tree) < 0.2
    assert share_on_their_shelf(rec.create_task(small.job("tree.sort_by=[shelf]")).tree) == 1


def test_an_exact_search_ranks_the_scores_that_predict_gives(shop):
    names, history = [f"i{item}" for item in ITEMS], "i0;i1;i2"
    scores = np.asarray(shop.model.predict({"item": names, "history": [history] * len(names)})["score"])
    for options in ({"index": "exact"}, {"probes": 16}):
        found = shop.model.recommend({"history": [history]}, k=12, exclude_seen=False, **options)
        assert found["item"].to_pylist() == [names[item] for item in np.argsort(-scores)[:12]]
        np.testing.assert_allclose(found["score"], np.sort(scores)[::-1][:12], atol=1e-6)


def test_filters_hold_and_lists_are_full(shop):
    def listed(model=shop.model, **options):
        return [int(x[1:]) for x in model.recommend({"history": ["i0;i1;i2"]}, **options)["item"].to_pylist()]

    assert sorted(listed(k=100)) == ITEMS[3:].tolist()
    assert sorted(listed(k=5, where={"shelf": 9})) == [36, 37, 38, 39]
    assert listed(k=2, only=["i1", "i50"]) == [50]
    assert len({item // ON_A_SHELF for item in listed(k=10, cap={"shelf": 1})}) == 10
    assert sorted(listed(shop.model.with_items(pa.table({"item": ["i7", "i9", "new"]})), k=5)) == [7, 9]
    with pytest.raises(rec.RecError, match="has no index 'faiss'"):
        listed(index="faiss")


def test_the_server_gives_the_same_lists_and_scores(shop):
    user = {"history": "i0;i1;i2"}
    with serving(shop.export) as client:
        found = client.scores({"user": user, "k": 3, "exclude": ["i3"]}, "/v1/recommend")
        assert found == shop.model.recommend({"history": [user["history"]]}, k=3, exclude=["i3"]).to_pydict()
        items = [{"item": item} for item in found["item"]]
        assert client.scores({"user": user, "items": items})["score"] == pytest.approx(
            found["score"], abs=1e-6
        )


def test_a_tree_that_is_never_sorted_or_clustered_is_warned_of(small, caplog):
    small.run("train.num_epochs=1", "train.report=true")
    (warning,) = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert "stays in a random order" in warning


def test_several_processes_are_refused(small):
    with pytest.raises(rec.RecError, match="runs in one process"):
        rec.create_task(small.job()).check_machine(rec.World(0, 2))


def test_in_a_blend_only_tdm_takes_the_tree_block(small):
    model = {"type": "blend", "models": ["popular", {"type": "tdm", "hidden_units": [4]}], "weights": [1, 1]}
    small.define(**yaml.safe_load(small.job_file.read_text()) | {"model": model})
    small.run("train.num_epochs=1")
    assert len(tree_in(small.model_dir / "parts/tdm/export").levels) == 3


def test_it_keeps_the_contracts(small):
    rec.testing.check_task(small.job_file, "train.num_epochs=2", "tree.cluster_after=[1]")


def test_a_run_that_dies_before_during_or_after_a_clustering_ends_as_a_whole_one(small, monkeypatch):
    options = ["train.num_epochs=3", "tree.cluster_after=[1,2]", "train.checkpoint.every_steps=1"]
    whole = small.run_in("whole", *options).export_dir

    def die():
        raise InterruptedError

    # Each attempt gets a little further: to a clustering, to its first step, and into the epoch after it.
    for owner, name, count in [
        (TreeTask, "_item_vectors", 1),
        (Trainer, "_end_step", 1),
        (Trainer, "_end_step", 2),
    ]:
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):  # noqa: PT012
            on_call(patch, owner, name, count, die)
            small.run(*options)
    assert_same_export(small.run(*options).export_dir, whole)
    assert tree_in(small.export).parents.tolist() == tree_in(whole).parents.tolist()
    assert tree_in(whole).clustered_after == 2


def test_the_best_weights_are_exported_with_their_own_tree(small):
    rates = ["train.dense_optimizer.lr=1e-9", "train.sparse_optimizer.lr=1e-9"]
    stopping = "train.early_stopping={metric: hit_rate@64, patience: 2}"
    result = small.run(*rates, stopping, "metrics=[hit_rate@64]", "tree.cluster_after=[1]")
    assert (result.step, small.checkpoint_steps()[-1]) == (3, 9)
    assert tree_in(small.export).clustered_after == -1


def test_pretrained_or_warm_vectors_are_clustered_and_a_node_starts_from_the_mean_of_its_items(small):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(SHELVES, 16))[ITEMS // ON_A_SHELF] + random.normal(
        0, 0.01, (len(ITEMS), 16)
    )
    np.save(small.folder / "vectors.npy", np.vstack([np.zeros((2, 16)), vectors]))
    listed = f"[{', '.join(f'i{item}' for item in ITEMS)}]"
    options = ["train.num_steps=1", "train.sparse_optimizer.lr=1e-9"]
    for name in ("item", "history"):
        options += [f"features.{name}.vocab=null", f"features.{name}.vocab_list={listed}"]
    small.run(*options, f"features.item.pretrained={small.folder}/vectors.npy", "tree.cluster_after=[0]")
    tree = tree_in(small.export)
    assert share_on_their_shelf(tree) == 1
    of_parents = exported_weights(small.export)["tables.item"][2 + tree.parents[ITEMS]]
    np.testing.assert_allclose(
        of_parents, vectors.reshape(SHELVES, -1, 16).mean(1).repeat(ON_A_SHELF, 0), atol=1e-5
    )

    warm = small.run_in("warm", *options, f"train.warm_start={small.export}", "seed=1")
    assert share_on_their_shelf(tree_in(warm.export_dir)) == 1


def test_only_rows_with_a_known_item_and_a_label_above_0_become_pairs(small):
    rows = {"item": ["i0", "i1", "new", "i2"], "history": ["i4", "i5", "i6", "i7;i8"]}
    small.write("train", pa.table(rows | {"click": [1, 0, 1, 1], "weight": [1.0, 1.0, 1.0, 3.0]}))
    task = rec.create_task(small.job("data.label_fields=[click]", "data.sample_weight_fields=[weight]"))
    (batch,), (target,) = task.loader("train", shuffle=False), task.create_targets()
    assert target.labels(batch).tolist() == [1, 0, 0, 0] * 6
    assert target.row_weights(batch).tolist() == [1] * 12 + [3] * 12
    assert batch.sparse_features[rec.BASE_DATA_GROUP]["history"].lengths().tolist() == [1] * 12 + [2] * 12


def given(project, edges):
    """The overrides for a tree whose root has the children `left` and `right`, and these further edges."""
    edges = [("root", "left"), ("root", "right"), *edges]
    project.write("edges", pa.table(list(zip(*edges, strict=True)), names=["parent", "child"]))
    project.write("nodes", pa.table({"item": ["root", "left", "right", *(f"i{item}" for item in ITEMS)]}))
    return [
        f"tree={{edges: {project.folder}/edges.parquet}}",
        f"retrieval.items={project.folder}/nodes.parquet",
    ]


HALVES = [("left" if item < 32 else "right", f"i{item}") for item in ITEMS]


def test_a_given_tree_is_kept_and_only_its_leaves_are_recommended(small):
    small.run("tree=null", *given(small, HALVES), "train.num_epochs=2")
    assert tree_in(small.export).parents.tolist() == [64] * 32 + [65] * 32 + [-1, -1]
    found = rec.load_model(small.export).recommend({"history": [""]}, k=100)["item"].to_pylist()
    assert sorted(found) == sorted(f"i{item}" for item in ITEMS)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([*HALVES, ("right", "i0")], "'i0' has 2 parents"),
        (HALVES[1:], "2 nodes have no parent, such as 'i0'"),
        ([*HALVES, ("left", "other")], "'other' is not in retrieval.items"),
        ([*HALVES[2:], ("i0", "i1"), ("i1", "i0")], "form a circle"),
    ],
)
def test_edges_that_are_no_tree_are_refused(small, edges, message):
    with pytest.raises(rec.RecError, match=message):
        small.run("tree=null", *given(small, edges))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tree.negatives=[1,2]", "the tree has 3 levels"),
        ("tree.sort_by=[shelve]", "shelf"),
        ("tree.level_chances=arithmetic", "no effect"),
        ("retrieval.sampler={type: negative, num_sample: 4}", "tdm does not take this"),
        ("retrieval.eval_negatives=5", "tdm does not take this"),
        ("loss={type: softmax_cross_entropy, num_classes: 3}", "labelled 0 or 1"),
        ("model={type: dssm}", "searches no tree"),
    ],
)
def test_a_job_that_cannot_work_is_refused(small, override, message):
    with pytest.raises(rec.RecError, match=message):
        small.run(override)
