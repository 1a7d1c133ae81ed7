"""Opening an export: the contract of its model, and the calls that every model answers in the same way."""

import inspect
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from numpy.typing import NDArray

from rec.columns.column import ArrowColumn
from rec.errors import RecError, suggest
from rec.export.columns import as_rows, names_of, slices_of, to_column
from rec.export.fetch import LocalCopy, fetch, needs_copy
from rec.export.format import STATISTICS, Export, read_job, read_manifest
from rec.export.inputs import InputColumn, inputs_of
from rec.export.items import EncodedItems
from rec.export.measuring import Measuring, ScoreMeasuring
from rec.export.measuring_lists import ListMeasuring
from rec.export.saved_measures import SavedMeasures
from rec.features.fitting.fit import Fitted
from rec.io.file_systems import locate
from rec.io.reader import ReaderConfig
from rec.io.whole_tables import read_table
from rec.job.encoded import require_rows_encoded_alike
from rec.job.schema import ModelJob
from rec.model.target import Target
from rec.model.unknown import UnknownCounts, UnknownWatch, describe_out_of_range
from rec.parsing.batch import Batch
from rec.parsing.parser import DataParser
from rec.plugins.classes import is_own_class
from rec.plugins.registry import Plugins
from rec.runtime.world import World

logger = logging.getLogger(__name__)

Results = tuple[NDArray[Any] | None, pa.RecordBatch]
"""What a `Query` answers: the index of each result's input row, and then the results.

The indices are None if each row has exactly one result.
"""
Answer = Callable[[Batch, Any], Results]

_ROWS_AT_A_TIME = 8192


@dataclass(frozen=True)
class Query:
    """One way in which an export turns input rows into results, such as scoring or recommending.

    Python calls, commands and the server all go through it.
    """

    parser: DataParser
    """Makes the batches. A model without features has `DataParser([])`."""
    schema: pa.Schema
    """The columns of the results."""
    answer: Answer
    """The function that computes the results from a batch and its raw columns by name."""
    columns: Sequence[str] = ()
    """The raw columns that `answer` needs."""
    most_rows: int = 2**31
    """The most rows that `answer` should be given at once."""
    second: Callable[[], Answer | None] = lambda: None
    """Makes another `answer` that can work on a second thread, where that is faster."""


class ExportedModel:
    """A trained model together with its feature generation, as `load_model` returns it.

    Applications call `predict`, `recommend` and `similar`. The author of a task writes a subclass, and
    defines whichever of `scoring`, `recommending`, `neighbouring`, `with_items` and `embedding` the model
    supports. The example scores two items for one user, with the `model` from the example of `load_model`.

    Examples:
        >>> scores = model.predict(pa.table({"item": ["hat", "mug"]}), user={"user": 7})
        >>> hat, mug = scores["score"].to_pylist()
        >>> hat > mug
        True
    """

    schema: pa.Schema = pa.schema([])
    """The columns that `predict` returns."""
    targets: Sequence[Target] = ()
    """What each of those columns predicts, in a model that learns from labels."""
    user_id_field: str | None = None
    """The column of user ids, which `recommend` copies to its results."""
    item_id_field: str | None = None
    """The column of item ids in the results of `recommend`. It is None if the model cannot recommend."""
    item_ids: pa.Array
    """The items that it can recommend."""
    excludes_seen = False
    """Whether `recommend` leaves out a user's seen items unless told otherwise."""
    _copy: LocalCopy | None = None

    def __init__(self, job: ModelJob, export: Export, fitted: Fitted | None = None) -> None:
        self.job = job
        self.step = export.step
        """The training step whose weights it has."""
        self.export_id = export.manifest.export_id
        """A short name for the export's content, which is the same in every copy of it."""
        self.export_time = export.manifest.time
        """When it was exported, as in `2026-01-31T12:00:00Z`. An older export does not say."""
        self.fitted = fitted
        """The vocabularies and statistics of its features."""
        self.on_out_of_range: Callable[[Mapping[str, int]], None] = _warn_of_out_of_range
        """A callback that gets, by feature, the number of ids in a call that were outside their table.

        By default it logs a warning.
        """
        self.on_unknown: Callable[[UnknownCounts], None] = UnknownWatch()
        """A callback that gets, by feature, the numbers of unknown values and of all values in a batch.

        By default it logs a warning the first time that most of a feature's recent values are unknown.
        """
        self.saved_measures = SavedMeasures(job, export)
        """The metrics of its job, and the options with which that job read its evaluation rows."""
        self._create_targets: Callable[[], Sequence[Target]] = list
        self._input_tile, self._statistics = export.input_tile, export.content(STATISTICS)

    def scoring(self) -> Query:
        """The query behind `predict`, whose results have `schema`."""
        raise RecError(f"{self.job.model.type} does not score rows", remedy="Use recommend.")

    def recommending(self, k: int) -> Query:
        """The query behind `recommend`, whose results are `rank`, the item's id and `score`.

        A subclass adds a keyword parameter for each option that it takes, such as `exclude_seen` or `where`.
        Flags and requests reach those of their name. More columns of results may follow `score`.
        """
        raise self._no_catalogue()

    def neighbouring(self, k: int) -> Query:
        """The query behind `similar`, which reads the column `item_id_field`.

        Its results are `similar_to`, `rank`, the neighbour's id and `score`. It may take options too.
        """
        raise RecError(
            f"{self.job.model.type} does not know which items are alike",
            remedy="Train a model such as item_knn, ease or dssm.",
        )

    def with_items(self, rows: pa.Table) -> "ExportedModel":
        """Return a model that recommends from a fresh table of items, and shares this model's weights."""
        if self.item_id_field is None:
            raise self._no_catalogue()
        raise RecError(f"{self.job.model.type} recommends without a table of items")

    def embedding(self, side: Literal["user", "item"]) -> Query:
        """The query behind `rec vectors`, for rows of users or of items."""
        raise self._no_vectors()

    def measuring(self, metrics: Sequence[Any] | None = None) -> Measuring:
        """Prepare to measure the model on labelled rows. `metrics` replaces the metrics of its job."""
        if not self.targets and self.item_id_field:
            return ListMeasuring(self, metrics)
        targets = self.targets or self._create_targets()
        if not targets or len(targets) != len(self.schema):
            raise RecError(
                f"the export of {self.job.model.type} does not say what it is measured on",
                remedy="Its class must set `targets`, one for each score, or define `measuring`.",
            )
        return ScoreMeasuring(self, targets, metrics)

    def item_vectors(self) -> NDArray[Any]:
        """[items, dim]: the vector of each of `item_ids`."""
        raise self._no_vectors()

    def count_unknown(self, batch: Batch) -> UnknownCounts:
        """By feature, how many of a batch's values the model does not know, and how many there are in all."""
        return {}

    def known_ids(self, column: str) -> pa.Array | None:
        """The known ids of a column that `recommend` reads without a feature, if the model can tell."""
        return None

    @property
    def parser(self) -> DataParser:
        """The parser of the rows that `predict` takes."""
        return self.scoring().parser

    @cached_property
    def inputs(self) -> dict[str, InputColumn]:
        """The columns that `predict` reads, by name."""
        return inputs_of(self.parser) if self.schema.names else {}

    @property
    def recommend_inputs(self) -> dict[str, InputColumn]:
        """The columns that `recommend` reads, that of seen items among them."""
        query = self.recommending(1)
        return {name: InputColumn(name, "user", "values", ()) for name in query.columns} | inputs_of(
            query.parser
        )

    def encode_items(self, rows: Any, id_column: str) -> EncodedItems:
        """Generate the features of a table of items once, for `predict`. The user's columns are left out."""
        rows = as_rows(rows)
        if id_column not in (names := names_of(rows)):
            remedy = suggest(id_column, map(str, names))
            raise RecError(f"the items have no column {id_column!r}", remedy=remedy)
        own = [name for name in names if name in self.inputs and self.inputs[name].side == "item"]
        table = pa.table({name: to_column(name, rows[name]) for name in [id_column, *own]})
        items = EncodedItems(self.job, self.fitted, self.parser, table, id_column, self._input_tile)
        if items._out_of_range:
            self.on_out_of_range(items._out_of_range)
        return items

    def predict(
        self, rows: Any, *, user: Mapping[str, Any] | None = None, items: EncodedItems | None = None
    ) -> pa.Table:
        """Score each row of an Arrow table or a DataFrame of raw columns, and keep the rows' order.

        `user` gives, by column, the values that all the rows share. Their features are computed once. With
        `items`, a row needs only its item's id, and the item's other columns come from that table. For an
        unknown id they count as missing.
        """
        query = self.scoring()
        parts = self._batches(query, as_rows(rows), user, (), items)
        return pa.Table.from_batches([query.answer(*part)[1] for part in parts], query.schema)

    def score(self, batch: Batch) -> pa.RecordBatch:
        """Scores for a batch that `self.parser` made."""
        return self.scoring().answer(batch, batch.kept_columns)[1]

    def recommend(self, rows: Any, k: int = 10, **options: Any) -> pa.Table:
        """Return the best `k` items for each row of users' raw columns, as `rec recommend` does.

        The result has the columns `row` (counted from 0), the user's id if it was given, `rank`, the item's
        id and `score`. The options depend on the model. They include `exclude_seen`, `only`, `exclude`,
        `where` and `cap`.
        """
        rows, query = as_rows(rows), recommendation_query(self, k, options)
        return self._lists(query, rows, [name for name in names_of(rows) if name == self.user_id_field])

    def similar(self, items: Any, k: int = 10, **options: Any) -> pa.Table:
        """Return the `k` items that are most similar to each given item.

        Give one id, a list of ids, or a table that has a column of ids.

        The columns are `row`, `similar_to`, `rank`, the item's id and `score`. An unknown id has no rows.
        """
        query, rows = similarity_query(self, k, options), items
        if isinstance(items, str | Integral | float):
            items = [items]
        if getattr(items, "ndim", 0) == 1 or isinstance(items, Sequence | pa.Array | pa.ChunkedArray):
            rows = {self.item_id_field: list(items) if isinstance(items, Sequence) else items}
        return self._lists(query, as_rows(rows), [])

    def _lists(self, query: Query, rows: Any, kept: Sequence[str]) -> pa.Table:
        found, start = [], 0
        for batch, columns in self._batches(query, rows, None, kept):
            owners, best = query.answer(batch, columns)
            assert owners is not None
            own = [owners + start, *(columns[name].take(owners) for name in kept), *best.columns]
            found.append(pa.table(own, ["row", *kept, *best.schema.names]))
            start += batch.size
        if not found:
            ids = [(name, pa.table({name: rows[name]})[name].type) for name in kept]
            return pa.schema([("row", pa.int64()), *ids, *query.schema]).empty_table()
        return pa.concat_tables(found)

    def _batches(
        self,
        query: Query,
        rows: Any,
        user: Mapping[str, Any] | None,
        kept: Sequence[str],
        items: EncodedItems | None = None,
    ) -> Iterator[tuple[Batch, dict[str, ArrowColumn]]]:
        parser, mode, out_of_range = query.parser, self.job.data.fg_mode, Counter[str]()
        require_rows_encoded_alike(self.job, self.fitted, rows, parser.columns)
        read = parser.columns if items is None else items._needs(parser, names_of(rows), user or {})
        hint = f"This export reads fg_mode {mode}. For raw rows, export with data.fg_mode=dag."
        hint = hint if mode in ("none", "bucketize") else ""
        size = min(query.most_rows, _ROWS_AT_A_TIME)
        for columns in slices_of(rows, user, [*read, *kept, *query.columns], size, hint):
            batch = parser.to_batch(parser.parse(columns) if items is None else items._parse(columns))
            batch.size = batch.size or max(map(len, columns.values()))  # Without features, it has no tensors.
            out_of_range.update(batch.out_of_range)
            self.on_unknown(self.count_unknown(batch))
            yield batch, columns
        if out_of_range:
            self.on_out_of_range(out_of_range)

    def _no_catalogue(self) -> RecError:
        return RecError(
            f"{self.job.model.type} is a ranking model, so its export has no catalogue and no vectors",
            remedy="Score pairs with predict, or train a retrieval model such as dssm or sasrec.",
        )

    def _no_vectors(self) -> RecError:
        if self.item_id_field is None:
            return self._no_catalogue()
        return RecError(
            f"{self.job.model.type} has no vectors", remedy="Train a model such as dssm or sasrec."
        )


def recommendation_query(model: ExportedModel, k: Any, options: Mapping[str, Any]) -> Query:
    """The model's `recommending`, after the checks that every model needs. An option of None is unset."""
    return _list_query(model, model.recommending, k, options)


def similarity_query(model: ExportedModel, k: Any, options: Mapping[str, Any]) -> Query:
    """The model's `neighbouring`, after the same checks."""
    return _list_query(model, model.neighbouring, k, options)


def _list_query(
    model: ExportedModel, make: Callable[..., Query], k: Any, options: Mapping[str, Any]
) -> Query:
    if model.item_id_field is None:
        raise model._no_catalogue()
    if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
        raise RecError(f"k must be a whole number above 0, not {k!r}")
    given = {name: value for name, value in options.items() if value is not None}
    known = inspect.signature(make).parameters.keys() - {"k"}
    for name in sorted(given.keys() - known):
        make(int(k))  # A model that has no such lists at all says so.
        raise RecError(
            f"{model.job.model.type} recommends without the option {name}", remedy=suggest(name, known)
        )
    return make(int(k), **given)


def read_items(model: ExportedModel, source: ReaderConfig, id_column: str | None = None) -> pa.Table:
    """Read a whole table of items, for the model's `with_items` or `encode_items`."""
    own = {name: column for name, column in model.inputs.items() if column.side == "item"}
    id_column = id_column or model.item_id_field
    numbers = {name for name, column in own.items() if column.kind == "number"} - {id_column}
    return read_table(source, [*filter(None, [id_column]), *own], numbers)


def _warn_of_out_of_range(counts: Mapping[str, int]) -> None:
    for note in describe_out_of_range(counts):
        logger.warning("%s", note)


def load_model(
    path: str | os.PathLike[str],
    *,
    trust_plugins: bool = False,
    input_tile: Literal[2, 3] = 3,
    copy: bool = False,
) -> ExportedModel:
    """Open an export from a folder or an fsspec URI.

    The Python files that an export carries are run only with `trust_plugins`. `input_tile` says whether the
    ids of one user are looked up once (3) or again for each item (2).

    Tables are mapped into memory, so a later write to the folder changes the loaded model. Set `copy` to
    prevent that. A remote or published export is always copied. The example opens the export that the example
    of `run` wrote.

    Examples:
        >>> model = rec.load_model("runs/first/export")
        >>> sorted(model.inputs)
        ['item', 'user']
    """
    uri = os.fspath(path)
    if not (copy or needs_copy(uri)):
        folder = Path(locate(uri)[1])
        return _open(Export(folder, read_manifest(folder), input_tile), trust_plugins)
    local = fetch(uri, World())
    return open_copy(local, Export(local.folder, local.manifest, input_tile), trust_plugins)


@contextmanager
def loaded_on_ranks(uri: str, *, trust_plugins: bool) -> Iterator[ExportedModel]:
    """`load_model` for a command, whose ranks share one download on each machine."""
    if not needs_copy(uri):
        yield load_model(uri, trust_plugins=trust_plugins)
        return
    from rec.runtime.ranks import joined_world

    with joined_world() as world:
        local = fetch(uri, world)
    try:
        yield open_copy(local, Export(local.folder, local.manifest), trust_plugins)
    finally:
        local.close()


def open_copy(local: LocalCopy, export: Export, trust_plugins: bool) -> ExportedModel:
    """The model of a private copy, which lasts as long as the model does."""
    with local.opening():
        model = _open(export, trust_plugins)
    model._copy = local
    return model


def _open(export: Export, trust_plugins: bool) -> ExportedModel:
    folder, manifest = export.folder, export.manifest
    if not (trust_plugins or all(is_own_class(folder / file) for file in manifest.plugins)):
        raise RecError(
            f"the model needs code that came with the export: {', '.join(manifest.plugins)}",
            where=str(folder),
            remedy="If you trust it, pass --trust-plugins, or trust_plugins=True in Python.",
        )
    plugins = Plugins([str(folder / file) for file in manifest.plugins])
    job = read_job(folder, manifest, plugins)
    task = job.task_class(job)
    task.restore(export.content)
    model = task.open(export)
    model._create_targets = getattr(task, "create_targets", list)
    return model
