"""What the features of one batch read: its columns, constants, and each other's outputs."""

from collections.abc import Callable, Collection, Hashable, Mapping
from threading import Lock
from typing import Any, TypeVar

from rec.columns.column import ArrowColumn, Column, shortened
from rec.columns.limits import MAX_VALUES_PER_BATCH, check_size, most_values_in_all
from rec.columns.ragged import Ragged, sum_runs
from rec.columns.rows import RowCells
from rec.columns.text import Mask, Text
from rec.columns.values import Conventions, Values
from rec.errors import RecError
from rec.features.engine.wiring import Source

T = TypeVar("T")


class Workspace:
    """Lives for one batch. The names in `shared` have several readers, and are read and cut only once."""

    def __init__(
        self,
        columns: Mapping[str, ArrowColumn],
        mask: Mask | None,
        shared: Collection[str],
        conventions: Conventions,
    ) -> None:
        self.mask = mask
        self.outputs: dict[str, RowCells] = {}
        """By feature, its finished cells."""
        self.unknown: dict[str, int] = {}
        """See `Generated.unknown`."""
        self._columns = columns
        self._shared = shared
        self._conventions = conventions
        self._results: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, Lock] = {}
        self._sizes: list[int] = []

    def count(self, output: RowCells) -> None:
        """Refuse a batch whose features are each within their limit, but are too much together."""
        self._sizes.append(len(output.cells.values))
        if (values := sum(self._sizes)) > MAX_VALUES_PER_BATCH:
            columns = self._columns.values()
            limit = most_values_in_all(max(map(len, columns)), sum(column.nbytes for column in columns))
            check_size(values, limit, "values, with the features before it,")

    def column(self, name: str) -> Column:
        if name not in self._shared:
            return Column.read(self._columns[name], self._conventions)
        return self._once(name, lambda: Column.read(self._columns[name], self._conventions))

    def read(self, source: Source) -> RowCells:
        if source.name not in self._shared:
            return self._cut(source)
        return self._once(source, lambda: self._cut(source))

    def _once(self, key: Hashable, work: Callable[[], T]) -> T:
        with self._locks.setdefault(key, Lock()):
            if key not in self._results:
                self._results[key] = work()
        result: T = self._results[key]
        return result

    def _cut(self, source: Source) -> RowCells:
        if source.kind == "feature":
            return _cut_output(self.outputs[source.name], source)
        if source.kind == "const":
            column = Column.of_text(Text.of([source.name]))
        elif (array := shortened(self._columns[source.name], source.limit)) is not self._columns[source.name]:
            column = Column.read(array, self._conventions)
        else:
            column = self.column(source.name)
        if source.delimiter:
            return column.sequences(source.delimiter, source.separator, gaps=source.gaps, limit=source.limit)
        return RowCells(column.cells(source.separator, gaps=source.gaps))


def common_rows(counts: Collection[int]) -> int:
    """The rows of a batch whose parts have these many. A single row stands for any number."""
    if len(sizes := set(counts) - {1}) > 1:
        raise RecError(f"its columns have {' and '.join(map(str, sorted(sizes)))} rows")
    return sizes.pop() if sizes else 1


def _cut_output(output: RowCells, source: Source) -> RowCells:
    """Another feature's text is cut like a column's."""
    if not source.delimiter:
        return RowCells(_parts(output.merged(), source.separator).cells(None, gaps=source.gaps))
    if output.items is None:
        items = _parts(output.cells, source.delimiter)
        return items.sequences(source.delimiter, source.separator, gaps=source.gaps).head(source.limit)
    cells, lengths = output.head(source.limit)
    return RowCells(_parts(cells, source.separator).cells(None, gaps=source.gaps), lengths)


def _parts(cells: Ragged[Values], separator: str | None) -> Column:
    text = cells.values
    if separator and isinstance(text, Text) and cells.paired is None and text.may_hold(separator):
        parts, counts = text.split(separator)
        return Column.of_text(parts, sum_runs(counts, cells.lengths))
    return Column(cells.values, None, (cells.lengths,), cells.paired)
