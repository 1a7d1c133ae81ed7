"""Results as HTML, for notebooks. All text is escaped, since a slice's name comes from the data."""

import math
from collections.abc import Mapping
from html import escape
from typing import Any

_ROWS_SHOWN = 20


def metrics_html(heading: str, evaluations: Mapping[str, Any]) -> str:
    """A row for each metric, and a column for each `Evaluation` and for each of its baselines."""
    columns: dict[str, dict[str, float]] = {}
    for name, evaluation in evaluations.items():
        columns[f"{name} ({evaluation.rows:,} rows)"] = evaluation.metrics
        columns |= {f"{name}, {rule} baseline": values for rule, values in evaluation.baselines.items()}
    # Slices come last, so that a long list of them cannot hide an overall metric.
    metrics = sorted(
        {name: None for values in columns.values() for name in values}, key=lambda name: "=" in name
    )
    html = f"<p>{escape(heading)}</p>" + _table(metrics[:_ROWS_SHOWN], columns)
    if more := metrics[_ROWS_SHOWN:]:
        html += f"<details><summary>{len(more):,} more</summary>{_table(more, columns)}</details>"
    notes = [f"{name}: {note}" for name, evaluation in evaluations.items() for note in evaluation.notes]
    html += "".join(f"<p><small>{escape(note)}</small></p>" for note in notes)
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'  # Two dollar signs are not a formula.


def _table(metrics: list[str], columns: Mapping[str, Mapping[str, float]]) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in ["", *columns])
    rows = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(_cell(values.get(name)) for values in columns.values())}</tr>"
        for name in metrics
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>" if metrics else ""


def _cell(value: float | None) -> str:
    return f"<td>{'' if value is None else 'undefined' if math.isnan(value) else f'{value:.4f}'}</td>"
