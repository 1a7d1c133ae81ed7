"""Whole tables in the memory of one process, looked up by rec's own kernels and not by TorchRec."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rec.columns.jit import Floats, FloatsOut, Ints
from rec.embedding.cpu_kernels import gather, sum_gradients
from rec.embedding.tables import Block, Table
from rec.errors import RecError
from rec.features.spec import FeatureSpec
from rec.parsing.batch import Batch
from rec.parsing.containers import KeyedLists, Lists

_IDS_PER_THREAD = 8192
"""Fewer ids than this take less time than waking a thread does."""
_LINE = 16
"""The numbers in a cache line."""
_NO_SCALES = np.empty(0, np.float32)


class _Shape(NamedTuple):
    """What neighbouring features must have in common to be looked up into one tensor."""

    dim: int
    outputs: int
    takes_mean: bool = False
    unpooled: str | None = None
    """The name of a feature that is looked up id by id, and so alone."""


@dataclass(frozen=True)
class _Bags:
    """The ids of neighbouring features of one shape, in the form that the kernels take."""

    names: list[str]
    shape: _Shape
    rows: int
    ids: Ints
    bounds: Ints
    scales: Floats

    def bounds_of(self, feature: int) -> Ints:
        return self.bounds[feature * self.rows : (feature + 1) * self.rows + 1]


class _Use(NamedTuple):
    """One feature's look-ups in a table, with the gradients of the tensors that they went into."""

    bags: _Bags
    feature: int
    vectors: Floats
    first_order: Floats

    @property
    def size(self) -> int:
        bounds = self.bags.bounds_of(self.feature)
        return int(bounds[-1] - bounds[0])


class CpuTables(nn.Module):
    """Gives a `Block` for neighbouring bags of one shape, and each sequence's vectors by its name.

    Backward sums the gradients of each row that was looked up, and hands them to `update`, table by table.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        super().__init__()
        self.tables = list(tables)
        self.update: Callable[[Table, Ints, FloatsOut], None]
        """Takes a table, its distinct rows and their gradients. Several threads may call it at once."""
        sizes = [-(-table.rows * table.width // _LINE) * _LINE for table in tables]
        self._memory = aligned_floats(sum(sizes))
        self.weights: dict[str, Tensor] = {}
        """By the table's key. Each has a storage of its own, or saving it would first copy it."""
        self._tables: dict[str, Table] = {}
        self._places: dict[str, tuple[int, int, int]] = {}
        for table, start in zip(tables, accumulate(sizes, initial=0), strict=False):
            own = self._memory[start : start + table.rows * table.width]
            self.weights[table.key] = torch.from_numpy(own.reshape(table.rows, table.width))
            for spec in table.features:
                self._tables[spec.name], self._places[spec.name] = table, (start, table.rows, table.width)
        self._shapes = {spec.name: _shape(table, spec) for table in tables for spec in table.features}
        self._weighted = {spec.name for table in tables for spec in table.features if spec.is_weighted}
        self._trainable = {table.name for table in tables if table.trainable}
        self._threads = ThreadPoolExecutor(thread_name_prefix="rec-tables")

    def forward(self, batch: Batch) -> list[Any]:
        all_bags = [bags for ids in batch.sparse_features.values() for bags in self._bags_of(ids)]
        # Autograd calls backward only for a function that has an input with a gradient.
        anchor = torch.empty(0, requires_grad=bool(self._trainable))
        tensors = _LookUp.apply(anchor, self, all_bags)  # type: ignore[no-untyped-call]
        groups = {name: ids for ids in batch.sparse_features.values() for name in ids.keys()}  # noqa: SIM118
        return [
            {name: Lists(vectors.squeeze(1), lengths=groups[name][name].lengths())}
            if (name := bags.shape.unpooled)
            else Block(bags.names, vectors, first_order)
            for bags, vectors, first_order in zip(all_bags, tensors[::2], tensors[1::2], strict=True)
        ]

    def learns_from(self, bags: _Bags) -> bool:
        return any(self._tables[name].name in self._trainable for name in bags.names)

    def look_up(self, all_bags: Sequence[_Bags]) -> list[Tensor]:
        """For each, its vectors and then its first-order weights."""
        tensors, jobs = [], []
        for bags in all_bags:
            pair = [torch.empty(bags.rows, len(bags.names), n, dtype=torch.float32) for n in bags.shape[:2]]
            tensors += pair
            parts = min(torch.get_num_threads(), -(-len(bags.ids) // _IDS_PER_THREAD)) or 1
            cuts = [bags.rows * part // parts for part in range(parts + 1)]
            arrays = [tensor.numpy().ravel() for tensor in pair]
            jobs += [partial(self._gather, bags, start, stop, *arrays) for start, stop in pairwise(cuts)]
        self._run(jobs, sum(len(bags.ids) for bags in all_bags))
        return tensors

    def learn(self, all_bags: Sequence[_Bags], gradients: Sequence[Tensor]) -> None:
        """Update the tables, given the gradients of what `look_up` gave."""
        uses: dict[str, list[_Use]] = defaultdict(list)
        for index, bags in enumerate(all_bags):
            arrays = [each.contiguous().numpy(force=True).ravel() for each in gradients[2 * index :][:2]]
            for feature, name in enumerate(bags.names):
                if (table := self._tables[name].name) in self._trainable:
                    uses[table].append(_Use(bags, feature, *arrays))
        # The longest jobs go first, so that the threads finish together.
        by_work = sorted(
            uses.values(), key=lambda own: (-sum(use.size for use in own), -self._table_of(own).rows)
        )
        jobs = [partial(self._learn_table, own) for own in by_work]
        self._run(jobs, sum(len(bags.ids) for bags in all_bags))

    def _bags_of(self, keyed: KeyedLists) -> Iterator[_Bags]:
        keys, rows, starts = keyed.keys(), keyed.stride(), keyed.offset_per_key()
        for shape, run in groupby(range(len(keys)), lambda index: self._shapes.get(keys[index])):
            if shape is None:  # The model does not use these.
                continue
            first = (indexes := list(run))[0]
            last, names = indexes[-1] + 1, [keys[index] for index in indexes]
            own = slice(starts[first], starts[last])
            ids = keyed.values().numpy()[own]
            if shape.unpooled:
                yield _Bags(names, shape, len(ids), ids, np.arange(len(ids) + 1), _NO_SCALES)
                continue
            bounds = np.zeros(len(names) * rows + 1, np.int64)
            np.cumsum(keyed.lengths().numpy()[first * rows : last * rows], dtype=np.int64, out=bounds[1:])
            weights = keyed.weights_or_none() if self._weighted.intersection(names) else None
            scales = _NO_SCALES if weights is None else weights.numpy()[own]
            yield _Bags(names, shape, rows, ids, bounds, scales)

    def _gather(self, bags: _Bags, start: int, stop: int, vectors: FloatsOut, first_order: FloatsOut) -> None:
        places = np.array([self._places[name] for name in bags.names], np.int64).ravel()
        dim, outputs = bags.shape[:2]
        faulty = gather(
            self._memory,
            places,
            bags.ids,
            bags.bounds,
            bags.scales,
            dim,
            outputs,
            start,
            stop,
            vectors,
            first_order,
        )
        if faulty >= 0:
            name = bags.names[faulty]
            raise RecError(
                f"an id lies outside its table of {self._tables[name].rows:,} rows",
                where=f"features.{name}",
                remedy="Its feature engine must give ids from 0 to one less than that.",
            )

    def _table_of(self, uses: Sequence[_Use]) -> Table:
        return self._tables[uses[0].bags.names[uses[0].feature]]

    def _learn_table(self, uses: Sequence[_Use]) -> None:
        table = self._table_of(uses)
        if not (most := min(sum(use.size for use in uses), table.rows)):
            return
        slots = np.full(1 << (2 * most).bit_length(), -1, np.int64)
        rows, sums, count = np.empty(most, np.int64), np.empty(most * table.width, np.float32), 0
        for bags, feature, vectors, first_order in uses:
            ids = bags.ids, bags.bounds_of(feature), bags.scales
            layout = feature, len(bags.names), bags.shape.dim, bags.shape.outputs
            count = sum_gradients(*ids, vectors, first_order, *layout, slots, count, rows, sums)
        self.update(table, rows[:count], sums[: count * table.width])

    def _run(self, jobs: Sequence[Callable[[], None]], ids: int) -> None:
        """Do the jobs on as many threads as torch uses. Each thread takes the next job when it is free."""
        waiting = deque(jobs)

        def work() -> None:
            while job := _next_of(waiting):
                job()

        threads = min(torch.get_num_threads(), len(jobs), ids // _IDS_PER_THREAD)
        helpers = [self._threads.submit(work) for _ in range(threads - 1)]
        try:
            work()
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


class _LookUp(torch.autograd.Function):
    """All of a batch's look-ups as one operation, so that a shared table is updated once."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, tables: CpuTables, all_bags: list[_Bags]) -> tuple[Tensor, ...]:
        ctx.tables, ctx.all_bags = tables, all_bags
        tensors = tables.look_up(all_bags)
        ctx.mark_non_differentiable(
            *(each for index, each in enumerate(tensors) if not tables.learns_from(all_bags[index // 2]))
        )
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        ctx.tables.learn(ctx.all_bags, gradients)
        return None, None, None


def aligned_floats(size: int) -> FloatsOut:
    """Unfilled memory that starts a cache line. numpy asks for huge pages, which speeds up look-ups."""
    memory = np.empty(size + _LINE, np.float32)
    start = -memory.ctypes.data // memory.itemsize % _LINE
    return memory[start : start + size]


def _shape(table: Table, spec: FeatureSpec) -> _Shape:
    if spec.is_sequence:
        return _Shape(table.dim, 0, unpooled=spec.name)
    if spec.is_weighted and table.has_sequences:
        # TorchRec gives these id by id, and so `max_table_gradient` clamps each id's gradient.
        return _Shape(table.width, 0, unpooled=spec.name)
    return _Shape(table.dim, table.first_order, bool(spec.embedding and spec.embedding.pooling != "sum"))


def _next_of(jobs: deque[Callable[[], None]]) -> Callable[[], None] | None:
    with suppress(IndexError):
        return jobs.popleft()
    return None
