"""A tree whose leaves are the items, and its file."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from rec.task import Int64s

TREE = "tree.arrow"
"""The name of a tree's file, in a checkpoint and in an export."""

_PARENT = "__parent__"


def ranges(starts: Int64s, lengths: Int64s) -> Int64s:
    """The numbers from each start on, as many as its length, end to end."""
    shifts: Int64s = (starts - lengths.cumsum() + lengths).repeat(lengths)
    return np.arange(len(shifts)) + shifts


@dataclass(frozen=True)
class Level:
    """The nodes at one depth, with siblings side by side."""

    nodes: Int64s
    parents: Int64s
    """The position of each one's parent in the level above."""
    bounds: Int64s
    """The children of the node at position i of the level above are at `bounds[i]` to `bounds[i + 1]`."""

    def __len__(self) -> int:
        return len(self.nodes)


@dataclass(frozen=True)
class Tree:
    """A node is named by its row. The items come first, in the catalogue's order. The root has no row."""

    rows: pa.Table
    """The columns that the items' features read."""
    parents: Int64s
    """Each node's parent, or -1 for a child of the root."""
    item_count: int
    is_given: bool = False
    """Whether it came from a table of edges, so that its inner nodes have ids."""
    clustered_after: int = -1
    """The epoch after which it was clustered, or -1 for a first tree."""

    @property
    def inner_count(self) -> int:
        return len(self.parents) - self.item_count

    @cached_property
    def levels(self) -> list[Level]:
        """From the root's children down. An item that is less deep than others is also in the levels below
        its own, as its own only child, so the last level holds every item."""
        by_parent = np.argsort(self.parents, kind="stable")
        counts = np.bincount(self.parents + 1, minlength=len(self.parents) + 1)
        starts, above, levels = counts.cumsum() - counts, np.array([-1]), []
        while counts[above + 1].any():
            is_item = counts[above + 1] == 0
            sizes = counts[above + 1] + is_item
            parents = np.arange(len(above)).repeat(sizes)
            children = by_parent[ranges(np.where(is_item, 0, starts[above + 1]), sizes)]
            above = np.where(is_item[parents], above[parents], children)
            levels.append(Level(above, parents, np.append(0, sizes.cumsum())))
        return levels

    @cached_property
    def places(self) -> Int64s:
        """Each item's position in the last level."""
        return np.argsort(self.levels[-1].nodes)

    def paths(self, items: Int64s) -> list[Int64s]:
        """For each level, the position of each item's ancestor."""
        paths = [self.places[items]]
        for level in self.levels[:0:-1]:
            paths.append(level.parents[paths[-1]])
        return paths[::-1]

    def dump(self) -> bytes:
        facts = {key: getattr(self, key) for key in ("item_count", "is_given", "clustered_after")}
        table = self.rows.append_column(_PARENT, pa.array(self.parents))
        table, sink = table.replace_schema_metadata({"tree": json.dumps(facts)}), pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write(table)
        return bytes(sink.getvalue())

    @classmethod
    def load(cls, content: bytes) -> Self:
        table = pa.ipc.open_file(content).read_all()
        facts = json.loads(table.schema.metadata[b"tree"])
        return cls(table.drop_columns(_PARENT).replace_schema_metadata(), table[_PARENT].to_numpy(), **facts)
