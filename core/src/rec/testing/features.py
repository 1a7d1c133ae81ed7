"""What an engine relies on in a type of feature."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rec.columns.ragged import Ragged
from rec.features.engine.base import FeatureData
from rec.features.engine.builtin import BuiltinEngine
from rec.features.graph import build_features
from rec.testing.subject import Fault, configured, require, surviving


def check_feature(
    feature: Mapping[str, Any], columns: pa.Table | Mapping[str, Sequence[Any]], expected: Sequence[Any]
) -> None:
    """Check that a feature turns `columns` into `expected`, in any batch and any Arrow representation.

    Write `feature` as a job would. `expected` has a list for each row, which holds its ids or numbers. For a
    sequence, it holds one such list for each item. For a grouped sequence, give the output of the last
    member. A missing dense number may be written as NaN or as 0.
    """
    table = pa.table(columns).combine_chunks()
    require(table.num_rows > 1, "the sample has fewer than 2 rows", "Check with several rows that differ.")
    operators = build_features([configured("rec.features", feature)])
    for operator in operators:
        vars(operator)["compute"] = partial(_checked_compute, operator.compute)
    engine = BuiltinEngine(None, operators, fg_mode="dag", multival_sep="\x03", training=True, threads=1)

    def generate(rows: pa.Table) -> list[Any]:
        batch = {name: rows[name].combine_chunks() for name in engine.columns}
        return _by_row(engine.run(batch).features[engine.specs[-1].name])

    def compare(trial: str, give: Callable[[], list[Any]], remedy: str) -> None:
        try:
            with surviving(trial, remedy):
                found = give()
        except Fault as fault:
            if remedy not in str(fault):
                fault.add_note(f"This came with {trial}. {remedy}")
            raise
        require(_close(found, expected), f"{trial} gave {found}, not {list(expected)}", remedy)

    compare("the sample", lambda: generate(table), "Mend `compute`, or the expected values.")
    compare(
        "each row alone",
        lambda: [generate(table.slice(row, 1))[0] for row in range(table.num_rows)],
        "A cell's result may depend on that cell only: not on its batch, nor on earlier calls.",
    )
    compare(
        "text with a dictionary",
        lambda: generate(_with_dictionaries(pa.concat_tables([table, table])))[table.num_rows :],
        "A `Text` may hold codes: call `decoded()` before using its `starts` and `ends`.",
    )
    with surviving("a batch of nulls", "Expect inputs with no values, and leave those cells empty."):
        generate(pa.table({field.name: pa.nulls(2, field.type) for field in table.schema}))


def _checked_compute(compute: Callable[..., Any], *inputs: Ragged[Any]) -> Any:
    before = copy.deepcopy(inputs)
    cells = compute(*inputs)
    require(
        all(map(_same, before, inputs)),
        "`compute` changed its input",
        "Other features share those arrays: make new ones.",
    )
    remedy = "Return rec.Ragged(values, lengths), with a length for each cell of the inputs."
    require(isinstance(cells, Ragged), f"`compute` gave a {type(cells).__name__}", remedy)
    count = max(map(len, inputs), default=len(cells))
    require(len(cells) == count, f"`compute` gave {len(cells)} cells for {count}", remedy)
    require(
        cells.lengths.sum() == len(cells.values),
        f"`compute` gave {len(cells.values)} values, and lengths that add up to {cells.lengths.sum()}",
        "Count each cell's values in `lengths`. `Ragged.keep` drops values and keeps the count.",
    )
    require(
        cells.lengths.dtype == np.int32,
        f"`compute` gave lengths of {cells.lengths.dtype}",
        "Give them as int32.",
    )
    return cells


def _same(old: Any, new: Any) -> bool:
    if is_dataclass(old):
        return all(_same(getattr(old, field.name), getattr(new, field.name)) for field in fields(old))
    return bool(old.tobytes() == new.tobytes() if isinstance(old, np.ndarray) else old == new)


def _by_row(data: FeatureData) -> list[Any]:
    rows: list[Any] = data.values.tolist()
    if hasattr(data, "key_lengths"):
        rows = [[value] for value in rows] if data.key_lengths is None else _cut(rows, data.key_lengths)
    return _cut(rows, data.lengths) if hasattr(data, "lengths") else rows


def _cut(values: list[Any], lengths: Any) -> list[Any]:
    return [values[end - length : end] for end, length in zip(lengths.cumsum(), lengths, strict=True)]


def _close(found: Any, expected: Any) -> bool:
    if isinstance(found, list):
        return (
            isinstance(expected, Collection)
            and len(found) == len(expected)
            and all(map(_close, found, expected))
        )
    if isinstance(expected, Collection):
        return False
    if np.isnan(found):
        return bool(expected == 0 or np.isnan(expected))
    return bool(found == expected if isinstance(found, int) else np.isclose(found, expected, atol=1e-6))


def _with_dictionaries(table: pa.Table) -> pa.Table:
    whole = (column.combine_chunks() for column in table.columns)
    columns = [column.dictionary_encode() if column.type == pa.string() else column for column in whole]
    return pa.table(columns, names=table.column_names)
