"""Fits vocabularies, boundaries and normalizers on the training data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from rec.config.base import ComponentConfig
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.bucketizers import UnfittedBoundaries
from rec.features.config import Conventions
from rec.features.engine.builtin import BuiltinEngine
from rec.features.engine.wiring import Wiring
from rec.features.fitted import (
    Fitted,
    apply_fitted,
    check_suits,
    dump_fitted,
    load_fitted,
    needs_fitting,
    words_of,
)
from rec.features.fitting.learners import Learner, NumberLearner, WordLearner, vocab_of
from rec.features.graph import build_features

__all__ = ["Fitted", "apply_fitted", "dump_fitted", "fit", "load_fitted", "needs_fitting", "words_of"]

Read = Callable[[list[str]], Iterable[pa.RecordBatch]]


def fit(
    configs: Sequence[ComponentConfig],
    read: Read,
    *,
    fg_mode: str,
    conventions: Conventions = "rec",
    previous: Fitted | None = None,
) -> Fitted:
    """Learn what the features need from `read(column_names)`, the training data.

    It takes one pass, and one more wherever a fitted feature reads another. Words in `previous` keep
    their ids and new words follow them. Its boundaries and constants stay as they are.
    """
    features = build_features(configs, None, conventions)
    previous = {name: state for name, state in (previous or {}).items() if not state.is_default_scaling}
    wiring = Wiring(features, fg_mode)
    unfitted = {feature.config.name: feature for feature in features if feature.unfitted_parts}
    fitted: Fitted = {}
    for name, feature in unfitted.items():
        is_hidden = fg_mode == "none" or name not in wiring.sources
        if name in previous:
            try:
                check_suits(feature, previous[name])
            except RecError as error:
                raise error.within(f"feature {name!r}") from None
            if is_hidden:
                fitted[name] = previous[name]
        elif is_hidden:
            raise RecError(
                f"fg_mode {fg_mode} never sees its raw values, so it cannot be fitted",
                where=f"feature {name!r}",
                remedy="Give its vocabulary, boundaries or constants in full, or use fg_mode dag.",
            )

    visible = [feature for feature in features if feature.config.name not in fitted]
    waiting = _learners(visible, previous, normalize=fg_mode != "bucketize")
    while waiting:
        ready = _ready(waiting, wiring)
        if watchers := {name: learner for learner in ready for name in learner.watched}:
            _watch(build_features(configs, fitted, conventions), watchers, read, fg_mode)
        for learner in ready:
            fitted |= learner.finish()
            waiting.remove(learner)
    return {name: fitted[name] for name in unfitted}


def _ready(waiting: list[Learner], wiring: Wiring) -> list[Learner]:
    """The learners whose features read no unfitted feature, directly or through others."""
    pending = {name for learner in waiting for name in learner.features}

    def is_blocked(name: str) -> bool:
        *earlier, _ = wiring.stages([name])
        return any(pending.intersection(stage) for stage in earlier)

    if ready := [learner for learner in waiting if not any(map(is_blocked, learner.watched))]:
        return ready
    raise RecError(
        "it cannot be fitted, because a feature depends on another whose table it shares",
        where=waiting[0].where,
        remedy="Give them tables of their own, or have both read a stub with no bucketizer.",
    )


def _watch(features: list[BaseFeature], watchers: dict[str, Learner], read: Read, fg_mode: str) -> None:
    engine = BuiltinEngine(None, features, fg_mode=fg_mode, multival_sep="\x03", training=True, threads=1)
    # Even features that read only constants need the rows.
    names = engine.columns_of(watchers) or engine.columns[:1]
    for batch in read(names):
        for name, cells in engine.raw_values({name: batch[name] for name in names}, watchers).items():
            watchers[name].add(name, cells.values)


def _learners(features: Sequence[BaseFeature], previous: Fitted, *, normalize: bool) -> list[Learner]:
    tables: dict[str, list[BaseFeature]] = defaultdict(list)
    for feature in features:
        tables[feature.config.embedding_name or feature.config.name].append(feature)
    learners: list[Learner] = []
    for table, sharing in tables.items():
        sparse = [feature for feature in sharing if feature.bucketizer]
        choices = {(vocab_of(feature), _quantiles_of(feature)) for feature in sparse}
        if len(choices) > 1:
            raise RecError(
                f"{' and '.join(repr(feature.config.name) for feature in sparse)} do not fit it alike",
                where=f"table {table!r}",
                remedy="Give each feature that shares it the same vocab or boundaries.",
            )
        vocab, quantiles = choices.pop() if choices else (None, None)
        if vocab:
            learners.append(WordLearner(sparse, previous, vocab))
        elif quantiles:
            learners.append(NumberLearner(sparse, previous, normalize=normalize))
        alone = [one for one in sharing if one.unfitted_parts and not (vocab_of(one) or _quantiles_of(one))]
        learners += [NumberLearner([feature], previous, normalize=normalize) for feature in alone]
    return learners


def _quantiles_of(feature: BaseFeature) -> int | None:
    return feature.bucketizer.rows if isinstance(feature.bucketizer, UnfittedBoundaries) else None
