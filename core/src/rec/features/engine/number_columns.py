"""Which columns hold one number a row, so that a reader of text can apply its own rules for numbers."""

import re
from collections.abc import Sequence

from rec.features.base import BaseFeature
from rec.features.engine.wiring import Wiring
from rec.features.formula.functions import FUNCTIONS
from rec.features.formula.parse import NAME
from rec.features.types.expr import ExprFeature
from rec.features.types.raw import RawFeature


def number_columns(features: Sequence[BaseFeature], fg_mode: str) -> set[str]:
    """Those that no feature reads in any other way."""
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
    if isinstance(feature, ExprFeature):
        called = re.findall(rf"({NAME})\s*\(", feature.config.expression or "")
        return not any(FUNCTIONS[name].reduces for name in called if name in FUNCTIONS)
    return isinstance(feature, RawFeature)
