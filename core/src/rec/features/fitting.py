"""Fits vocabularies, boundaries and normalizers on the training data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.bucketizers import UnfittedBoundaries
from rec.features.config import FeatureConfig
from rec.features.fitted import (
    Fitted,
    apply_fitted,
    check_suits,
    dump_fitted,
    load_fitted,
    needs_fitting,
    unfitted_parts,
    words_of,
)
from rec.features.learners import Learner, NumberLearner, WordLearner, vocab_of

__all__ = ["Fitted", "apply_fitted", "dump_fitted", "fit", "load_fitted", "needs_fitting", "words_of"]

Read = Callable[[list[str]], Iterable[pa.RecordBatch]]


def fit(
    configs: Sequence[FeatureConfig], read: Read, *, fg_mode: str, previous: Fitted | None = None
) -> Fitted:
    """Learn what the features need from `read(column_names)`, the training data.

    It takes one pass, and one more for each fitted feature in a chain of them. Of `previous`, words keep
    their ids and new ones follow, while boundaries and constants stay as they are.
    """
    from rec.features.graph import build_features

    features, previous = build_features(configs, {}), previous or {}
    unfitted = {feature.config.name: feature for feature in features if unfitted_parts(feature)}
    for name, feature in unfitted.items():
        if name in previous:
            check_suits(feature, previous[name])
        elif fg_mode == "none":
            raise RecError(
                "fg_mode none reads columns that are encoded already, so it cannot fit",
                where=f"feature {name!r}",
                remedy="Give its vocabulary, boundaries or constants in full, or train in fg_mode dag.",
            )
    if fg_mode == "none":
        return {name: previous[name] for name in unfitted}

    fitted: Fitted = {}
    upstream = _upstream(features) if fg_mode == "dag" else defaultdict(set)
    waiting = _learners(features, previous, normalize=fg_mode != "bucketize")
    while waiting:
        pending = unfitted.keys() - fitted.keys()
        ready = [one for one in waiting if not any(upstream[name] & pending for name in one.watched)]
        if not ready:
            raise RecError(
                "it cannot be fitted, because it reads a feature whose table it shares",
                where=waiting[0].where,
                remedy="Give them tables of their own, or have both read a stub with no bucketizer.",
            )
        if watchers := {name: learner for learner in ready for name in learner.watched}:
            needed = set(watchers).union(*(upstream[name] for name in watchers))
            subgraph = [one for one in build_features(configs, fitted) if one.config.name in needed]
            _watch(subgraph, watchers, read, fg_mode)
        for learner in ready:
            fitted |= learner.finish()
            waiting.remove(learner)
    return {name: fitted[name] for name in unfitted}


def _watch(features: list[BaseFeature], watchers: dict[str, Learner], read: Read, fg_mode: str) -> None:
    from rec.features.engine import FeatureEngine

    engine = FeatureEngine(features, fg_mode=fg_mode, multival_sep="\x03", training=True)
    for batch in read(list(engine.columns)):
        columns = {name: batch[name] for name in engine.columns}
        for name, cells in engine.raw_values(columns, list(watchers)).items():
            try:
                watchers[name].add(name, cells)
            except RecError as error:
                raise error.within(f"feature {name!r}") from None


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
        alone = [one for one in sharing if unfitted_parts(one) and not (vocab_of(one) or _quantiles_of(one))]
        learners += [NumberLearner([feature], previous, normalize=normalize) for feature in alone]
    return learners


def _quantiles_of(feature: BaseFeature) -> int | None:
    return feature.bucketizer.rows if isinstance(feature.bucketizer, UnfittedBoundaries) else None


def _upstream(features: Sequence[BaseFeature]) -> dict[str, set[str]]:
    """The features that each one reads, directly or not."""
    direct = {
        feature.config.name: {source.column for source in feature.inputs if source.side == "feature"}
        for feature in features
    }
    found = {}
    for name, frontier in direct.items():
        found[name] = reached = set[str]()
        while frontier := frontier - reached:
            reached |= frontier
            frontier = {other for source in frontier for other in direct.get(source, ())}
    return found
