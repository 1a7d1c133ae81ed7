"""Which columns hold one number a row, so that a reader of text can apply its own rules for numbers."""

from collections.abc import Sequence

from rec.features.base import BaseFeature
from rec.features.engine.wiring import Wiring


def number_columns(features: Sequence[BaseFeature], fg_mode: str) -> set[str]:
    """The columns that features read as one number, and in no other way."""
    by_name = {feature.config.name: feature for feature in features}
    numbers: set[str] = set()
    others: set[str] = set()
    for name, sources in Wiring(features, fg_mode).sources.items():
        found = numbers if _takes_single_numbers(by_name[name], fg_mode) else others
        found.update(source.name for source in sources if source.kind == "column")
    return numbers - others


def _takes_single_numbers(feature: BaseFeature, fg_mode: str) -> bool:
    if not feature.gives_numbers or feature.value_dim != 1 or feature.spec.is_sequence:
        return False
    if fg_mode in ("bucketize", "none"):  # The column holds what the feature gives.
        return fg_mode == "bucketize" or not feature.bucketizer
    return feature.reads_single_numbers
