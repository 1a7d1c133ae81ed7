"""Items whose features are generated once, and then taken by id."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import numpy as np
import pyarrow as pa
import torch

from rec.columns.column import ArrowColumn
from rec.columns.limits import check_size, most_values
from rec.columns.ragged import positions, sum_runs
from rec.columns.text import Int64s, offsets_of
from rec.columns.values import Conventions, Numbers, as_integers
from rec.errors import RecError
from rec.features.engine.wiring import Sides
from rec.features.fitting.fit import Fitted
from rec.features.item_index import ItemIndex, id_keys, id_text
from rec.io.whole_tables import in_one_chunk
from rec.job.prepared import feature_parser
from rec.job.schema import ModelJob
from rec.parsing.parser import DataParser

logger = logging.getLogger(__name__)


class EncodedItems:
    """A table of items whose features are already generated. Get one from `ExportedModel.encode_items`."""

    def __init__(
        self,
        job: ModelJob,
        fitted: Fitted | None,
        parser: DataParser,
        table: pa.Table,
        id_column: str,
        tile: int,
    ) -> None:
        self.id_column = id_column
        self.columns: list[str] = table.column_names
        """The columns that the table supplies, including the id."""
        self.on_unknown: Callable[[int], None] = _warn_of_unknown
        """A callback that gets the number of ids in a call that the table lacks.

        By default it logs a warning.
        """
        table = in_one_chunk(table)
        self._raw = {name: table[name] for name in self.columns}
        self._index = _index_of(table[id_column], id_column, parser.conventions)
        self._parser = parser
        numbers = np.unique(as_integers(id_text(table[id_column], parser.conventions).decoded()))
        self._numbers, self._index_of_numbers = numbers, self._index.find(pa.array(numbers))

        sides = Sides(parser.features, parser.engine.fg_mode)

        def parser_of(names: Collection[str]) -> DataParser | None:
            part = job.model_copy(update={"features": [each.config for each in sides.needed_by(names)]})
            return feature_parser(part, fitted, training=False, input_tile=tile) if names else None

        def is_held(name: str) -> bool:
            return {*sides.columns([name], "item"), *sides.columns([name], "user")} <= {*self.columns}

        held = [spec.name for spec in parser.specs if not spec.is_user and is_held(spec.name)]
        self._others = parser_of([spec.name for spec in parser.specs if spec.name not in held])
        tensors = own.parse(self._raw) if (own := parser_of(held)) else {}
        self._features = [_Feature(name, tensors) for name in held]
        self._out_of_range = +Counter({name: int(tensors.get(f"{name}.out_of_range", 0)) for name in held})

    def __len__(self) -> int:
        return len(self._raw[self.id_column])

    def take(self, ids: ArrowColumn) -> dict[str, ArrowColumn]:
        """The raw columns of these items. For an unknown item, every column except the id is missing."""
        indices = self._find(ids)
        rows = pa.array(indices, mask=indices < 0)
        return {name: raw.take(rows) for name, raw in self._raw.items()} | {self.id_column: ids}

    def _needs(self, parser: DataParser, of_rows: Collection[str], of_user: Collection[str]) -> list[str]:
        """The columns that a caller must give."""
        if parser is not self._parser:
            raise RecError("these items were encoded for another model", remedy="Call encode_items again.")
        for name in self.columns:
            if name in of_user or (name in of_rows and name != self.id_column):
                raise RecError(f"{name!r} comes from the table of items", remedy="Give only each item's id.")
        return [self.id_column, *(name for name in parser.columns if name not in self._raw)]

    def _find(self, ids: ArrowColumn) -> Int64s:
        """Spelling integers out for the index would be a good part of a request's time."""
        if ids.type == pa.int64() and not ids.null_count:
            numbers = ids.to_numpy()
            nearest = np.minimum(self._numbers.searchsorted(numbers), len(self._numbers) - 1)
            if (self._numbers[nearest] == numbers).all():
                return np.asarray(self._index_of_numbers[nearest])
        return self._index.find(ids)

    def _parse(self, given: Mapping[str, ArrowColumn]) -> dict[str, torch.Tensor]:
        """What the model's parser would give for `given` and the columns of its ids."""
        indices = self._find(given[self.id_column])
        if unknown := np.count_nonzero(indices < 0):
            self.on_unknown(int(unknown))
            return self._parser.parse(self.take(given[self.id_column]) | {**given})
        tensors = {}
        if self._others:
            crossed = {
                name: self._raw[name].take(indices) for name in self._others.columns if name in self._raw
            }
            tensors = self._others.parse({**given, **crossed})
        for feature in self._features:
            tensors |= feature.take(indices)
        return tensors


class _Feature:
    """One feature's arrays for every item."""

    def __init__(self, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        def arrays(*parts: str) -> dict[str, Numbers]:
            return {key: tensors[key].numpy() for part in parts if (key := f"{name}.{part}") in tensors}

        # Arrays, and where each item's entries start in them, unless each item has just one.
        self._levels: list[tuple[dict[str, Numbers], Int64s | None]] = []
        counts = None
        for level in (arrays("lengths"), arrays("key_lengths"), arrays("values", "weights")):
            if not level:
                continue
            self._levels.append(
                (level, None if counts is None or (counts == 1).all() else offsets_of(counts))
            )
            if f"{name}.values" not in level:
                (lengths,) = level.values()
                counts = lengths if counts is None else sum_runs(lengths, counts)

    def take(self, indices: Int64s) -> dict[str, torch.Tensor]:
        taken: dict[str, torch.Tensor] = {}
        for arrays, starts in self._levels:
            entries = indices
            if starts is not None:
                counts = starts[indices + 1] - starts[indices]
                check_size(int(counts.sum()), most_values(len(indices)))
                entries = positions(starts[indices], counts.astype(np.int32))
            taken |= {key: torch.from_numpy(array[entries]) for key, array in arrays.items()}
        return taken


def _warn_of_unknown(count: int) -> None:
    logger.warning("%s id(s) are not among the items, so their other columns are missing", f"{count:,}")


def _index_of(ids: ArrowColumn, name: str, conventions: Conventions) -> ItemIndex:
    if not len(ids):
        raise RecError("there are no items", remedy="Give a table with a row for each item.")
    index = ItemIndex(ids, conventions)
    if len(odd := np.flatnonzero(index.find(ids) != np.arange(len(ids)))):
        word = id_keys(ids, conventions)[odd[0]].as_py()
        what = f"the id {ids[odd[0]].as_py()!r} is repeated" if word else "an item has no id"
        raise RecError(what, where=f"column {name!r}", remedy="Give each item one row, and an id.")
    return index
