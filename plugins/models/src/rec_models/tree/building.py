"""Making a tree: balanced over the items in some order, or from a table of edges."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rec import Catalogue, ReaderConfig, RecError
from rec.task import Int64s, in_column, name_of, read_batches, schema_of
from rec_models.retrieval.item_table import ItemTable
from rec_models.tree.tree import Tree

_ROUNDS_OF_A_SPLIT = 8


def sorted_order(items: ItemTable, columns: Sequence[str], seed: int) -> Int64s:
    """The items by the first value of each column. Ties are shuffled, as a table's order can tell of time."""
    keys = [np.random.default_rng(seed).permutation(len(items))]
    for name in columns[::-1]:
        column, ranks = items.values(name), np.full(len(items), -1)
        of_words = np.asarray(pc.rank(column.words))
        owners, firsts = np.unique(column.items, return_index=True)
        ranks[owners] = of_words[column.codes[firsts]]
        keys.append(ranks)
    return np.lexsort(keys)


def clustered_order(vectors: Tensor, branching: int, seed: int) -> Int64s:
    """The order of the items that gives each node of `balanced_tree` a cluster of near vectors.

    Each node's items are halved until its children are apart. All the halvings of one depth run at once.
    """
    generator, count = torch.Generator().manual_seed(seed), len(vectors)
    order, made, firsts = torch.arange(count), np.array([0, count]), np.arange(count + 1)
    cuts_by_level = []
    for parents in _shape(count, branching)[:0:-1]:
        firsts = firsts[np.searchsorted(parents, np.arange(parents[-1] + 2))]
        cuts_by_level.append(firsts)
    for cuts in cuts_by_level[::-1]:
        while len(made) < len(cuts):
            at = np.searchsorted(cuts, made)
            middles = cuts[(at[:-1] + at[1:]) // 2]
            order = order[_halved(vectors[order], made, middles, generator)]
            made = np.union1d(made, middles)
    return order.numpy()


def _halved(vectors: Tensor, bounds: Int64s, middles: Int64s, generator: torch.Generator) -> Tensor:
    """Reorder each run of vectors by k-means with two clusters, whose sizes are fixed by the run's middle."""
    sizes = torch.from_numpy(np.diff(bounds))
    runs = torch.repeat_interleave(sizes)

    def run_sums(values: Tensor) -> Tensor:
        return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, runs, values)[runs]

    centred = vectors - run_sums(vectors) / sizes[runs].unsqueeze(1)
    is_right = torch.arange(len(runs)) >= torch.from_numpy(middles)[runs]
    direction = torch.randn(len(sizes), vectors.shape[1], generator=generator)[runs]
    # From a random start k-means often gets stuck, so it starts from each run's direction of most variance.
    for _ in range(_ROUNDS_OF_A_SPLIT):
        direction = normalize(run_sums(centred * (centred * direction).sum(1, keepdim=True)))
    for _ in range(_ROUNDS_OF_A_SPLIT):
        order = (centred * direction).sum(1).argsort(stable=True)
        order = order[runs[order].argsort(stable=True)]
        # The vectors are centred, so the sum of one half points from the other half's mean to its own.
        direction = run_sums(centred[order] * is_right.unsqueeze(1))
    return order


def _shape(count: int, branching: int) -> list[Int64s]:
    """For each level from the top, the position of each node's parent. Siblings are side by side."""
    levels: list[Int64s] = []
    while not levels or count > 1:
        above = -(-count // branching)
        levels.append(np.arange(count) * above // count)
        count = above
    return levels[::-1]


def balanced_tree(
    items: pa.Table, order: Int64s, branching: int, numbers: Collection[str], clustered_after: int = -1
) -> Tree:
    """A tree whose leaves, all equally deep, are the items in this order.

    An inner node has the mean of its items in the columns `numbers`, and their commonest value in others.
    """
    count = len(items)
    for name in numbers:
        if pa.types.is_integer(items[name].type):
            items = items.set_column(items.column_names.index(name), name, items[name].cast(pa.float64()))
    tables, parents, nodes = [items], [np.full(count, -1)], order
    groups, first = np.argsort(order), count
    for above in _shape(count, branching)[:0:-1]:
        size, groups = int(above[-1]) + 1, above[groups]
        parents[-1][nodes] = first + above
        columns = [
            _summary(items[name].combine_chunks(), groups, size, name in numbers)
            for name in items.column_names
        ]
        tables.append(pa.table(columns, schema=items.schema))
        parents.append(np.full(size, -1))
        nodes, first = np.arange(size), first + size
    rows = pa.concat_tables(tables).combine_chunks()
    return Tree(rows, np.concatenate(parents), count, clustered_after=clustered_after)


def _summary(column: pa.Array, groups: Int64s, size: int, is_number: bool) -> pa.Array:
    """One value for each group of items. Lists cannot be compared, so they are those of a group's first."""
    if is_number and pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        is_known = ~np.isnan(values)
        counts = np.bincount(groups[is_known], minlength=size)
        means = np.bincount(groups[is_known], values[is_known], size) / counts.clip(min=1)
        return pa.array(means, mask=counts == 0).cast(column.type)
    votes: Any = np.asarray(column.is_valid(), np.int64)
    if not pa.types.is_nested(column.type):
        codes = np.asarray(pc.dictionary_encode(column).indices.fill_null(0), np.int64) + 1
        keys = groups * (len(column) + 1) + codes * votes
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        votes = counts[inverse] * votes
    ranked = np.lexsort([-votes, groups])
    return column.take(ranked[np.searchsorted(groups[ranked], np.arange(size))])


def given_tree(nodes: Catalogue, edges: ReaderConfig) -> Tree:
    """The tree of a table of edges. The nodes without children are its items."""
    origin, (parents, children) = name_of(edges), _read_edges(nodes, edges)
    ids, remedy = nodes.rows[nodes.id_field], "Give each node but the root exactly one parent."
    times = np.bincount(children, minlength=len(nodes))
    if times.max() > 1:
        what = f"the node {ids[int(times.argmax())].as_py()!r} has {times.max()} parents"
        raise RecError(what, where=origin, remedy=remedy)
    if len(roots := np.flatnonzero(times == 0)) != 1:
        examples = "".join(f", such as {each!r}" for each in ids.take(roots[-1:]).to_pylist())
        raise RecError(f"{len(roots):,} nodes have no parent{examples}", where=origin, remedy=remedy)
    above = [int(roots[0])]
    while len(only := children[parents == above[-1]]) == 1 and only[0] in parents:
        above.append(int(only[0]))  # A root's only child tells no items apart, so it is the root.
    is_inner = np.isin(np.arange(len(nodes)), parents)
    kept = np.argsort(is_inner, kind="stable")
    kept = kept[~np.isin(kept, above)]
    renamed, parent_of = np.full(len(nodes), -1), np.full(len(nodes), -1)
    renamed[kept] = np.arange(len(kept))
    parent_of[children] = renamed[parents]
    tree = Tree(nodes.rows.take(kept), parent_of[kept], int((~is_inner).sum()), is_given=True)
    reached = np.unique(np.concatenate([kept[:0], *(level.nodes for level in tree.levels)]))
    if len(reached) < len(kept):
        raise RecError("some edges form a circle", where=origin, remedy="Give the edges of one tree.")
    return tree


def _read_edges(nodes: Catalogue, edges: ReaderConfig) -> list[Int64s]:
    """The parent and the child of each edge, as rows of `nodes`."""
    origin, names = name_of(edges), schema_of(edges, []).names[:2]
    batches = list(read_batches(edges, names)) if len(names) == 2 else []
    if not batches:
        raise RecError("there is no edge", where=origin, remedy="Give a parent and its child in each row.")
    table, ends = pa.Table.from_batches(batches), []
    for name in names:
        with in_column(origin, name):
            ends.append(found := nodes.index.find(table[name]))
            if found.min() < 0:
                what = f"the node {table[name][int(found.argmin())].as_py()!r} is not in retrieval.items"
                raise RecError(what, remedy="List every node there, the inner ones too.")
    return ends
