"""Metrics for each value of a column."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from rec_tools.report.targets import ScoredTarget

_SLICE = re.compile(r"([^/]+)/([^=]+)=(.*)", re.DOTALL)
_MOST_COLUMNS = 4
_MOST_VALUES = 12


@dataclass
class Slices:
    column: str
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """The values by metric, and then by the column's value."""
    rows: dict[str, int] = field(default_factory=dict)
    """How many rows have each value, where that is known."""

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys(value for by_value in self.metrics.values() for value in by_value))


def own_slices(metrics: Mapping[str, float]) -> list[Slices]:
    """The slices that the job asked for, from names such as `auc/country=fr`."""
    columns: dict[str, Slices] = {}
    for name, number in metrics.items():
        if match := _SLICE.fullmatch(name):
            metric, column, value = match.groups()
            columns.setdefault(column, Slices(column)).metrics.setdefault(metric, {})[value] = number
    return list(columns.values())


def sampled_slices(sample: pa.Table, targets: Sequence["ScoredTarget"]) -> list[Slices]:
    """Slices of the sample, by its first few columns that have few values."""
    found = []
    for name, column in zip(sample.column_names, sample.columns, strict=True):
        if pa.types.is_nested(column.type):
            continue
        encoded = pc.dictionary_encode(column.combine_chunks(), null_encoding="encode")
        if not 2 <= len(encoded.dictionary) <= _MOST_VALUES:
            continue
        codes, slices = encoded.indices.fill_null(-1).to_numpy(), Slices(name)
        values = dict(enumerate(encoded.dictionary.to_pylist()))
        for code in sorted(values, key=lambda code: -(codes == code).sum()):
            among, value = codes == code, _shown(values[code])
            slices.rows[value] = int(among.sum())
            for target in targets:
                metric = f"{target.metric_name}_{target.name}" if target.name else target.metric_name
                slices.metrics.setdefault(metric, {})[value] = target.measure(target.scores, among)
        found.append(slices)
        if len(found) == _MOST_COLUMNS:
            break
    return found


def _shown(value: object) -> str:
    """A value as text, in quotes where it could pass for another or would be invisible."""
    if value is None:
        return "null"
    text = str(value)
    is_plain = text.isprintable() and text == text.strip() and text not in ("", "null")
    return text if is_plain and text[0] not in "'\"" else repr(text)
