"""Trees, their training pairs and beam search, without a model."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch

import rec
from rec.nn import Jagged
from rec_models.encoders.window_attention import WindowAttention
from rec_models.retrieval.item_table import ItemTable
from rec_models.tree.building import balanced_tree, clustered_order, sorted_order
from rec_models.tree.config import TreeConfig
from rec_models.tree.pairs import Nodes, users_of
from rec_models.tree.sampling import draw_pairs
from rec_models.tree.search import Beam
from rec_models.tree.tree import Tree


def tree_of(count, branching, order=None):
    order = np.random.default_rng(0).permutation(count) if order is None else order
    return balanced_tree(pa.table({"id": np.arange(count)}), order, branching, ())


def lineage(tree, node):
    """A node and its ancestors, from the top."""
    return [] if node < 0 else [*lineage(tree, tree.parents[node]), node]


def items_under(tree):
    under = {}
    for item in range(tree.item_count):
        for node in lineage(tree, item):
            under.setdefault(node, []).append(item)
    return under


@pytest.mark.parametrize(("count", "branching"), [(1, 2), (2, 2), (14, 2), (27, 3), (100, 8)])
def test_a_built_tree_is_balanced(count, branching):
    tree = Tree.load(tree_of(count, branching).dump())
    depth = next(depth for depth in range(1, 9) if branching**depth >= count)
    assert {len(lineage(tree, item)) for item in range(count)} == {depth}
    assert max(Counter(tree.parents).values()) <= branching
    assert len(items_under(tree)) == len(tree.rows)


def test_an_inner_node_has_the_mean_number_and_the_commonest_value_of_its_items():
    items = pa.table(
        {
            "id": list("abcdef"),
            "shelf": ["y", "x", "y", "x", "x", "y"],
            "brand": [None, "p", None, "q", "q", "r"],
            "price": [1, 10, None, 20, 60, 2],
        }
    )
    tree = balanced_tree(items, sorted_order(ItemTable(items), ["shelf"], seed=0), 3, ["price"])
    assert tree.rows.slice(6).drop_columns("id").to_pylist() == [
        {"shelf": "x", "brand": "q", "price": 30},
        {"shelf": "y", "brand": "r", "price": 1.5},
    ]


def test_clustering_finds_clusters_within_clusters():
    random, names = np.random.default_rng(0), np.random.default_rng(1).permutation(64)
    vectors = sum(
        scale * random.normal(size=(64, 16))[names // size] for size, scale in [(16, 30), (4, 5), (1, 0.2)]
    )
    tree = tree_of(64, 4, clustered_order(torch.tensor(vectors).float(), 4, seed=0))
    for items in items_under(tree).values():
        assert len(set(names[items] // len(items))) == 1


def test_a_row_gets_its_ancestors_and_distinct_even_negatives_of_each_level():
    tree, config = tree_of(20, 3), TreeConfig(negatives=[5, 0, 4])
    nodes, labels = draw_pairs(tree, np.full(2000, 7), config, np.random.default_rng(0))
    assert labels.tolist() == [1, 0, 0, 1, 1, 0, 0, 0, 0]  # The first level has only three nodes.
    assert (nodes[:, labels == 1] == lineage(tree, 7)).all()
    assert all(len(set(row)) == len(row) for row in nodes.tolist())
    assert {len(lineage(tree, node)) for node in nodes[:, :3].ravel()} == {1}
    np.testing.assert_allclose(np.delete(np.bincount(nodes[:, 5:].ravel()), 7), 2000 * 4 / 19, rtol=0.15)


@pytest.mark.parametrize(
    ("chances", "shares"), [("uniform", [1, 1, 1]), ("arithmetic", [1, 2, 3]), ("reciprocal", [2, 3, 6])]
)
def test_a_batch_learns_a_share_of_the_inner_levels(chances, shares):
    tree, random = tree_of(16, 2), np.random.default_rng(0)
    config = TreeConfig(negatives=1, level_share=0.34, level_chances=chances)
    drawn = np.vstack([draw_pairs(tree, np.array([3]), config, random)[0] for _ in range(600)])
    assert set(drawn[:, 2]) == {3}
    found = [np.mean(drawn[:, 0] == node) for node in lineage(tree, 3)[:-1]]
    np.testing.assert_allclose(found, np.divide(shares, sum(shares)), atol=0.06)


UNEVEN = Tree(pa.table({"id": range(10)}), np.array([-1, 7, 8, 8, 9, 9, 9, -1, 7, -1]), 7)


@pytest.mark.parametrize("tree", [tree_of(200, 3), UNEVEN])
def test_the_narrowest_beam_is_exact_where_a_node_scores_as_its_best_item(tree):
    random, under, count = np.random.default_rng(0), items_under(tree), tree.item_count
    of_items, allowed = random.random((5, count), np.float32), random.random(count) < 0.8
    of_nodes = np.array([(of_items * allowed)[:, under[node]].max(1) for node in range(len(tree.rows))]).T
    seen, scored = [np.argsort(-of_items[row])[:row] for row in range(5)], []

    def score(rows, nodes):
        scored.extend(nodes)
        return of_nodes[rows, nodes]

    lists = rec.Ragged(np.concatenate(seen), np.arange(5, dtype=np.int32))
    found, _ = Beam.of(tree, 1, allowed).search(score, lists)(np.arange(5), 3)
    for row in range(5):
        best = [item for item in np.argsort(-of_items[row]) if allowed[item] and item not in seen[row]]
        assert found[row].tolist() == [*best, -1, -1, -1][:3]
    assert len(scored) < 5 * 70


def test_pairs_hold_what_parsing_the_repeated_rows_gives():
    ids = {"type": "id", "num_buckets": 9, "embedding_dim": 4}
    parser = rec.DataParser.from_config(
        [
            {"name": "tags", "weighted": True, **ids},
            {"name": "baskets", "sequence_length": 3, "value_dim": 0, **ids},
            {"name": "age", "type": "raw"},
            {"name": "prices", "type": "raw", "sequence_length": 3},
        ]
    )
    rows = pa.table(
        {
            "tags": ["1:0.5\x1d2:2", "", "3:4"],
            "baskets": [[[1, 2], [3]], [[4]], []],
            "age": [1.0, None, 3.0],
            "prices": [[1.0, None], [], [3.0]],
        }
    )
    taken = np.array([2, 0, 0, 1])
    users = users_of(parser.to_batch(parser.parse(rows)))
    found, expected = Nodes(rec.Batch(4), 4, {}).paired(taken, users, taken), parser.parse(rows.take(taken))

    def tensors(batch):
        parts = (
            batch.sparse_features,
            batch.dense_features,
            batch.sequence_dense_features,
            batch.sequence_key_lengths,
        )
        held = [
            x for part in parts for each in part.values() for x in vars(each).values() if torch.is_tensor(x)
        ]
        return held, batch.missing

    torch.testing.assert_close(tensors(found), tensors(parser.to_batch(expected)))


def test_window_attention_averages_weighted_items_in_each_window_and_appends_the_query():
    torch.manual_seed(0)
    encoder = WindowAttention(WindowAttention.Config(type="window_attention", windows=[1, 2]), 2, 3)
    queries, items = torch.randn(3, 2), torch.randn(6, 3)
    for query, own, found in zip(
        queries, items.split([4, 0, 2]), encoder(queries, Jagged(items, torch.tensor([4, 0, 2]))), strict=True
    ):
        query = torch.cat([query, torch.zeros(1)])
        weighted = [
            x * encoder.activation(encoder.linear(encoder.mlp(torch.cat([x, x * query, query])[None])))[0]
            for x in own
        ]
        means = [sum(part, torch.zeros(3)) / max(len(part), 1) for part in (weighted[:1], weighted[1:3])]
        torch.testing.assert_close(found, torch.cat([*means, query]))
