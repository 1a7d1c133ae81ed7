"""The items that can be recommended, and the contract of a sampler that draws negatives from them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rec.columns.column import ArrowColumn
from rec.columns.text import Int64s
from rec.columns.values import Conventions
from rec.config.base import ComponentConfig
from rec.errors import RecError
from rec.features.item_index import ItemIndex
from rec.io.reader import ReaderConfig
from rec.io.whole_tables import Floats, as_weights, in_column, in_one_chunk, name_of, read_batches


class Catalogue:
    """The table of all items, with a row for each. Other classes refer to an item by its row's index."""

    def __init__(
        self,
        id_field: str,
        rows: pa.Table,
        *,
        counts: Floats | ReaderConfig | None = None,
        weights: ArrowColumn | None = None,
        user_id_field: str | None = None,
        origin: str = "the catalogue",
        conventions: Conventions = "rec",
    ) -> None:
        """`counts` may be the source in which to count. By default, each item counts once."""
        self.id_field = id_field
        self.user_id_field = user_id_field
        self.rows = in_one_chunk(rows)
        self._counts = counts
        self._weights = weights
        self._origin = origin
        with in_column(origin, id_field):
            self.index = ItemIndex(self.rows[id_field], conventions)
            self._check_ids()

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, item_index: Int64s) -> pa.RecordBatch:
        """The rows of these items. An index of -1 gives a row of nulls."""
        indices = pa.array(item_index, pa.int64(), mask=item_index < 0)
        columns = [column.chunk(0).take(indices) for column in self.rows.columns]
        return pa.record_batch(columns, schema=self.rows.schema)

    def dump(self) -> bytes:
        """The rows as an Arrow file of one batch, whose first column is the id."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, self.rows.schema) as writer:
            writer.write(self.rows)
        return bytes(sink.getvalue())

    @cached_property
    def counts(self) -> Floats:
        """Each item's number of rows in `data.train`."""
        if not isinstance(source := self._counts, ReaderConfig):
            return np.ones(len(self)) if source is None else source
        counts = np.zeros(len(self))
        for rows in read_batches(source, [self.id_field]):
            with in_column(name_of(source), self.id_field):
                item_index = self.index.find(rows[self.id_field])
            np.add.at(counts, item_index[item_index >= 0], 1.0)
        return counts

    @cached_property
    def weights(self) -> Floats:
        """The weight by which samplers draw each item: that of the item table, or else `counts`.

        No weight is negative, and at least one is positive.
        """
        if self._weights is None:
            if not self.counts.any():
                remedy = f"Check that {self.id_field!r} holds the same ids in both, or set a weight_field."
                raise RecError("none of these items is in data.train", where=self._origin, remedy=remedy)
            # An item that is never a negative would keep whatever score it starts with.
            return self.counts.clip(min=1)
        try:
            weights = as_weights(self._weights)
        except RecError as error:
            raise error.within(self._origin) from None
        if not weights.any():
            raise RecError(
                "every weight is 0", where=self._origin, remedy="Give some items a weight above 0."
            )
        return weights

    def _check_ids(self) -> None:
        if not len(self):
            raise RecError("there is no item", remedy="Give at least one row with an id.")
        ids = self.rows[self.id_field]
        item_index = self.index.find(ids)
        if (item_index < 0).any():
            raise RecError(
                f"row {item_index.argmin() + 1} has no id", remedy="Fill it in, or remove the row."
            )
        if len(repeats := np.flatnonzero(item_index != np.arange(len(self)))):
            row = int(repeats[0])
            what = f"the id {ids[row].as_py()!r} is in rows {item_index[row] + 1} and {row + 1}"
            raise RecError(what, remedy="Keep one row for each item.")


@dataclass(frozen=True)
class Negatives:
    """What a sampler draws for one batch. Each item is an index into the catalogue."""

    shared: NDArray[np.int64]
    """Negatives for every row. One that is a row's own item is masked by the loss."""
    excluded: NDArray[np.bool_] | None = None
    """[rows, shared]: true where a shared negative must not count as a negative for that row."""
    hard: NDArray[np.int64] | None = None
    """Negatives for one row each."""
    hard_rows: NDArray[np.int64] | None = None
    """The row of each of those, in ascending order."""


class BaseSampler(ABC):
    """The base class of samplers, which draw negative items for a retrieval model.

    A sampler is built before loader workers are forked, and several threads may share it.
    """

    class Config(ComponentConfig):
        """The sampler's options."""

        needs_user: ClassVar[bool] = False
        """Whether the job must have a `retrieval.user_id_field`."""

    def __init__(self, config: Any, catalogue: Catalogue) -> None:
        self.config = config
        self.catalogue = catalogue

    @abstractmethod
    def sample(self, items: NDArray[np.int64], users: pa.Array | None, rng: np.random.Generator) -> Negatives:
        """Draw negatives for rows with these item indices (-1 if unknown) and raw user ids.

        All randomness must come from `rng`.
        """

    @abstractmethod
    def expected_counts(self, items: NDArray[np.int64]) -> NDArray[np.float64]:
        """How many times each of these items is among one batch's shared negatives, on average."""
