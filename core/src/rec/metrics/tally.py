"""From the outcomes of every target to an evaluation, in training and for an export."""

from collections.abc import Collection, Sequence
from typing import Protocol

from rec.metrics.evaluator import MetricSet
from rec.plugins.hooks import Evaluation
from rec.runtime.world import World


class Named(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def sample_weight(self) -> str | None: ...
    def qualify(self, name: str) -> str: ...


def evaluation_of(
    measured: Sequence[tuple[Named, MetricSet]],
    world: World,
    *,
    step: int,
    rows: int,
    source: str,
    weight_fields: Collection[str],
    notes: Sequence[str] = (),
) -> Evaluation:
    """Every rank calls this. Notes name the `source`, which has the columns `weight_fields`."""
    values, baselines, notes = dict[str, float](), dict[str, dict[str, float]](), list(notes)
    for target, metrics in measured:
        own_values, own_notes = metrics.compute(world)
        own_notes += _notes_on_weights(target.sample_weight, metrics, source, weight_fields)
        values |= {target.qualify(name): value for name, value in own_values.items()}
        notes += [f"{target.name}: {note}" if target.name else note for note in own_notes]
        for rule, of_rule in metrics.compute_baselines(world).items():
            baselines.setdefault(rule, {}).update({target.qualify(x): of_rule[x] for x in metrics.names})
    return Evaluation(step, rows, values, tuple(notes), baselines)


def _notes_on_weights(
    column: str | None, metrics: MetricSet, source: str, present: Collection[str]
) -> list[str]:
    """Say where rows count once although the target has sample weights."""
    if not column or not metrics.is_weighted:
        return []
    if column not in present:
        return [f"{source} has no weight column {column!r}, so each of its rows counts once"]
    return [
        f"{name}: not weighted by {column!r}, as its measure has no parameter `weights`"
        for name in metrics.unable_to_weigh
    ]
