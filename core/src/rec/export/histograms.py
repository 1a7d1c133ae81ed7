"""Counting a model's inputs and scores into histograms, and the statistics that an export keeps of them."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from rec.columns.column import Column
from rec.columns.hashes import farm_into_buckets
from rec.columns.text import Text, offsets_of
from rec.columns.values import as_text
from rec.errors import RecError
from rec.features.engine.wiring import Sides
from rec.features.item_index import ItemIndex
from rec.io.reader import BaseReader, ReaderConfig
from rec.job.feature_rows import FeatureValues
from rec.loading.dataset import BaseDataset
from rec.runtime.world import World

if TYPE_CHECKING:
    from rec.export.load import ExportedModel

Histogram = NDArray[np.float64]
Lists = dict[str, pa.LargeListArray]
"""By feature, the list of its values in each row."""

USER_COLUMN = re.compile(r"(?i)(user|customer|member|visitor|account|u)_?(id)?")
"""The usual names of a column of user ids."""
SCORES = "scores:"
"""Stands before the name of a column of scores, which a feature may have too."""
_CELLS = 32
_USER_CELLS = 4096
_MOST_USERS = 512
"""How many rows of a table are recommended for, since each costs a search of the catalogue."""
_INITIALS = np.array(
    [code % 32 if chr(code).isalpha() else 27 * (not chr(code).isdigit()) for code in range(256)]
)
"""The cell of each first byte. Digits share one, since the first digit of a counter changes with time."""


class Reference(BaseModel):
    """What one feature, or one column of scores, was like in training."""

    counts: dict[str, list[list[float]]] = {}
    """By kind of histogram, one for each sample. The samples of training rows come first."""
    edges: list[float] | None = None
    """Where numbers are cut into cells."""
    fresh: float = 0
    """The share of unknown values to expect, where no held-out rows show it."""
    exempt: dict[str, str] = {}
    """The signals that are expected to move, each with the reason."""


class Users(BaseModel):
    """How the training rows are spread over users."""

    column: str
    concentration: float = 1 / _USER_CELLS
    """The chance that two rows have the same user."""
    most_rows: float | None = None
    """About how many rows the most active user has."""


class Statistics(BaseModel):
    features: dict[str, Reference]
    users: Users | None = None


class Inputs:
    """Reads what a model is given: the rows of `predict`, or the users of a model that recommends."""

    def __init__(self, model: "ExportedModel") -> None:
        self._model, self._recommends = model, model.item_id_field is not None
        query = model.recommending(1) if self._recommends else model.scoring()
        self.parser = parser = query.parser
        self.plain_columns = [name for name in query.columns if name not in parser.columns]
        """The columns that the model reads without a feature, such as a history."""
        self.columns = [*parser.columns, *self.plain_columns]
        names = {spec.name for spec in parser.specs}
        self.features = {each.config.name: each for each in parser.features if each.config.name in names}
        self.sides = Sides(parser.features, parser.engine.fg_mode)
        self._values = FeatureValues(parser.features, model.job.data)
        self._indexes = {
            name: ItemIndex(ids, parser.conventions)
            for name in self.plain_columns
            if (ids := model.known_ids(name)) is not None
        }

    def reader(self, source: ReaderConfig, columns: Sequence[str]) -> BaseReader:
        """A reader of the features' columns and of `columns`, typed as the model needs them."""
        dataset = source.dataset or BaseDataset
        return dataset(source, self.parser, batch_size=1, keep=columns, world=World()).reader

    def lists(self, rows: pa.Table) -> tuple[Lists, dict[str, RecError]]:
        """The values of each feature that can read these rows, and the error of each that cannot."""
        lists, errors = {}, {}
        try:
            lists = self._values(rows)
        except RecError:
            for name in self.features:
                try:
                    lists |= FeatureValues(self.sides.needed_by([name]), self._model.job.data)(rows)
                except RecError as error:
                    errors[name] = error
        lists = {name: lists[name] for name in self.features if name in lists}
        plain = {name: self._plain(name, rows) for name in self.plain_columns if name in rows.column_names}
        return plain | lists, errors

    def score(self, rows: pa.Table) -> Lists:
        """The model's scores for these rows. There are none if they lack a column that it needs."""
        if not self._recommends:
            return self.score_lists(self._model.predict(rows))
        if not {*self.columns} <= {*rows.column_names}:
            return {}
        spaced = np.linspace(0, len(rows) - 1, min(len(rows), _MOST_USERS)).astype(int)
        return self.score_lists(self._model.recommend(rows.select(self.columns).take(spaced), 1))

    def score_lists(self, results: pa.Table) -> Lists:
        """The scores of several classes are counted together. Of recommendations, each row's first counts."""
        if self._recommends:
            firsts = np.unique(results["row"].to_numpy(), return_index=True)[1]
            results = results.select(["score"]).take(firsts)
        lists = {}
        for name in results.column_names:
            column = results[name].combine_chunks()
            if not pa.types.is_list(column.type):
                column = pa.LargeListArray.from_arrays(np.arange(len(column) + 1), column)
            if pa.types.is_floating(column.type.value_type):
                lists[SCORES + name] = column
        return lists

    def _plain(self, name: str, rows: pa.Table) -> pa.LargeListArray:
        separator = next(iter(self._model.recommend_inputs[name].separators), None)
        cells = Column.read(rows[name], self.parser.conventions).cells(separator)
        if name in self.parser.number_columns:
            cells = cells.to_numbers()
            values = pa.array(np.asarray(cells.values, np.float32))
        else:
            values = as_text(cells.values, self.parser.conventions).to_arrow()
        return pa.LargeListArray.from_arrays(offsets_of(cells.lengths), values)

    def histograms(
        self, name: str, lists: pa.LargeListArray, edges: list[float] | None
    ) -> dict[str, Histogram]:
        """Each row counts once in a histogram, so the values of a long list count little."""
        values, lengths = lists.flatten(), np.asarray(lists.value_lengths())
        weights = np.repeat(1 / np.maximum(lengths, 1), lengths)
        filled = np.count_nonzero(lengths)
        found = {"nulls": np.array([filled, len(lists) - filled], float)}
        if edges is not None:
            cells = np.searchsorted(edges, np.asarray(values))
            return found | {"values": np.bincount(cells, weights, len(edges) + 1).astype(float)}
        if pa.types.is_integer(values.type):
            codes = {"values": np.asarray(values)}
        else:
            text = Text.from_arrow(values)
            # Among very many ids, any hash is spread evenly. A prefix still shows in their spelling.
            codes = {
                "values": text.map(farm_into_buckets, _CELLS),
                "lengths": text.ends - text.starts,
                "initials": _INITIALS[np.append(text.data, np.uint8(0))[text.starts]],
            }
        found |= {kind: np.bincount(each % _CELLS, weights, _CELLS) for kind, each in codes.items()}
        if (unknown := self._unknown(name, values)) is not None:
            found["unknown"] = np.bincount(unknown, weights, 2)
        return {kind: counts.astype(float) for kind, counts in found.items()}

    def _unknown(self, name: str, values: pa.Array) -> NDArray[np.bool_] | None:
        """Which values the model does not know. A hashed feature cannot tell."""
        if name in self._indexes:
            return self._indexes[name].find(values) < 0
        feature = self.features.get(name)
        if not feature or not (bucketizer := feature.bucketizer) or feature.gives_numbers:
            return None
        if not pa.types.is_integer(values.type):
            return None if bucketizer.unknown is None else bucketizer.is_unknown(Text.from_arrow(values))
        if bucketizer.unknown is not None:
            return np.asarray(np.asarray(values) == bucketizer.unknown)
        return None if bucketizer.is_bounded else np.asarray(values).view(np.uint64) >= bucketizer.rows


def rows_by_user(column: pa.ChunkedArray) -> Histogram:
    """How many rows have each hash of a user. Rows without a user are left out."""
    users = as_text(Column.read(column).cells(None).head(1).values, "rec")
    return np.bincount(users.map(farm_into_buckets, _USER_CELLS), minlength=_USER_CELLS).astype(float)


def concentration(by_user: Histogram, rows: float) -> float:
    """The chance that two of the rows have the same hash of a user.

    Rows without a user are taken to come in clumps as large as the others.
    """
    return min(max(float(by_user @ (by_user - 1)), 0) / max(float(by_user.sum()) * (rows - 1), 1), 1)
